"""Notes in the table where a shard's time goes.

Requests and resets are timed exactly. Reading the clock around each step would slow cheap
environments, so those are timed in a sample of the requests, each standing for those before it.
"""

from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

from stepwell._schema.table import Table

_SLOW_STEP_SECONDS = 0.002
_GAP = 127  # A prime, so that groups of environments that take turns are all sampled.


class Timekeeper:
    def __init__(self, table: Table, steps: list[Callable[[Any], Any]]) -> None:
        self.busy: Any = table.columns["busy_seconds"].data
        self.resetting: Any = table.columns["reset_seconds"].data
        self.timed_steps = [partial(self._time_step, row) for row in range(len(steps))]
        self._stepping: Any = table.columns["step_seconds"].data
        self._counts: Any = table.columns["step_count"].data
        self._steps = steps
        self._weight = 1
        self._samples = 0
        self._slowest = 0.0

    def next_gap(self) -> int:
        """After a sample: in how many requests to take the next."""
        self._samples += 1
        slow = self._slowest > _SLOW_STEP_SECONDS or self._samples < 16
        self._weight, self._slowest = 1 if slow else _GAP, 0.0
        return self._weight

    def _time_step(self, row: int, action: Any) -> Any:
        start, resetting = perf_counter(), self.resetting[row]
        result = self._steps[row](action)
        seconds = perf_counter() - start - (self.resetting[row] - resetting)
        self._stepping[row] += seconds * self._weight
        self._counts[row] += self._weight
        self._slowest = max(self._slowest, seconds)
        return result
