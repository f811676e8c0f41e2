"""Copies into the caller's table the rows of workers that have tables of their own."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepwell._buffers.table import Schema, Table

_FEWEST_IN_BULK, _MOST_BYTES_IN_BULK = 12, 16 << 10


class LocalCopy:
    """The whole pool's table in the caller, kept up to date from its workers' replies."""

    def __init__(self) -> None:
        self._columns: dict[str, NDArray[Any]] = {}
        self._byte_columns: list[NDArray[np.uint8]] = []
        self._pieces: dict[range, list[tuple[Any, slice]]] = {}
        self._layouts: dict[int, tuple[int, list[slice]]] = {}

    def allocate(self, schema: Schema) -> memoryview:
        buffer = np.zeros(schema.nbytes, np.uint8).data
        self._schema = schema
        self._columns = Table(schema, buffer, range(schema.num_envs)).columns
        self._byte_columns = [
            column.reshape(schema.num_envs, column.size // schema.num_envs).view(np.uint8)
            for column in self._columns.values()
        ]
        return buffer

    def read_bytes(self, block: range) -> bytearray:
        """Return a block's rows as the bytes of its own table."""
        memory = bytearray(self._layout(len(block))[0])
        for source, destination in self._pieces.get(block) or self._find_pieces(block):
            memory[destination] = source
        return memory

    def write(self, block: range, subset: list[int] | None, rows: Any) -> None:
        """Store the rows that a worker has sent, for a subset of a block or for all of it."""
        if subset is not None:
            for column, own in zip(self._read(block), rows, strict=True):
                column[subset] = own
            return
        memory = memoryview(rows)
        for destination, source in self._pieces.get(block) or self._find_pieces(block):
            destination[:] = memory[source]

    def write_rows(self, env_ids: list[int], tables: list[bytes]) -> None:
        """Store the tables of different blocks that each have one environment."""
        nbytes, places = self._layout(1)
        if len(env_ids) < _FEWEST_IN_BULK or nbytes > _MOST_BYTES_IN_BULK:
            for env_id, table in zip(env_ids, tables, strict=True):
                self.write(range(env_id, env_id + 1), None, table)
            return
        where = np.array(env_ids)
        rows = np.frombuffer(b"".join(tables), np.uint8).reshape(len(tables), nbytes)
        for column, place in zip(self._byte_columns, places, strict=True):
            column[where] = rows[:, place]

    def clear(self) -> None:
        self._columns, self._byte_columns, self._pieces = {}, [], {}

    def _read(self, block: range) -> list[NDArray[Any]]:
        """Return a view of a block's rows in each column."""
        return [column[block.start : block.stop] for column in self._columns.values()]

    def _find_pieces(self, block: range) -> list[tuple[Any, slice]]:
        """Pair a block's bytes in each column here with their place in the block's own table."""
        own_bytes = [rows.reshape(-1).view(np.uint8).data for rows in self._read(block)]
        self._pieces[block] = list(zip(own_bytes, self._layout(len(block))[1], strict=True))
        return self._pieces[block]

    def _layout(self, size: int) -> tuple[int, list[slice]]:
        """Return the size in bytes of a block's own table, and the place of each column in it."""
        if size not in self._layouts:
            schema, offset, places = self._schema.of_block(size), 0, []
            for row_type, rows in zip(schema.row_types().values(), self._read(range(size))):  # noqa: B905
                places.append(slice(offset, offset + rows.nbytes))
                offset += schema.padded_size(row_type)
            self._layouts[size] = offset, places
        return self._layouts[size]
