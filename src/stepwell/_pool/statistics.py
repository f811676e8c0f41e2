"""What has happened to a pool, and where its time has gone."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from stepwell._schema.table import Table


@dataclass(frozen=True)
class Statistics:
    """A snapshot, from when the pool was built. The four times are seconds, averaged over the
    workers, and add up to the time that has passed.

    Attributes:
        exceptions: Exceptions from environments that interrupted an episode or a construction.
        worker_deaths: Processes that ended without being asked to.
        timeouts: Calls that passed their deadline.
        restarts: For each environment, how often it was restarted after a failure.
        replays: For each environment, how often a replay hid a failure.
        stepping: In environments' steps, and writing their results.
        resetting: In resets, or waiting for a spare to finish one.
        waiting_for_slowest: Idle while the caller waited for other workers. When the caller works
            between `send` and `recv`, some of this is counted as waiting for the caller.
        waiting_for_caller: All the rest: the policy, learning, and calls such as `render`.
        seconds_per_step: For each environment, with its resets spread over its steps. For steps
            under 2 ms it comes from a sample.
        slowest_env: The one with the most `seconds_per_step`; `None` before any step.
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


def times(table: Table, blocks: list[range], elapsed: float, waited: float) -> dict[str, Any]:
    """The fields of `Statistics` that are about time. `waited` is the caller's, for workers."""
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
