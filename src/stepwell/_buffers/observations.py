"""Holds the latest observation of every environment, with a column for each leaf of the space."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from numpy.typing import NDArray

from stepwell._buffers.columns import (
    ArrayColumn,
    ObjectColumn,
    Rows,
    SpaceMismatchError,
    copier,
    rows_of,
)
from stepwell._buffers.row_writers import RowWriter, nested_writer
from stepwell._buffers.tree import Tree
from stepwell._errors import basic_type


class Observations:
    """Reads and writes the observations of `count` environments, nested like their space.

    `arrays` has an entry for each fixed-size leaf. The other leaves are kept in lists, of which
    each process has its own.

    Attributes:
        changed: The rows in whose lists `write` has put anything but the same text again.
    """

    def __init__(self, tree: Tree, arrays: Iterable[NDArray[Any]], count: int) -> None:
        self._tree = tree
        self.changed: set[int] = set()
        remaining = iter(arrays)
        self._columns = [
            ObjectColumn(leaf.space, count, self.changed)
            if leaf.shape is None
            else ArrayColumn(next(remaining), leaf.label("observation"))
            for leaf in tree.leaves
        ]
        self._variable = [column for column in self._columns if isinstance(column, ObjectColumn)]
        self._only = self._columns[0] if tree.is_flat else None
        self._writers = [
            (leaf, column.write) for leaf, column in zip(tree.leaves, self._columns, strict=True)
        ]
        self._count = count
        self.vary_in_size = bool(self._variable)
        self.batch_themselves = any([column.batches_itself for column in self._variable])

    def row_writers(self) -> list[Any]:
        """Return a writer for each row, to be used as `ArrayColumn.row_writers` describes."""
        if self._only:
            return self._only.row_writers()
        if self._columns:
            paths = [leaf.path for leaf in self._tree.leaves]
            by_row = zip(*[column.row_writers() for column in self._columns], strict=True)
            return [nested_writer(list(zip(paths, each, strict=True))) for each in by_row]
        return [RowWriter(None, self.write, row) for row in range(self._count)]

    def write(self, row: int, observation: Any) -> None:
        """Write one observation, or raise `SpaceMismatchError` if it does not fit the space."""
        for leaf, write in self._writers:
            value = observation
            try:
                for key in leaf.path:
                    value = value[key]
            except (LookupError, TypeError) as error:
                raise SpaceMismatchError(
                    f"{leaf.label('observation')} is missing", basic_type(error)
                ) from None
            write(row, value)

    def read_variable(self, rows: Iterable[int]) -> list[list[Any]]:
        """Return the rows' values of each variable-size leaf, to send to another process."""
        return [list(map(column.values.__getitem__, rows)) for column in self._variable]

    def write_variable(self, rows: Iterable[int], variable: list[list[Any]]) -> None:
        """Store what `read_variable` returned for the same rows."""
        for column, values in zip(self._variable, variable, strict=True):
            for row, value in zip(rows, values, strict=True):
                column.values[row] = value

    def reader(self, where: Rows, copy: bool) -> Callable[[], Any]:
        """Return a function that calls `read`, or does the same faster."""
        if isinstance(self._only, ObjectColumn):
            return partial(self._only.read, list(rows_of(where, self._count)), copy)
        if self._only and copy:
            return copier(self._only.array, where)
        return partial(self.read, where, copy)

    def leaf_readers(self, copy: bool) -> list[Callable[[], Any]]:
        """Return for each leaf a function in C that reads every row, if the lists hold text."""
        return [
            partial(tuple, it.values)
            if isinstance(it, ObjectColumn)
            else (it.array.copy if copy else it.array.view)
            for it in self._columns
        ]

    def read(self, where: Rows, copy: bool) -> Any:
        """Return a batch of observations. Without `copy`, its arrays may be views."""
        if self._only:
            return self._only.read(where, copy)
        return self._tree.join([column.read(where, copy) for column in self._columns])

    def read_one(self, row: int) -> Any:
        """Return a copy of one row's observation."""
        return self._tree.join([column.read_one(row) for column in self._columns])
