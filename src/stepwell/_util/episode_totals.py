"""Keeps the running return and length of each environment's episode."""

import math
import time
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray


class EpisodeTotals:
    """Adds up the rewards and steps of running episodes, and summarises those that end.

    The columns belong to the caller, which can so share them, save them or roll them back.
    State dicts of `Sb3VecEnvWrapper` store the attributes by name, so those can't be renamed.
    """

    def __init__(self, columns: Mapping[str, NDArray[Any]], discount: float) -> None:
        self.returns = columns["return"]
        self.lengths = columns["length"]
        self._discounted = columns["discounted_return"]
        self._start_times = columns["start_time"]  # NaN once the episode has been summarised.
        self._discount = discount

    @staticmethod
    def row_types(
        reward_shape: tuple[int, ...],
    ) -> dict[str, tuple[tuple[int, ...], np.dtype[Any]]]:
        """Return the shape and dtype of one row of each column that the totals need."""
        total = reward_shape, np.dtype(np.float64)
        return {
            "return": total,
            "discounted_return": total,
            "length": ((), np.dtype(np.int64)),
            "start_time": ((), np.dtype(np.float64)),
        }

    @classmethod
    def of_scalars(cls, count: int) -> Self:
        """Return undiscounted totals of scalar rewards, in arrays of their own."""
        return cls({name: np.zeros(count, t[1]) for name, t in cls.row_types(()).items()}, 1.0)

    def add(self, rows: slice | list[int], rewards: NDArray[Any], fillers: Iterable[int]) -> None:
        """Count one step for each of `rows`.

        `fillers` are the rows among them that are no real transition. Their rewards are zero, and
        they add nothing to the length.
        """
        self.returns[rows] += rewards
        if self._discount != 1:
            self._discounted[rows] += (rewards.T * self._discount ** self.lengths[rows]).T
        self.lengths[rows] += 1
        for row in fillers:
            self.lengths[row] -= 1

    def finish(self, row: int) -> dict[str, Any] | None:
        """Return an ended episode's return, discounted return, length and duration.

        Return `None` if it has been summarised already, as when an environment is stepped beyond
        the end of its episode.
        """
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
        """Start new episodes in these rows."""
        self.returns[rows] = self._discounted[rows] = self.lengths[rows] = 0
        self._start_times[rows] = time.time()  # The one clock that all machines roughly share.
