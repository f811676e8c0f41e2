"""Columns hold one leaf's value for every environment, and check what is written to them."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from gymnasium import Space
from gymnasium.vector.utils import concatenate, create_empty_array
from numpy.typing import NDArray

from stepwell._buffers.copying import copy_each, copy_value
from stepwell._buffers.row_writers import RowWriter
from stepwell._errors import basic_type
from stepwell._util.nested import long_axes

Rows: TypeAlias = slice | list[int]
RowType: TypeAlias = tuple[tuple[int, ...], np.dtype[Any]]
"""The shape and dtype of one environment's value."""

_CACHE_LINE = 64


class SpaceMismatchError(Exception):
    """Reports that a value does not fit its space.

    Attributes:
        kind: What Gymnasium raises for such a value.
    """

    def __init__(self, message: str, kind: type[Exception] = ValueError) -> None:
        super().__init__(message)
        self.kind = kind


def padded_bytes(shape: tuple[int, ...], dtype: np.dtype[Any]) -> int:
    """Return the size of an array, rounded up to whole cache lines."""
    return -(-math.prod(shape) * dtype.itemsize // _CACHE_LINE) * _CACHE_LINE


def rows_of(where: Rows, count: int) -> Sequence[int]:
    """Return the indices that `where` picks out of `count`."""
    return range(count)[where] if isinstance(where, slice) else where


def copier(array: NDArray[Any], where: Rows) -> Callable[[], NDArray[Any]]:
    """Return a function that copies these rows, with the indexing done beforehand."""
    if isinstance(where, slice):
        return array[where].copy
    return partial(array.take, np.array(where), 0)


class ArrayColumn:
    """Holds values of one shape and dtype, in an array that processes may share."""

    def __init__(self, array: NDArray[Any], label: str) -> None:
        self.array = array
        self._label = label
        self._shape = array.shape[1:]
        self._dtype = array.dtype
        self._holds_any_index = array.ndim == 1 and array.dtype == np.int64

    def row_writers(self) -> list[Any]:
        """Return, for each row, an object that takes its value as `writer[:] = value`.

        A flat memoryview checks dtype and shape, and copies, in one cheap call. If a writer raises,
        `write` may still be able to convert the value.
        """
        if len(self._shape) == 1 and self._dtype.char in "?bBhHiIlLqQfd" and self._shape[0]:
            return [row.data for row in self.array]
        rows = range(len(self.array))
        return [RowWriter(self.array[row, ...], self.write, row) for row in rows]

    def write(self, row: int, value: Any) -> None:
        """Write one row, converting the value if need be, or raise `SpaceMismatchError`."""
        if type(value) is np.ndarray and value.shape == self._shape and value.dtype == self._dtype:
            self.array[row] = value
            return
        try:
            if self._holds_any_index and type(value) in (int, np.int64):
                self.array[row] = value
                return
            self.array[row] = self._checked(value)
        except (ValueError, TypeError, OverflowError) as error:
            raise SpaceMismatchError(f"{self._label} {error}", basic_type(error)) from None

    def _checked(self, value: Any) -> NDArray[Any]:
        """Return the value as an array of a row's shape, or raise if the column can't hold it."""
        array = np.asarray(value)
        if array.shape != self._shape:
            array = self._reshaped(array)
        if array.dtype != self._dtype and not self._holds(array):
            raise TypeError(
                f"has dtype {array.dtype}, which its space's {self._dtype} can't hold; "
                "cast it in the environment, or correct the space"
            )
        return array

    def _reshaped(self, array: NDArray[Any]) -> NDArray[Any]:
        # Gymnasium's shared memory takes any shape of the right size, and so scrambles an image
        # whose channels are on the wrong side. A flat value or space leaves only one order.
        given, wanted = long_axes(array.shape), long_axes(self._shape)
        is_flat = min(len(given), len(wanted)) <= 1
        if given == wanted or (is_flat and array.size == math.prod(wanted)):
            return array.reshape(self._shape)
        raise ValueError(f"has shape {array.shape}, but its space has shape {self._shape}")

    def _holds(self, array: NDArray[Any]) -> bool:
        """Return whether Gymnasium allows the cast to this dtype, or it changes no value."""
        if np.can_cast(array.dtype, self._dtype, "same_kind"):
            return True
        with np.errstate(invalid="ignore"):
            return array.dtype.kind in "iuf" and np.array_equal(array.astype(self._dtype), array)

    def read(self, where: Rows, copy: bool) -> NDArray[Any]:
        """Return these rows. Without `copy`, a slice gives a view."""
        rows = self.array[where]
        return rows.copy() if copy and type(where) is slice else rows

    def read_one(self, row: int) -> Any:
        return self.array[row].copy()


class ScalarRewardColumn(ArrayColumn):
    """Holds one float64 for each environment. A one-element array counts as a scalar."""

    def _checked(self, value: Any) -> NDArray[Any]:
        array = np.asarray(value, dtype=np.float64)
        if array.size != 1:
            raise ValueError(
                f"has shape {array.shape} where a scalar was expected; "
                "for multi-objective environments pass vector_rewards=True"
            )
        return array.reshape(())


class ObjectColumn:
    """Holds values that vary in size. Each process has its own list, which replies update.

    `write` adds its row to `changed`, unless the value is the same text as the row had.
    """

    def __init__(self, space: Space[Any], count: int, changed: set[int]) -> None:
        self.values: list[Any] = [None] * count
        self._space, self._changed = space, changed
        self.batches_itself = concatenate.dispatch(type(space)) is not concatenate.dispatch(Space)

    def row_writers(self) -> list[Any]:
        return [RowWriter(None, self.write, row) for row in range(len(self.values))]

    def write(self, row: int, value: Any) -> None:
        before = self.values[row]
        if not (type(value) is type(before) is str and value == before):
            self.values[row] = copy_value(value)
            self._changed.add(row)

    def read(self, where: Rows, copy: bool) -> Any:
        """Return copies of these rows, batched as Gymnasium batches their space."""
        rows = rows_of(where, len(self.values))
        values = copy_each(tuple(map(self.values.__getitem__, rows)))
        if self.batches_itself:
            empty: Any = create_empty_array(self._space, len(values))
            return concatenate(self._space, values, empty)
        return values

    def read_one(self, row: int) -> Any:
        return copy_value(self.values[row])
