"""The latest observation of every environment, a column to each leaf of the space."""

from collections.abc import Iterable
from typing import Any

from numpy.typing import NDArray

from stepwell._schema.columns import ArrayColumn, MisfitError, ObjectColumn, Rows
from stepwell._schema.snapshot import snapshot
from stepwell._schema.tree import Leaf, Tree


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

    def write(self, where: Rows, observations: list[Any]) -> list[list[Any]] | None:
        """Returns the variable-size leaves, which other processes must be sent."""
        if self._only_array is not None:
            self._only_array.write(where, observations)
            return None
        variable = []
        for leaf, column in zip(self._tree.leaves, self._columns, strict=True):
            values = _pick_all(leaf, observations)
            if leaf.shape is None:
                values = list(map(snapshot, values))
                variable.append(values)
            column.write(where, values)
        return variable or None

    def write_variable(self, where: Rows, variable: list[list[Any]]) -> None:
        for column, values in zip(self._variable, variable, strict=True):
            column.write(where, values)

    def read_variable(self, where: slice) -> list[list[Any]]:
        return [column.values[where] for column in self._variable]

    def read(self, where: Rows, copy: bool) -> Any:
        if self._only_array is not None:
            return self._only_array.read(where, copy)
        return self._tree.join([column.read(where, copy) for column in self._columns])

    def read_one(self, row: int) -> Any:
        return self._tree.join([column.read_one(row) for column in self._columns])


def _pick_all(leaf: Leaf, observations: list[Any]) -> list[Any]:
    values: list[Any] = []
    try:
        for value in observations:
            for key in leaf.path:
                value = value[key]
            values.append(value)
    except (LookupError, TypeError):
        raise MisfitError(len(values), f"{leaf.label('observation')} is missing") from None
    return values
