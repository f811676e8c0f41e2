"""Finds, within a given time, the options with which Stepwell steps a workload fastest.

Measured costs give a short list. Its members take turns, and the slower ones are dropped as the
time runs out, so that most of it goes to telling the best apart.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stepwell._backends.process.allowance import usable_cores
from stepwell._bench.contenders import MOST_PROCESSES, stepwell_contender
from stepwell._bench.costs import THREADS_ARE_ENOUGH, WAITING_CPU_SHARE, Costs
from stepwell._bench.faults import FaultError
from stepwell._bench.race import Entrant, Race, failure_of
from stepwell._bench.subject import Subject

_BUILDING_SHARE = 0.45
_CLOSING_SHARE = 0.05
_STAGES = 3
_TURN_SECONDS = 0.05
_NEAR_ENOUGH = 0.98
"""A smaller batch is preferred if it keeps this much of the best rate."""


class Layout(NamedTuple):
    """One choice of the number of environments, of workers, of spares and of threads."""

    num_envs: int
    workers: int
    prefetch: int = 0
    threads: bool = False


@dataclass(frozen=True)
class Trial:
    """The rate that was measured for a layout, over this many turns."""

    layout: Layout
    rate: float
    """Steps a second."""
    turns: int


def short_list(costs: Costs, sizes: Sequence[int], is_async: bool = False) -> list[Layout]:
    """Return the layouts worth trying, likeliest first, in case there is no time to build all."""
    cores, layouts = usable_cores(), []
    if costs.cpu_share < WAITING_CPU_SHARE:
        # Async environments run side by side without threads.
        layouts += [Layout(size, cores, 0, not is_async) for size in sizes[::-1] if size > cores]
        layouts += [Layout(size, min(size, MOST_PROCESSES)) for size in sizes]
    layouts += [Layout(size, min(size, cores)) for size in sizes]
    if costs.reset_share > 0.15 and costs.reset > 0.001:
        small = [size for size in sizes if 2 * size <= MOST_PROCESSES]
        layouts += [Layout(size, min(size, cores), 1) for size in small]
        layouts += [Layout(size, min(size, cores), 3) for size in small if size < 2 * cores]
        layouts += [Layout(size, size) for size in small]
    # Handing a batch over takes some tens of microseconds, which a short one does not repay.
    layouts += [Layout(size, 0) for size in sizes if cores == 1 or size * costs.step < 3e-4]
    layouts += [Layout(size, 0) for size in sizes if size == 1]
    return list(dict.fromkeys(layouts))


def ladder(most: int) -> list[int]:
    """Return batch sizes to try: the number of cores, times powers of four, up to `most`."""
    sizes = [usable_cores() * 4**power for power in range(10)]
    return [size for size in sizes if size < most] + [most]


def choose(
    subject: Subject,
    layouts: Sequence[Layout],
    seconds: float,
    think_seconds: float,
    progress: Callable[[str, float], None],
) -> list[Trial]:
    """Race the layouts, and race them again with restarts if the environment fails."""
    if not subject.flaky:
        try:
            return _race(subject, layouts, seconds, think_seconds, progress)
        except FaultError as error:
            subject.note(error.fault)
    if any(fault.kind != "raised" for fault in subject.log.lost_episodes):
        # Without a worker, a crash or a hang would be the trainer's own.
        layouts = list(dict.fromkeys(it._replace(workers=it.workers or 1) for it in layouts))
    return _race(subject, layouts, seconds, think_seconds, progress)


def _race(
    subject: Subject,
    layouts: Sequence[Layout],
    seconds: float,
    think_seconds: float,
    progress: Callable[[str, float], None],
) -> list[Trial]:
    """Time the layouts, and return the chosen one's trial, then the others from the fastest down.

    A layout that fails ends the race. If the environment is known to be flaky it is only left
    out, unless it is the last.
    """
    start, costs = time.monotonic(), subject.costs
    entered: dict[Entrant, Layout] = {}

    def report(activity: str) -> float:
        fraction = (time.monotonic() - start) / seconds
        progress(activity, min(fraction, 1))
        return fraction

    def note_failures(has_more: bool) -> None:
        for entrant in list(entered):
            if entrant.fault:
                if not (race.running or has_more):
                    raise failure_of(entrant)
                subject.note(entrant.fault)
                del entered[entrant]

    with Race(think_seconds, subject.flaky) as race:
        for layout in layouts:
            spent = report(f"Building {layout.num_envs} environments")
            if not entered or spent + _build_seconds(layout, subject) / seconds < _BUILDING_SHARE:
                entered[_build(race, layout, subject)] = layout
                note_failures(has_more=layout != layouts[-1])
        began = report("Racing")
        stage_share = (1 - _CLOSING_SHARE - began) / _STAGES
        for stage in range(1, _STAGES + 1):
            count, end = len(race.running), began + stage * stage_share
            # Spares fill up between turns, and a turn must be long beside that head start.
            spares = max(entered[it].prefetch * entered[it].num_envs for it in race.running)
            length = min(10 * costs.reset * spares, stage_share * seconds / count / 1.2)
            length = max(length, _TURN_SECONDS)
            while not race.running[0].rates or (
                report(f"Racing {len(race.running)} layouts") + length * count / seconds < end
            ):
                race.run_round(length, lambda done: None)
                note_failures(has_more=False)
            race.running.sort(key=lambda entrant: -entrant.overall_rate)
            del race.running[max(3, (len(race.running) + 1) // 2) :]
    for fault in race.closing_faults:
        subject.note(fault)

    trials = {own: Trial(own, it.overall_rate, len(it.rates)) for it, own in entered.items()}
    enough = _NEAR_ENOUGH * race.running[0].overall_rate
    good = [entered[it] for it in race.running if it.overall_rate >= enough]
    best = min(good, key=lambda layout: (layout.prefetch, layout.num_envs))
    lighter = best._replace(workers=usable_cores(), threads=not subject.workload.is_async)
    if best.workers > lighter.workers and lighter in trials:
        is_enough = trials[lighter].rate >= THREADS_ARE_ENOUGH * trials[best].rate
        best = lighter if is_enough else best
    choice = trials.pop(best)
    return [choice, *sorted(trials.values(), key=lambda trial: -trial.rate)]


def _build(race: Race, layout: Layout, subject: Subject) -> Entrant:
    num_envs, workers, prefetch, threads = layout
    options = subject.pool_options(workers=workers, prefetch=prefetch, threads=threads)
    workload, patience = subject.workload.resized(num_envs), subject.patience
    entrant = race.enter(stepwell_contender(**options), workload, patience)
    race.await_build(entrant, patience.for_building(num_envs * (prefetch + 1), workers))
    return entrant


def _build_seconds(layout: Layout, subject: Subject) -> float:
    workers, instances = max(layout.workers, 1), layout.num_envs * (layout.prefetch + 1)
    return (0.4 * workers + instances * subject.costs.construction) / min(workers, usable_cores())
