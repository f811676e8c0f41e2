"""Finds, within a given time, the options with which Stepwell steps a workload fastest.

Measured costs give a short list. Its members take turns, and the slower ones are dropped as the
time runs out, so that most of it goes to telling the best apart.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from stepwell._backends.process.allowance import usable_cores
from stepwell._bench.contenders import MOST_PROCESSES, RESTARTING, build_stepwell
from stepwell._bench.costs import THREADS_ARE_ENOUGH, WAITING_CPU_SHARE, Costs
from stepwell._bench.faults import fault_of
from stepwell._bench.host import Host
from stepwell._bench.paired import turn_order
from stepwell._bench.subject import Subject
from stepwell._policies.deadlines import Stage

_BUILDING_SHARE = 0.45
_CLOSING_SHARE = 0.05
_STAGES = 3
_TURN_SECONDS = 0.05
_NEAR_ENOUGH = 0.98
"""A smaller batch is preferred if it keeps this much of the best rate."""

_Run = Callable[[float, float], tuple[int, float]]
"""A built layout's `Stepper.run`."""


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
            return race(subject, layouts, seconds, think_seconds, progress)
        except Exception as error:
            subject.note(fault_of(error))
    if any(fault.kind != "raised" for fault in subject.log.lost_episodes):
        # Without a worker, a crash or a hang would be the trainer's own.
        layouts = list(dict.fromkeys(it._replace(workers=it.workers or 1) for it in layouts))
    return race(subject, layouts, seconds, think_seconds, progress)


def race(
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
    start, costs, flaky = time.monotonic(), subject.costs, subject.flaky

    def give_up_on(error: Exception, others: int) -> None:
        if not (flaky and others):
            raise error
        subject.note(fault_of(error))

    def report(activity: str) -> float:
        fraction = (time.monotonic() - start) / seconds
        progress(activity, min(fraction, 1))
        return fraction

    with ExitStack() as built:
        steppers: dict[Layout, _Run] = {}
        for index, layout in enumerate(layouts):
            spent = report(f"Building {layout.num_envs} environments")
            if not steppers or spent + _build_seconds(layout, costs) / seconds < _BUILDING_SHARE:
                try:
                    steppers[layout] = _build(subject, layout, built)
                except Exception as error:
                    give_up_on(error, len(steppers) + len(layouts[index + 1 :]))
        turns: dict[Layout, list[tuple[int, float]]] = {layout: [] for layout in steppers}
        running, began = list(steppers), report("Racing")
        stage_share = (1 - _CLOSING_SHARE - began) / _STAGES
        for stage in range(1, _STAGES + 1):
            # Spares fill up between turns, and a turn must be long beside that head start.
            wanted = 10 * costs.reset * max(it.prefetch * it.num_envs for it in running)
            length = max(min(wanted, stage_share * seconds / len(running) / 1.2), _TURN_SECONDS)
            round_share = length * len(running) / seconds
            while not turns[running[0]] or (
                report(f"Racing {len(running)} layouts") + round_share < began + stage * stage_share
            ):
                for layout in turn_order(running, len(turns[running[0]])):
                    try:
                        turns[layout].append(steppers[layout](length, think_seconds))
                    except Exception as error:
                        give_up_on(error, len(running) - 1)
                        running.remove(layout)
                        del turns[layout]
            running.sort(key=lambda layout: -_rate(turns[layout]))
            del running[max(3, (len(running) + 1) // 2) :]

    trials = {layout: Trial(layout, _rate(own), len(own)) for layout, own in turns.items()}
    good = [it for it in running if trials[it].rate >= _NEAR_ENOUGH * trials[running[0]].rate]
    best = min(good, key=lambda layout: (layout.prefetch, layout.num_envs))
    lighter = best._replace(workers=usable_cores(), threads=not subject.workload.is_async)
    if best.workers > lighter.workers and lighter in trials:
        is_enough = trials[lighter].rate >= THREADS_ARE_ENOUGH * trials[best].rate
        best = lighter if is_enough else best
    choice = trials.pop(best)
    return [choice, *sorted(trials.values(), key=lambda trial: -trial.rate)]


def _build(subject: Subject, layout: Layout, built: ExitStack) -> _Run:
    workload, patience = subject.workload.resized(layout.num_envs), subject.patience
    options: dict[str, Any] = {"workers": layout.workers, "prefetch": layout.prefetch}
    options["threads"] = layout.threads
    options |= patience.pool_options(layout.workers) | (RESTARTING if subject.flaky else {})
    if layout.workers and not subject.flaky:
        stepper = build_stepwell(workload, **options)
        built.callback(_close, stepper.close, subject)
        return stepper.run

    # No deadline of the pool's ends a hang without workers, or restarts that get nowhere.
    host = Host()
    built.callback(Host.close_all, [host])
    for_reset = 0 if layout.workers else patience.reset_timeout - patience.step_timeout

    def answer(seconds: float, if_late: str) -> tuple[int, float]:
        try:
            reply = host.receive(time.monotonic() + seconds, if_late, for_reset)
        except BaseException:
            host.kill()
            raise
        return round(reply.rate * reply.seconds), reply.seconds

    def run(seconds: float, think_seconds: float) -> tuple[int, float]:
        host.send(seconds, think_seconds, "run")
        batch = patience.for_batch(layout.num_envs, own_deadlines=layout.workers > 0)
        return answer(seconds + think_seconds + batch, "hung while stepping")

    host.send(partial(build_stepwell, **options), workload)
    instances = layout.num_envs * (layout.prefetch + 1)
    answer(patience.for_building(instances, layout.workers), "hung while being built")
    return run


def _close(close: Callable[[], object], subject: Subject) -> None:
    try:
        close()
    except Exception as error:
        subject.note(fault_of(error, Stage.CLOSE))


def _build_seconds(layout: Layout, costs: Costs) -> float:
    at_once = min(max(layout.workers, 1), usable_cores())
    instances = layout.num_envs * (layout.prefetch + 1)
    return (0.4 * max(layout.workers, 1) + instances * costs.construction) / at_once


def _rate(turns: list[tuple[int, float]]) -> float:
    """Return total steps over total seconds, so the few turns with a slow reset count in full."""
    return sum(steps for steps, _ in turns) / sum(seconds for _, seconds in turns)
