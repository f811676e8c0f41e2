"""What one environment's steps and resets cost, in a bare loop."""

import itertools
from contextlib import closing
from dataclasses import dataclass
from time import perf_counter

from stepwell._bench.workload import Workload
from stepwell._shard.packing_watch import cpu_seconds


@dataclass(frozen=True)
class Costs:
    """Means, in seconds. `reset_share` is the part of a long run that resets would take."""

    step: float
    reset: float
    episode_length: float | None
    """`None` if no episode ended in the time given."""
    reset_share: float
    cpu_share: float
    """The part of the time in which the environment is not waiting."""
    construction: float
    """With the first reset."""

    def __str__(self) -> str:
        return (
            f"In a bare loop a step takes {self.step * 1000:.3g} ms and a reset "
            f"{self.reset * 1000:.3g} ms; resets are {self.reset_share:.0%} of the time."
        )


def measure_costs(workload: Workload, seconds: float = 1.0) -> Costs:
    actions = itertools.cycle(itertools.chain(*workload.action_lists()))
    steps = endings = 0
    stepping = resetting = 0.0
    start = perf_counter()
    with closing(workload.make_plain()) as env:
        env.reset()
        built = perf_counter()
        env.reset()
        construction, lone_reset, cpu = built - start, perf_counter() - built, cpu_seconds()
        while stepping + resetting < seconds:
            start = perf_counter()
            _, _, terminated, truncated, _ = env.step(next(actions))
            stepped = perf_counter()
            steps, stepping = steps + 1, stepping + stepped - start
            if terminated or truncated:
                env.reset()
                endings, resetting = endings + 1, resetting + perf_counter() - stepped
        cpu = cpu_seconds() - cpu
    return Costs(
        step=stepping / steps,
        reset=resetting / endings if endings else lone_reset,
        episode_length=steps / endings if endings else None,
        reset_share=resetting / (stepping + resetting),
        cpu_share=min(cpu / (stepping + resetting), 1),
        construction=construction,
    )
