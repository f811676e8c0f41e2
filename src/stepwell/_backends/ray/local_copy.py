"""The caller's table, which takes in the rows that nodes send."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepwell._backends.ray.node import schema_of_block
from stepwell._buffers.table import Schema, Table


class LocalCopy:
    """The whole pool's table in the caller, kept up to date from the nodes' replies."""

    def __init__(self) -> None:
        self._columns: dict[str, NDArray[Any]] = {}
        self._pieces: dict[range, list[tuple[Any, slice]]] = {}

    def allocate(self, schema: Schema) -> memoryview:
        buffer = np.zeros(schema.nbytes, np.uint8).data
        self._schema = schema
        self._columns = Table(schema, buffer, range(schema.num_envs)).columns
        return buffer

    def read(self, block: range) -> list[NDArray[Any]]:
        """Return a view of a block's rows in each column."""
        return [column[block.start : block.stop] for column in self._columns.values()]

    def write(self, block: range, subset: list[int] | None, rows: Any) -> None:
        """Store the rows that a node has sent, for a subset of a block or for all of it."""
        if subset is not None:
            for column, own in zip(self.read(block), rows, strict=True):
                column[subset] = own
            return
        memory = memoryview(rows)
        for destination, source in self._pieces.get(block) or self._find_pieces(block):
            destination[:] = memory[source]

    def clear(self) -> None:
        self._columns, self._pieces = {}, {}

    def _find_pieces(self, block: range) -> list[tuple[Any, slice]]:
        """Pair a block's bytes in each column here with their place in the block's own table."""
        schema, offset, pieces = schema_of_block(self._schema, len(block)), 0, []
        for row_type, rows in zip(schema.row_types().values(), self.read(block), strict=True):
            destination = rows.reshape(-1).view(np.uint8).data
            pieces.append((destination, slice(offset, offset + rows.nbytes)))
            offset += schema.padded_size(row_type)
        self._pieces[block] = pieces
        return pieces
