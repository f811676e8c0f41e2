"""Holds the frames of a rollout: the table's rows after each step, as `[frame, position, ...]`.

Frame 0 is before any step. A column of results has every frame. One that only carries state from
step to step has two, used in turn, so the last whole frame outlives a worker that dies in the next.
A sparse column is written only where a row has something, and so takes memory only there.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stepwell._buffers.choices import CHOICE_BYTES
from stepwell._buffers.columns import Rows, RowType, padded_bytes, rows_of
from stepwell._buffers.frames import copy_frame
from stepwell._buffers.table import Schema, Table
from stepwell._native import fastest

_FLAGS = "episode_start", "terminated", "truncated", "invalid", "has_final"
_RESULT_PREFIXES = "observation", "reward", *_FLAGS
_SPARSE = "final", "info", "final_info"
_copy_frame = fastest(copy_frame)

_FrameTypes: TypeAlias = tuple[tuple[str, RowType], ...]


class Layout(NamedTuple):
    """Says where each column of a store lies in one piece of memory."""

    columns: tuple[tuple[str, tuple[int, ...], np.dtype[Any], int], ...]
    """Each one's name, shape, dtype and offset."""
    dense_bytes: int
    """The size of the columns that are written whole."""
    first_record: int
    """The offset of the records of infos, which come last and must begin as zeros."""
    nbytes: int


def layout_of(schema: Schema, steps: int, width: int, has_policy: bool) -> Layout:
    """Return the layout of a store for `steps` steps of `width` environments."""
    return _layout(schema.frame_types, steps, width, CHOICE_BYTES * has_policy)


class PackedFrames(NamedTuple):
    """Holds consecutive frames of some rows, from a worker that can't write to the store itself."""

    dense: bytes
    sparse: list[tuple[int, str, bytes]]
    """A frame and a column in which one of the rows has something, and the bytes of them all."""


class Store:
    """Holds every frame of one rollout, in `memory` or else in arrays of its own.

    Attributes:
        progress: At each worker's first position, how many steps it has written whole.
        choices: Room for what policies choose, divided between the workers that share `memory`.
    """

    def __init__(self, layout: Layout, memory: memoryview | None = None) -> None:
        self.columns: dict[str, NDArray[Any]] = {
            name: np.zeros(shape, dtype) if memory is None else np.ndarray(shape, dtype, memory, at)
            for name, shape, dtype, at in layout.columns
            if memory is not None or name != "choices"
        }
        self.progress = self.columns.pop("progress")
        self.choices = self.columns.pop("choices", np.zeros(0, np.uint8))

    def saver(self, table: Table, rows: Rows, positions: Rows) -> Callable[[int], None]:
        """Return a function that copies these rows of the table into the frame that it is given."""
        gates = _gates(table)
        each = [(table.columns[name], it, gates.get(name)) for name, it in self.columns.items()]
        return partial(_copy_frame, tuple(each), rows, positions)

    def put(self, frames: PackedFrames, stop: int, positions: Rows) -> None:
        """Write packed frames, of which the last is frame `stop`."""
        count = len(rows_of(positions, len(self.progress)))
        types = tuple([(name, (it.shape[2:], it.dtype)) for name, it in self.columns.items()])
        dense = np.frombuffer(frames.dense, _packed_type(types, count))
        for name in dense.dtype.names or ():
            if name.startswith(_RESULT_PREFIXES):
                self.columns[name][stop + 1 - len(dense) : stop + 1, positions] = dense[name]
            else:
                self.columns[name][stop % 2, positions] = dense[name][-1]
        for frame, name, data in frames.sparse:
            column = self.columns[name]
            column[frame, positions] = np.ndarray((count, *column.shape[2:]), column.dtype, data)

    def go_back_to(self, frame: int, table: Table, rows: Rows, positions: Rows) -> None:
        """Give these rows of the table the state that a frame holds."""
        for name, column in self.columns.items():
            if name not in _SPARSE:
                table.columns[name][rows] = column[frame % len(column), positions]

    def clear(self, frame: int, positions: Rows) -> None:
        """Remove what a lost worker has written of a frame, and its replacement might not."""
        for name in self.columns.keys() & _SPARSE:
            self.columns[name][frame : frame + 1, positions] = 0


class FramePacker:
    """Gathers frames of some rows of a table, for `Store.put` in another process.

    Attributes:
        nbytes: The size of what has been gathered since the last `clear`.
    """

    def __init__(self, schema: Schema, table: Table, rows: Rows) -> None:
        self._rows, gates = rows, _gates(table)
        names = [name for name, _ in schema.frame_types]
        self._dense = [table.columns[name] for name in names if name not in _SPARSE]
        self._sparse = [(name, table.columns[name], gates[name]) for name in names if name in gates]
        self._views: list[Any] = []
        if isinstance(rows, slice):
            self._views = [it[rows].reshape(-1).view(np.uint8).data for it in self._dense]
        self.clear()

    def save(self, frame: int) -> None:
        rows = self._rows
        self._frames.append(b"".join(self._views or [it[rows].tobytes() for it in self._dense]))
        self.nbytes += len(self._frames[-1])
        for name, column, gate in self._sparse:
            if any(gate[rows].tobytes()):
                self._sparse_rows.append((frame, name, column[rows].tobytes()))

    def packed(self) -> PackedFrames | None:
        return PackedFrames(b"".join(self._frames), self._sparse_rows) if self._frames else None

    def clear(self) -> None:
        self.nbytes = 0
        self._frames: list[bytes] = []
        self._sparse_rows: list[tuple[int, str, bytes]] = []


def _gates(table: Table) -> dict[str, NDArray[Any]]:
    """Return, for each sparse column, an array that is zero for the rows that have nothing."""
    columns = table.columns
    return {
        name: columns["has_final"] if name == "final" else columns[name].view(np.int64)[:, 0]
        for name in _SPARSE
        if name in columns
    }


@lru_cache(16)
def _layout(types: _FrameTypes, steps: int, width: int, choice_bytes: int) -> Layout:
    def framed(name: str, row: RowType) -> tuple[str, RowType]:
        depth = steps + 1 if name.startswith(_RESULT_PREFIXES) or name in _SPARSE else 2
        return name, ((depth, width, *row[0]), row[1])

    dense = [framed(*it) for it in types if it[0] not in _SPARSE]
    sparse = [framed(*it) for name in _SPARSE for it in types if it[0] == name]
    progress: tuple[str, RowType] = "progress", ((width,), np.dtype(np.int64))
    choices: tuple[str, RowType] = "choices", ((width, steps, choice_bytes), np.dtype(np.uint8))
    columns, offset = [], 0
    for name, (shape, dtype) in [*dense, progress, choices, *sparse]:
        columns.append((name, shape, dtype, offset))
        offset += padded_bytes(shape, dtype)
    first_record = next(at for name, _, _, at in columns if name == "info")
    return Layout(tuple(columns), columns[len(dense) + 1][3], first_record, offset)


@lru_cache(16)
def _packed_type(types: _FrameTypes, count: int) -> np.dtype[Any]:
    """Return the layout of one packed frame of `count` rows."""
    dense = [it for it in types if it[0] not in _SPARSE]
    return np.dtype([(name, dtype, (count, *shape)) for name, (shape, dtype) in dense])
