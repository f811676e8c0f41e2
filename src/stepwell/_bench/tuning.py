"""Finds, within a given time, the options with which Stepwell steps a workload fastest.

Measured costs give a short list. Its members take turns, and the slower ones are dropped as the
time runs out, so that most of it goes to telling the best apart.
"""

import math
import statistics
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
    """Steps a second: the geometric mean of its turns."""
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
        logs: dict[Layout, list[float]] = {layout: [] for layout in steppers}
        running, began = list(steppers), report("Racing")
        for stage in range(1, _STAGES + 1):
            until = began + (1 - _CLOSING_SHARE - began) * stage / _STAGES
            while not logs[running[0]] or report(f"Racing {len(running)} layouts") < until:
                for layout in turn_order(running, len(logs[running[0]])):
                    rate = steppers[layout].take_turn(_turn_seconds(layout, costs), think_seconds)
                    logs[layout].append(math.log(rate))
            running.sort(key=lambda layout: -statistics.fmean(logs[layout]))
            del running[max(3, (len(running) + 1) // 2) :]

    trials = {it: Trial(it, math.exp(statistics.fmean(own)), len(own)) for it, own in logs.items()}
    good = [it for it in running if trials[it].rate >= _NEAR_ENOUGH * trials[running[0]].rate]
    choice = trials.pop(min(good, key=lambda layout: (layout.prefetch, layout.num_envs)))
    return [choice, *sorted(trials.values(), key=lambda trial: -trial.rate)]


def _build_seconds(layout: Layout, costs: Costs) -> float:
    at_once = min(max(layout.workers, 1), usable_cores())
    instances = layout.num_envs * (layout.prefetch + 1)
    return (0.4 * layout.workers + instances * costs.construction) / at_once


def _turn_seconds(layout: Layout, costs: Costs) -> float:
    """Spares fill up between turns, and a turn must be long beside that head start."""
    return max(_TURN_SECONDS, 10 * layout.prefetch * layout.num_envs * costs.reset / usable_cores())
