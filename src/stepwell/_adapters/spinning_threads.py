"""Keeps torch's idle threads off the cores on which workers step, or says that they are not.

After each forward pass, OpenMP's threads spin for some milliseconds in case more work comes.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from stepwell._backends.process.allowance import usable_cores
from stepwell._errors import log
from stepwell._pool.pool import Pool


def _local_workers(pool: Pool) -> int:
    is_local = pool.options["workers"] != 0 and pool.options["backend"] != "ray"
    return len(set(pool.worker_of)) if is_local else 0


def spare_cores(pool: Pool) -> int:
    """Return how many of this machine's cores have none of the pool's workers."""
    spare = usable_cores() - _local_workers(pool)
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


def note_spinning(pool: Pool) -> None:
    """Log the remedy, once in a process, if torch's threads and the workers exceed the cores."""
    may_spin = os.environ.get("OMP_WAIT_POLICY", "").lower() != "passive"
    if may_spin and _local_workers(pool) and torch.get_num_threads() > spare_cores(pool) + 1:
        _log_remedy()


@cache
def _log_remedy() -> None:
    log.warning(
        "torch's idle threads spin on the cores that the workers need. Use stepwell.sb3.PPO or "
        "A2C, or call torch.set_num_threads(1) for a small network, or start Python with "
        "OMP_WAIT_POLICY=passive for a large one."
    )
