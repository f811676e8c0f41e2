"""Keeps torch's idle threads off the cores on which workers step, or notices that they are not.

After each forward pass, OpenMP's threads spin for some milliseconds in case more work comes. The
caller does nothing while it waits for a step, so CPU time that its other threads use then is lost.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter, process_time, thread_time
from typing import Any, ClassVar, TypeVar

import loky
import torch

from stepwell._errors import log
from stepwell._pool.pool import Pool

_Result = TypeVar("_Result")

_EVIDENCE_SECONDS = 0.5  # Other threads' time is counted in ticks of some milliseconds.
_STEPS_BETWEEN_LOOKS = 50_000
_HARMFUL_CORES = 0.25


def _local_workers(pool: Pool) -> int:
    is_local = pool.options["workers"] != 0 and pool.options["backend"] != "ray"
    return len(set(pool.worker_of)) if is_local else 0


def spare_cores(pool: Pool) -> int:
    """Return how many of this machine's cores have none of the pool's workers."""
    spare: int = loky.cpu_count() - _local_workers(pool)
    return max(spare, 0)


@contextmanager
def threads_on_spare_cores(pool: Pool) -> Iterator[None]:
    """Limit torch, for a while, to this thread and one for each core that has no worker."""
    threads = torch.get_num_threads()
    allowed = spare_cores(pool) + 1
    if threads > allowed:
        torch.set_num_threads(allowed)
    try:
        yield
    finally:
        if threads > allowed:
            torch.set_num_threads(threads)


class SpinWatch:
    """Times a sample of one pool's waits, and logs the remedy once in a process."""

    has_logged: ClassVar[bool] = False

    def __init__(self, pool: Pool) -> None:
        self._workers = _local_workers(pool)
        self._unwatched = 0
        self._waited = self._spun = 0.0

    def wait(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        """Return `function(*arguments)`, which waits for the workers."""
        self._unwatched -= 1
        if self._unwatched > 0:
            return function(*arguments)
        start, others = perf_counter(), process_time() - thread_time()
        result = function(*arguments)
        self._spun += process_time() - thread_time() - others
        self._waited += perf_counter() - start
        if self._waited > _EVIDENCE_SECONDS:
            self._judge(self._spun / self._waited)
            self._unwatched, self._waited, self._spun = _STEPS_BETWEEN_LOOKS, 0.0, 0.0
        return result

    def _judge(self, cores_taken: float) -> None:
        threads = torch.get_num_threads()
        if SpinWatch.has_logged or cores_taken < _HARMFUL_CORES or not self._workers:
            return
        may_spin = threads > 1 and os.environ.get("OMP_WAIT_POLICY", "").lower() != "passive"
        if may_spin and self._workers + threads - 1 > loky.cpu_count():
            SpinWatch.has_logged = True
            log.warning(
                "torch's idle threads spin while the environments step, and take %.1f of the "
                "workers' cores. Use stepwell.sb3.PPO or A2C, or call torch.set_num_threads(1) for "
                "a small network, or start Python with OMP_WAIT_POLICY=passive for a large one.",
                cores_taken,
            )
