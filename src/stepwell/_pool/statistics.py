"""Reports a pool's failures, and where its time has gone."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from stepwell._buffers.table import Table


@dataclass(frozen=True)
class Statistics:
    """Counts a pool's failures, and says where its time has gone, since it was built.

    `Pool.statistics` returns one, which does not change afterwards. The four times, from `stepping`
    to `waiting_for_caller`, are seconds, averaged over the workers, and add up to the time that has
    passed. The largest says what to speed up:

        stats = pool.statistics()
        if stats.waiting_for_slowest > stats.stepping:
            print("the workers mostly wait; look at environment", stats.slowest_env)

    Attributes:
        exceptions: Exceptions from environments that interrupted an episode or a construction.
        worker_deaths: Processes that ended without being asked to.
        timeouts: Calls that passed their deadline.
        restarts: For each environment, how often it was restarted after a failure.
        replays: For each environment, how often a replay hid a failure.
        stepping: Time in environments' steps, and writing their results.
        resetting: Time in resets, or waiting for a spare to finish one.
        waiting_for_slowest: Time idle while the caller waited for other workers. When the caller
            works between `send` and `recv`, some of this is counted as waiting for the caller.
        waiting_for_caller: All the rest: the policy, learning, and calls such as `render`.
        seconds_per_step: For each environment, the mean time of a step, with its resets spread
            over its steps. For steps under 2 ms it comes from a sample.
        slowest_env: The environment with the most `seconds_per_step`; `None` before any step.
    """

    __module__ = "stepwell"

    exceptions: int
    worker_deaths: int
    timeouts: int
    restarts: tuple[int, ...]
    replays: tuple[int, ...]
    stepping: float
    resetting: float
    waiting_for_slowest: float
    waiting_for_caller: float
    seconds_per_step: tuple[float, ...]
    slowest_env: int | None


class EnvStatus(NamedTuple):
    """Says what has happened to one environment of a pool, as `Pool.status` returns it.

    Attributes:
        restarts: How often it was restarted after a failure.
        interruptions: How many failures have interrupted it, its own or of its process.
        caused: How many failures were put down to it.
        unexplained: How many of its interruptions were put down to no environment.
        cause: The last interruption in words, or `""`.
        error: The error of that interruption, or `None`.
        in_policy: Whether that was its worker's death or hang within a policy.
        given_up: The last error that was raised for it because no more restarts were allowed.
        episodes_since_seed: How many episodes it has begun after the one that was last given a
            seed. Just after a seeded reset, any but 0 means that failures forced another seed.
        against_spares: The names of the carried state that keeps the pool from having spares.
    """

    restarts: int
    interruptions: int
    caused: int
    unexplained: int
    cause: str
    error: BaseException | None
    in_policy: bool
    given_up: BaseException | None
    episodes_since_seed: int
    against_spares: tuple[str, ...]


def times(table: Table, blocks: list[range], elapsed: float, waited: float) -> dict[str, Any]:
    """Return the fields of `Statistics` that are about time.

    `elapsed` is the pool's age, and `waited` is how long the caller has waited for workers.
    """
    columns, starts = table.columns, [block.start for block in blocks]
    resetting = np.add.reduceat(columns["reset_seconds"], starts)
    busy = np.maximum(np.add.reduceat(columns["busy_seconds"], starts), resetting)
    for_slowest = np.maximum(waited - busy, 0) * (len(blocks) > 1)
    counts = columns["step_count"]
    own = columns["step_seconds"] + columns["reset_seconds"]
    per_step = np.where(counts > 0, own / np.maximum(counts, 1), 0)
    return {
        "stepping": float(np.mean(busy - resetting)),
        "resetting": float(resetting.mean()),
        "waiting_for_slowest": float(for_slowest.mean()),
        "waiting_for_caller": max(elapsed - float(np.mean(busy + for_slowest)), 0.0),
        "seconds_per_step": tuple(per_step.tolist()),
        "slowest_env": int(per_step.argmax()) if counts.any() else None,
    }
