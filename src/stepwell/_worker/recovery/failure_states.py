"""Keeps each environment's `FailureState` in the table, where it outlives a worker."""

from stepwell._buffers.table import Table
from stepwell._protocol.failures import FailureState


class FailureStates:
    """Is written by the worker after an exception, and by the pool after a death or a hang."""

    def __init__(self, table: Table) -> None:
        self._streaks, self._replayed = table.columns["failure_streak"], table.columns["replayed"]

    def __getitem__(self, row: int) -> FailureState:
        return FailureState(int(self._streaks[row]), bool(self._replayed[row]))

    def __setitem__(self, row: int, state: FailureState) -> None:
        self._streaks[row], self._replayed[row] = state

    def end_streak(self, row: int) -> None:
        self._streaks[row] = 0

    def rows_with_streaks(self) -> list[int]:
        rows: list[int] = self._streaks.nonzero()[0].tolist()
        return rows

    def replayed_rows(self) -> set[int]:
        return set(self._replayed.nonzero()[0].tolist())
