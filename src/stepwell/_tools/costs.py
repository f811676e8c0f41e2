"""Measures what one environment's steps and resets cost in a bare loop."""

import itertools
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from time import perf_counter, process_time
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from stepwell._protocol.deadlines import Stage
from stepwell._tools.loop_worker import mark
from stepwell._tools.workload import Workload

WAITING_CPU_SHARE = 0.7
"""Below this, processes beyond the cores may still help."""
THREADS_ARE_ENOUGH = 0.8
"""Threads that keep this much of the rate of processes are advised, for the memory they save."""


@dataclass(frozen=True)
class Costs:
    """The mean seconds of an environment's calls, and the share of a run that resets take."""

    step: float
    reset: float
    episode_length: float | None
    """`None` if no episode ended in the time given."""
    reset_share: float
    cpu_share: float
    """The part of the time in which the environment is not waiting."""
    construction: float
    """With the first reset."""
    waits: bool = False
    """Whether a low `cpu_share` is its own doing, and not that of a busy machine."""

    def __str__(self) -> str:
        return (
            f"In a bare loop a step takes {self.step * 1000:.3g} ms and a reset "
            f"{self.reset * 1000:.3g} ms; resets are {self.reset_share:.0%} of the time."
        )


def costs_so_far(workload: Workload, seconds: float) -> Iterator[Costs]:
    """Yield ever better estimates of the costs, so that a failure leaves the last of them."""
    actions = itertools.cycle(itertools.chain(*workload.action_lists()))
    steps = endings = 0
    stepping = resetting = 0.0
    used = np.zeros(4)
    start = perf_counter()
    with closing(workload.make_plain()) as env:
        mark(Stage.RESET)
        env.reset()
        built = perf_counter()
        mark(Stage.RESET)
        env.reset()
        construction, lone_reset = built - start, perf_counter() - built
        while not steps or stepping + resetting < seconds:
            before, due = _usage(), 4 * steps + 1
            while not steps or (steps < due and stepping + resetting < seconds):
                mark(Stage.STEP)
                start = perf_counter()
                _, _, terminated, truncated, _ = env.step(next(actions))
                stepped = perf_counter()
                steps, stepping = steps + 1, stepping + stepped - start
                if terminated or truncated:
                    mark(Stage.RESET)
                    start = perf_counter()
                    env.reset()
                    endings, resetting = endings + 1, resetting + perf_counter() - start
            used += _usage(last=True) - before
            own_cpu, slept, displaced, helpers_cpu = used.tolist()
            total = stepping + resetting
            yield Costs(
                step=stepping / steps,
                reset=resetting / endings if endings else lone_reset,
                episode_length=steps / endings if endings else None,
                reset_share=resetting / total,
                cpu_share=min(own_cpu / total, 1),
                construction=construction,
                # A process that lacks a core is slow too, but does not give the core up itself.
                waits=own_cpu + helpers_cpu < WAITING_CPU_SHARE * total and slept > displaced,
            )


def _usage(last: bool = False) -> NDArray[Any]:
    """Return this process's CPU time, voluntary and forced switches, and its children's CPU time.

    Looking for children is slow, so it comes before the first reading and after the `last`.
    """
    process = psutil.Process()
    helpers = 0.0 if last else _cpu_of_children(process)
    # Finished subprocesses count, because a process that waits for one is not idle.
    own = process_time() + sum(process.cpu_times()[2:4]), *process.num_ctx_switches()
    return np.array([*own, _cpu_of_children(process) if last else helpers])


def _cpu_of_children(process: psutil.Process) -> float:
    """Return the CPU seconds of all descendants, since a simulator may work in its own process."""
    seconds = 0.0
    for child in process.children(recursive=True):
        with suppress(psutil.Error):
            seconds += sum(child.cpu_times()[:2])
    return seconds
