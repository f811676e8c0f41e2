"""Finds, within a given time, the options with which Stepwell steps a workload fastest.

Measured costs give a short list. Its members take turns, and the slower ones are dropped as the
time runs out, so that most of it goes to telling the best apart.
"""

import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

from stepwell._bench.contenders import build_stepwell, usable_cores
from stepwell._bench.costs import Costs
from stepwell._bench.paired import turn_order
from stepwell._bench.stepper import Stepper
from stepwell._bench.workload import Workload
from stepwell._errors import PackingWarning

MOST_PROCESSES = 64

_BUILDING_SHARE = 0.45
_CLOSING_SHARE = 0.05
_STAGES = 3
_TURN_SECONDS = 0.05
_NEAR_ENOUGH = 0.98
"""A smaller batch is preferred if it keeps this much of the best rate."""


class Layout(NamedTuple):
    num_envs: int
    workers: int
    prefetch: int = 0


@dataclass(frozen=True)
class Trial:
    layout: Layout
    rate: float
    """Steps a second."""
    turns: int


def short_list(costs: Costs, sizes: Sequence[int]) -> list[Layout]:
    """The likeliest first, in case there is no time to build them all."""
    cores, layouts = usable_cores(), []
    if costs.cpu_share < 0.7:  # It waits, so processes beyond the cores still help.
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
    """Batch sizes, each four times the last, up to `most`."""
    sizes = [usable_cores() * 4**power for power in range(10)]
    return [size for size in sizes if size < most] + [most]


def race(
    workload: Workload,
    costs: Costs,
    layouts: Sequence[Layout],
    seconds: float,
    think_seconds: float,
    progress: Callable[[str, float], None],
) -> list[Trial]:
    """The choice comes first, and then the others from the fastest down."""
    start = time.monotonic()

    def report(activity: str) -> float:
        fraction = (time.monotonic() - start) / seconds
        progress(activity, min(fraction, 1))
        return fraction

    with ExitStack() as built, warnings.catch_warnings(action="ignore", category=PackingWarning):
        steppers: dict[Layout, Stepper] = {}
        for layout in layouts:
            spent = report(f"Building {layout.num_envs} environments")
            if not steppers or spent + _build_seconds(layout, costs) / seconds < _BUILDING_SHARE:
                own = workload.resized(layout.num_envs)
                stepper = build_stepwell(own, workers=layout.workers, prefetch=layout.prefetch)
                built.callback(stepper.close)
                steppers[layout] = stepper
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
                    turns[layout].append(steppers[layout].run(length, think_seconds))
            running.sort(key=lambda layout: -_rate(turns[layout]))
            del running[max(3, (len(running) + 1) // 2) :]

    trials = {layout: Trial(layout, _rate(own), len(own)) for layout, own in turns.items()}
    good = [it for it in running if trials[it].rate >= _NEAR_ENOUGH * trials[running[0]].rate]
    choice = trials.pop(min(good, key=lambda layout: (layout.prefetch, layout.num_envs)))
    return [choice, *sorted(trials.values(), key=lambda trial: -trial.rate)]


def _build_seconds(layout: Layout, costs: Costs) -> float:
    at_once = min(max(layout.workers, 1), usable_cores())
    instances = layout.num_envs * (layout.prefetch + 1)
    return (0.4 * layout.workers + instances * costs.construction) / at_once


def _rate(turns: list[tuple[int, float]]) -> float:
    """Of the totals, so that the few turns with a slow reset count in full."""
    return sum(steps for steps, _ in turns) / sum(seconds for _, seconds in turns)
