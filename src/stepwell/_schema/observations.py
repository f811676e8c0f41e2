"""The latest observation of every environment, a column to each leaf of the space."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from numpy.typing import NDArray

from stepwell._schema.columns import ArrayColumn, Cell, MisfitError, ObjectColumn, Rows, copier
from stepwell._schema.tree import Tree


class _DictCell:
    __slots__ = ("_cells",)

    def __init__(self, cells: list[tuple[Any, Any]]) -> None:
        self._cells = cells

    def __setitem__(self, everything: slice, observation: Any) -> None:
        for key, cell in self._cells:
            cell[everything] = observation[key]


class Observations:
    def __init__(self, tree: Tree, arrays: Iterable[NDArray[Any]], count: int) -> None:
        """`arrays` has an entry for each fixed-size leaf."""
        self._tree = tree
        remaining = iter(arrays)
        self._columns = [
            ObjectColumn(leaf.space, count)
            if leaf.shape is None
            else ArrayColumn(next(remaining), leaf.label("observation"))
            for leaf in tree.leaves
        ]
        self._variable = [column for column in self._columns if isinstance(column, ObjectColumn)]
        self._only_array = self._columns[0] if tree.is_flat and not self._variable else None
        self._writers = [
            (leaf, column.write) for leaf, column in zip(tree.leaves, self._columns, strict=True)
        ]
        self._count = count
        self.vary_in_size = bool(self._variable)

    def cells(self) -> list[Any]:
        """See `ArrayColumn.cells`."""
        if isinstance(self._only_array, ArrayColumn):
            return self._only_array.cells()
        if keys := self._tree.keys:
            by_row = zip(*[column.cells() for column in self._columns], strict=True)
            return [_DictCell(list(zip(keys, cells, strict=True))) for cells in by_row]
        return [Cell(self.write, row) for row in range(self._count)]

    def write(self, row: int, observation: Any) -> None:
        for leaf, write in self._writers:
            value = observation
            try:
                for key in leaf.path:
                    value = value[key]
            except (LookupError, TypeError):
                raise MisfitError(f"{leaf.label('observation')} is missing") from None
            write(row, value)

    def read_variable(self, rows: Iterable[int]) -> list[list[Any]]:
        """The variable-size leaves, which other processes must be sent."""
        return [[column.values[row] for row in rows] for column in self._variable]

    def write_variable(self, rows: Iterable[int], variable: list[list[Any]]) -> None:
        for column, values in zip(self._variable, variable, strict=True):
            for row, value in zip(rows, values, strict=True):
                column.values[row] = value

    def reader(self, where: Rows, copy: bool) -> Callable[[], Any]:
        if isinstance(self._only_array, ArrayColumn) and copy:
            return copier(self._only_array.array, where)
        return partial(self.read, where, copy)

    def read(self, where: Rows, copy: bool) -> Any:
        if self._only_array is not None:
            return self._only_array.read(where, copy)
        return self._tree.join([column.read(where, copy) for column in self._columns])

    def read_one(self, row: int) -> Any:
        return self._tree.join([column.read_one(row) for column in self._columns])
