"""What one environment's steps and resets cost, in a bare loop."""

import itertools
from contextlib import closing
from dataclasses import dataclass
from time import perf_counter

from stepwell._bench.workload import Workload


@dataclass(frozen=True)
class Costs:
    """Means, in seconds. `reset_share` is the part of a long run that resets would take."""

    step: float
    reset: float
    episode_length: float | None
    """`None` if no episode ended in the time given."""
    reset_share: float


def measure_costs(workload: Workload, seconds: float = 1.0) -> Costs:
    actions = itertools.cycle(itertools.chain(*workload.action_lists()))
    steps = endings = 0
    stepping = resetting = 0.0
    with closing(workload.make_plain()) as env:
        env.reset()  # The first one often loads things.
        start = perf_counter()
        env.reset()
        lone_reset = perf_counter() - start
        while stepping + resetting < seconds:
            start = perf_counter()
            _, _, terminated, truncated, _ = env.step(next(actions))
            stepped = perf_counter()
            steps, stepping = steps + 1, stepping + stepped - start
            if terminated or truncated:
                env.reset()
                endings, resetting = endings + 1, resetting + perf_counter() - stepped
    return Costs(
        step=stepping / steps,
        reset=resetting / endings if endings else lone_reset,
        episode_length=steps / endings if endings else None,
        reset_share=resetting / (stepping + resetting),
    )
