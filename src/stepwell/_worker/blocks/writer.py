"""Where a block puts the results of one command."""

from collections.abc import Sequence
from typing import Any

from stepwell._buffers import packed_infos
from stepwell._buffers.buffers import Buffers
from stepwell._buffers.copying import copy_value
from stepwell._buffers.info_records import NO_RECORD
from stepwell._protocol.replies import Overflow


class BufferWriter:
    """Holds a fast view of each row of some `Buffers`, and notes on what does not fit them.

    Attributes:
        flagged: The rows whose flags may be set. Only those are cleared for the next command.
        has_record: By row, whether its record of infos may hold anything.
        infos: By row, the infos of this command that are no records.
        invalid: The rows that were no real transition, which `mark_invalid` adds.
        finals: By row, the final observation and info that the buffers have no room for.
        begun: The rows that were reset, each with the seconds that it took.
    """

    def __init__(self, buffers: Buffers) -> None:
        self.buffers = buffers
        self.all_rows = range(len(buffers.terminated))
        self.observations = buffers.observations.row_writers()
        self.scalar_rewards = buffers.rewards.array.ndim == 1
        rewards = buffers.rewards
        self.rewards: Any = rewards.array.data if self.scalar_rewards else rewards.row_writers()
        self.terminated: Any = buffers.terminated.data
        self.truncated: Any = buffers.truncated.data
        self.episode_start: Any = buffers.episode_start.data
        self.has_final: Any = buffers.has_final.data
        self._is_invalid: Any = buffers.invalid.data
        self.final_observations = _row_views(buffers.finals and buffers.finals.array)
        self.records = _row_views(buffers.info_records)
        self.final_records = _row_views(buffers.final_info_records)
        self.flagged = set(self.all_rows)
        self.has_record = [True] * len(self.all_rows)

        self.infos: dict[int, Any] = {}
        self.invalid: set[int] = set()
        self.finals: dict[int, tuple[Any, Any]] = {}
        self.begun: dict[int, float] = {}

    def begin(self, rows: list[int] | None) -> Sequence[int]:
        """Clear what the last command left for these rows, and return them as a sequence."""
        if self.flagged:
            cleared = self.flagged.intersection(rows) if rows else self.flagged
            for row in cleared:
                self.terminated[row] = self.truncated[row] = False
                self.episode_start[row] = self.has_final[row] = self._is_invalid[row] = False
                if self.final_records:
                    self.final_records[row][:] = NO_RECORD
            self.flagged -= cleared
        if self.infos or self.invalid or self.finals or self.begun:
            for notes in self.infos, self.invalid, self.finals, self.begun:
                notes.clear()
        return rows or self.all_rows

    def mark_invalid(self, row: int) -> None:
        """Note that a row is no real transition."""
        self.invalid.add(row)
        self.flagged.add(row)
        self._is_invalid[row] = True

    def keep_info(self, row: int, info: Any) -> None:
        """Clear a row's record, and keep its info for the reply instead."""
        self.records[row][:] = NO_RECORD
        self.has_record[row] = False
        if info:
            self.infos[row] = copy_value(info)  # The next environment may fill the same dict.

    def add_info(self, row: int, key: str, value: Any) -> None:
        self.infos[row] = {**(self.infos.get(row) or {}), key: value}

    def overflow(self, rows: list[int] | None, omits_same_text: bool = False) -> Overflow | None:
        """Return what the reply must carry, or `None` if the buffers hold everything."""
        observations = self.buffers.observations
        has_variable = observations.changed if omits_same_text else observations.vary_in_size
        if not (self.infos or self.finals or has_variable):
            return None
        each = rows or self.all_rows
        variable = observations.read_variable(each) if has_variable else None
        observations.changed.clear()
        finals = dict(self.finals)
        if rows and finals:
            position_of = {row: position for position, row in enumerate(rows)}
            finals = {position_of[row]: final for row, final in finals.items()}
        return Overflow(
            packed_infos.pack(list(map(self.infos.get, each))) if self.infos else [],
            variable,
            finals,
        )


def _row_views(array: Any) -> list[Any]:
    return [] if array is None else [row.data for row in array]
