"""Copies some rows of the table after each step of a rollout, and hands them on in segments."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepwell._buffers.actions import PackedActions, is_raw
from stepwell._buffers.columns import Rows, rows_of
from stepwell._buffers.copying import copy_value
from stepwell._buffers.table import Schema, Table
from stepwell._protocol.replies import Overflow, Segment, StepExtras

_SEGMENT_BYTES = 128 << 10  # Small enough to stay in the cache through the copies on its way.


def frame_type(schema: Schema, count: int) -> np.dtype[Any]:
    """Return the layout of a frame of `count` rows, with a field for each column that it holds."""
    return np.dtype([(name, dtype, (count, *shape)) for name, (shape, dtype) in schema.frame_types])


class Recorder:
    """Gathers the steps of the rows `where`. From `first_step` 0, it begins with their present."""

    def __init__(self, schema: Schema, table: Table, where: Rows, first_step: int) -> None:
        self._rows = rows_of(where, len(table.episodes))
        layout = frame_type(schema, len(self._rows))
        self._frames_in_segment = max(_SEGMENT_BYTES // layout.itemsize, 1)
        self._where = where
        self._columns = [table.columns[name] for name in layout.names or ()]
        self._views: list[Any] = []
        if isinstance(where, slice):
            self._views = [it[where].reshape(-1).view(np.uint8).data for it in self._columns]
        readers = table.buffers.readers(where, copy_observations=True)
        self._read_endings, self._read_infos = readers.endings, readers.info_records
        self._read_final_infos = readers.final_info_records
        self._no_infos = bytes(len(self._read_infos()))

        self._stop = first_step
        self._frames: list[bytes] = []
        self._actions: list[PackedActions] = []
        self._extras: dict[int, StepExtras] = {}
        self._records: list[dict[str, NDArray[Any]]] = []
        if first_step == 0:
            self._frames.append(b"".join(self._views or self._copy_rows()))
            if variable := table.buffers.observations.read_variable(self._rows):
                self._extras[0] = Overflow([], variable, [], {}), b"", [], b""

    def add(
        self,
        actions: PackedActions,
        record: dict[str, NDArray[Any]] | None,
        overflow: Overflow | None,
    ) -> bool:
        """Record the step that the table shows, and return whether the segment is now full."""
        self._stop += 1
        self._frames.append(b"".join(self._views or self._copy_rows()))
        self._actions.append(actions)
        if record:
            self._records.append(record)
        infos, endings = self._read_infos(), self._read_endings()
        if overflow or endings:
            final_infos = self._read_final_infos()
            self._extras[self._stop] = (
                overflow,
                b"" if infos == self._no_infos else infos,
                [(position, observation.tobytes()) for position, observation in endings],
                b"" if final_infos == self._no_infos else final_infos,
            )
        elif infos != self._no_infos:
            self._extras[self._stop] = None, infos, [], b""
        return len(self._frames) >= self._frames_in_segment

    def segment(self, state: Any) -> Segment:
        """Return what has been recorded since the last `clear`, with the policy's state."""
        records = self._records
        stacked = {name: np.array([it[name] for it in records]) for name in (records or [{}])[0]}
        frames = b"".join(self._frames)
        return Segment(self._stop, frames, self._actions, self._extras, stacked, state)

    def clear(self) -> None:
        self._frames, self._actions, self._extras, self._records = [], [], {}, []

    def _copy_rows(self) -> list[bytes]:
        return [column[self._where].tobytes() for column in self._columns]


def lendable(actions: PackedActions) -> PackedActions:
    """Return actions that an environment may change without changing those that are recorded."""
    return actions if is_raw(actions) else copy_value(actions)
