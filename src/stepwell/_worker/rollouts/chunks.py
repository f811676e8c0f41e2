"""Checks and divides chunks: several steps' actions for each environment."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stepwell._buffers.actions import ActionCodec, PackedActions
from stepwell._buffers.tree import Tree
from stepwell._util.nested import without_tensor


class Chunks:
    """Holds a chunk of actions for each of some environments.

    Attributes:
        leaves: For each leaf of the action space, an array or a list with a row for each.
        length: The number of steps in each chunk.
    """

    def __init__(self, leaves: list[Any], length: int) -> None:
        self.leaves, self.length = leaves, length

    @classmethod
    def checked(cls, actions: Any, tree: Tree, count: int) -> "Chunks":
        """Return what a policy gave for `count` environments, or raise if it is no such chunks."""
        leaves, lengths = [], set()
        for leaf in tree.leaves:
            wanted = ", ".join([str(count), "steps", *map(str, leaf.shape or ())])
            problem = f"with chunked=True, {leaf.label('actions')} must have the shape ({wanted})"
            try:
                rows = without_tensor(leaf.pick(actions))
                rows = list(rows) if leaf.shape is None else np.asarray(rows)
                lengths |= {0 if isinstance(row, str) else len(row) for row in rows}
            except (LookupError, TypeError, ValueError):
                raise ValueError(f"{problem}, and not be {actions!r:.200}") from None
            if isinstance(rows, np.ndarray) and rows.shape[2:] != leaf.shape:
                raise ValueError(f"{problem}, not {rows.shape}")
            if len(rows) != count or len(lengths) != 1 or 0 in lengths:
                raise ValueError(f"{problem}, with the same number of steps, one or more, in all")
            leaves.append(rows)
        return cls(leaves, lengths.pop())

    def of(self, positions: Sequence[int]) -> "Chunks":
        """Return a copy of some environments' chunks."""
        return Chunks([_rows(leaf, positions) for leaf in self.leaves], self.length)

    def packed(self, step: int, positions: Sequence[int], codec: ActionCodec) -> PackedActions:
        """Return one step's actions for the environments at these positions."""
        where = slice(None) if len(positions) == len(self.leaves[0]) else positions
        columns = [
            leaf[where, step] if type(leaf) is np.ndarray else [leaf[it][step] for it in positions]
            for leaf in self.leaves
        ]
        return codec.pack(codec.tree.join(columns), len(positions), [slice(None)])[0]


def _rows(leaf: Any, positions: Sequence[int]) -> Any:
    return leaf[list(positions)] if type(leaf) is np.ndarray else [leaf[it] for it in positions]
