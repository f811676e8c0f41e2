"""Episode statistics: the running totals of a batch of environments, and an episode's summary."""

import math
import time
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from stepwell._schema.columns import Rows, RowType


class EpisodeTotals:
    """The arrays may be a table's, so that totals are rolled back and saved with the rest."""

    def __init__(self, columns: Mapping[str, NDArray[Any]], discount: float) -> None:
        self.returns = columns["return"]
        self.lengths = columns["length"]
        self._discounted = columns["discounted_return"]
        self._start_times = columns["start_time"]  # NaN once the episode has been summarised.
        self._discount = discount

    @staticmethod
    def row_types(reward_shape: tuple[int, ...]) -> dict[str, RowType]:
        total: RowType = reward_shape, np.dtype(np.float64)
        return {
            "return": total,
            "discounted_return": total,
            "length": ((), np.dtype(np.int64)),
            "start_time": ((), np.dtype(np.float64)),
        }

    @classmethod
    def of_scalars(cls, count: int) -> Self:
        return cls({name: np.zeros(count, t[1]) for name, t in cls.row_types(()).items()}, 1.0)

    def add(self, rows: Rows, rewards: NDArray[Any], fillers: list[int]) -> None:
        """`fillers` are those of the rows that are no real transition. Their rewards are zero."""
        self.returns[rows] += rewards
        if self._discount != 1:
            self._discounted[rows] += (rewards.T * self._discount ** self.lengths[rows]).T
        self.lengths[rows] += 1
        for row in fillers:
            self.lengths[row] -= 1

    def finish(self, row: int) -> dict[str, Any] | None:
        """`None` for an environment that is being stepped beyond the end of its episode."""
        start = self._start_times.item(row)
        if math.isnan(start):
            return None
        self._start_times[row] = math.nan
        discounted = self.returns if self._discount == 1 else self._discounted
        scalar = self.returns.ndim == 1
        return {
            "r": self.returns.item(row) if scalar else self.returns[row].copy(),
            "dr": discounted.item(row) if scalar else discounted[row].copy(),
            "l": self.lengths.item(row),
            "t": round(time.time() - start, 6),
        }

    def begin(self, rows: int | slice | NDArray[Any]) -> None:
        self.returns[rows] = self._discounted[rows] = self.lengths[rows] = 0
        self._start_times[rows] = time.time()  # The one clock that all machines roughly share.
