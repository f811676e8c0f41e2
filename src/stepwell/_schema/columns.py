"""Columns hold one leaf's value for every environment, and check what is written to them."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from gymnasium import Space
from gymnasium.vector.utils import concatenate, create_empty_array
from numpy.typing import NDArray

from stepwell._schema.snapshot import snapshot

Rows: TypeAlias = slice | list[int]

# Stacking first costs a second copy but saves a NumPy call per row.
_STACK_UP_TO_BYTES = 4096


class MisfitError(Exception):
    """The value at `position` of a write does not fit its space."""

    def __init__(self, position: int, problem: str) -> None:
        super().__init__(problem)
        self.position = position


def rows_of(where: Rows, count: int) -> Sequence[int]:
    return range(count)[where] if isinstance(where, slice) else where


class ArrayColumn:
    """Values of one shape and dtype, in an array that may be shared between processes."""

    def __init__(self, array: NDArray[Any], label: str) -> None:
        self.array = array
        self._label = label
        self._shape = array.shape[1:]
        self._dtype = array.dtype
        self._stacks = array[0].nbytes <= _STACK_UP_TO_BYTES

    def write(self, where: Rows, values: list[Any]) -> None:
        if self._stacks:
            try:
                block = np.array(values)
            except (ValueError, TypeError):
                pass  # Row by row, the culprit gets named.
            else:
                if block.dtype == self._dtype and block.shape[1:] == self._shape:
                    self.array[where] = block
                    return
        for position, row in enumerate(rows_of(where, len(self.array))):
            try:
                self.array[row] = self._checked(values[position])
            except (ValueError, TypeError) as error:
                raise MisfitError(position, f"{self._label} {error}") from None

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

    def write(self, where: Rows, values: list[Any]) -> None:
        try:
            self.array[where] = values
        except (ValueError, TypeError):
            super().write(where, values)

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

    def write(self, where: Rows, values: list[Any]) -> None:
        """Takes ownership of `values`."""
        for row, value in zip(rows_of(where, len(self.values)), values, strict=True):
            self.values[row] = value

    def read(self, where: Rows, copy: bool) -> Any:
        values = tuple([snapshot(self.values[row]) for row in rows_of(where, len(self.values))])
        if self._batches_itself:
            empty: Any = create_empty_array(self._space, len(values))
            return concatenate(self._space, values, empty)
        return values

    def read_one(self, row: int) -> Any:
        return snapshot(self.values[row])
