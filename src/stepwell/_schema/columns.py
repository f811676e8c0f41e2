"""Columns hold one leaf's value for every environment, and check what is written to them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from gymnasium import Space
from gymnasium.vector.utils import concatenate, create_empty_array
from numpy.typing import NDArray

from stepwell._schema.snapshot import snapshot

Rows: TypeAlias = slice | list[int]
RowType: TypeAlias = tuple[tuple[int, ...], np.dtype[Any]]
"""The shape and dtype of one environment's value."""


class MisfitError(Exception):
    """A value does not fit its space."""


def rows_of(where: Rows, count: int) -> Sequence[int]:
    return range(count)[where] if isinstance(where, slice) else where


def copier(array: NDArray[Any], where: Rows) -> Callable[[], NDArray[Any]]:
    """A function that copies these rows, with the indexing done beforehand."""
    if isinstance(where, slice):
        return array[where].copy
    return partial(array.take, np.array(where), 0)


class Cell:
    """Lets any `write(row, value)` stand in for a row's memoryview."""

    __slots__ = ("_row", "_write")

    def __init__(self, write: Callable[[int, Any], None], row: int) -> None:
        self._write = write
        self._row = row

    def __setitem__(self, everything: slice, value: Any) -> None:
        self._write(self._row, value)


class ArrayColumn:
    """Values of one shape and dtype, in an array that may be shared between processes."""

    def __init__(self, array: NDArray[Any], label: str) -> None:
        self.array = array
        self._label = label
        self._shape = array.shape[1:]
        self._dtype = array.dtype
        self._holds_any_index = array.ndim == 1 and array.dtype == np.int64

    def cells(self) -> list[Any]:
        """For each row, something that takes its value as `cell[:] = value`, or raises.

        A flat memoryview checks dtype and shape, and copies, in one cheap call. If it raises,
        `write` may still find a way.
        """
        if len(self._shape) == 1 and self._dtype.char in "?bBhHiIlLqQfd" and self._shape[0]:
            return [row.data for row in self.array]
        return [Cell(self.write, row) for row in range(len(self.array))]

    def write(self, row: int, value: Any) -> None:
        if type(value) is np.ndarray and value.shape == self._shape and value.dtype is self._dtype:
            self.array[row] = value
            return
        try:
            if self._holds_any_index and type(value) in (int, np.int64):
                self.array[row] = value
                return
            self.array[row] = self._checked(value)
        except (ValueError, TypeError, OverflowError) as error:
            raise MisfitError(f"{self._label} {error}") from None

    def _checked(self, value: Any) -> NDArray[Any]:
        array = np.asarray(value)
        if array.shape != self._shape:
            raise ValueError(f"has shape {array.shape}, but its space has shape {self._shape}")
        if array.dtype != self._dtype and not self._holds(array):
            raise TypeError(f"has dtype {array.dtype}, which its space's {self._dtype} can't hold")
        return array

    def _holds(self, array: NDArray[Any]) -> bool:
        # Gymnasium's rule, and beyond it any cast that changes no value.
        if np.can_cast(array.dtype, self._dtype, "same_kind"):
            return True
        with np.errstate(invalid="ignore"):
            return array.dtype.kind in "iuf" and np.array_equal(array.astype(self._dtype), array)

    def read(self, where: Rows, copy: bool) -> NDArray[Any]:
        rows = self.array[where]
        return rows.copy() if copy and type(where) is slice else rows

    def read_one(self, row: int) -> Any:
        return self.array[row].copy()


class ScalarRewardColumn(ArrayColumn):
    """One float64 per environment. A one-element array counts as a scalar."""

    def _checked(self, value: Any) -> NDArray[Any]:
        array = np.asarray(value, dtype=np.float64)
        if array.size != 1:
            raise ValueError(
                f"has shape {array.shape} where a scalar was expected; "
                "for multi-objective environments pass vector_rewards=True"
            )
        return array.reshape(())


class ObjectColumn:
    """Values that vary in size. Each process has its own list, and replies carry the news."""

    def __init__(self, space: Space[Any], count: int) -> None:
        self.values: list[Any] = [None] * count
        self._space = space
        self._batches_itself = concatenate.dispatch(type(space)) is not concatenate.dispatch(Space)

    def cells(self) -> list[Any]:
        return [Cell(self.write, row) for row in range(len(self.values))]

    def write(self, row: int, value: Any) -> None:
        self.values[row] = snapshot(value)

    def read(self, where: Rows, copy: bool) -> Any:
        values = tuple([snapshot(self.values[row]) for row in rows_of(where, len(self.values))])
        if self._batches_itself:
            empty: Any = create_empty_array(self._space, len(values))
            return concatenate(self._space, values, empty)
        return values

    def read_one(self, row: int) -> Any:
        return snapshot(self.values[row])
