"""The results of some environments, a row to each."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepwell._schema import finals, info_columns, packed_infos
from stepwell._schema.info_columns import InfoPart
from stepwell._schema.info_records import RecordReader
from stepwell._shard.messages import Extras


class Batch:
    """A row for each entry of `env_ids`. The forms of infos are built only when read.

    Attributes:
        env_ids: The environment of each row. Read-only.
        obs: Observations, nested like their space.
        rewards: float64 of shape `(rows,)`, or `(rows, objectives)` with `vector_rewards`.
        terminated: Whether the episode reached a terminal state.
        truncated: Whether it was cut short, by a time limit or by a failure.
    """

    __module__ = "stepwell"

    # The table's records of infos and of final infos, if it has any, and what reads them.
    _records: bytes = b""
    _final_records: bytes = b""
    _reader: RecordReader

    _valid: NDArray[np.bool_] | None = None
    _last_infos: dict[int, Any] | None = None
    _infos: dict[Any, Any] | None = None
    _info_list: list[dict[Any, Any]] | None = None

    def __init__(
        self,
        env_ids: NDArray[np.int64],
        obs: Any,
        rewards: Any,
        terminated: Any,
        truncated: Any,
        endings: list[finals.Ending],
        extras: Sequence[tuple[Sequence[int], Extras]],
    ) -> None:
        self.env_ids = env_ids
        self.obs = obs
        self.rewards = rewards
        self.terminated = terminated
        self.truncated = truncated
        self._endings = endings
        self._extras = extras

    def __len__(self) -> int:
        return len(self.env_ids)

    def __repr__(self) -> str:
        return f"Batch(env_ids={self.env_ids})"

    @property
    def ended(self) -> NDArray[np.bool_]:
        """Where the episode ended, in either way."""
        ended: NDArray[np.bool_] = self.terminated | self.truncated
        return ended

    @property
    def valid(self) -> NDArray[np.bool_]:
        """False where a row is no real transition: a reset, a next-step filler or a failure."""
        if self._valid is None:
            self._valid = np.ones(len(self), np.bool_)
            for positions, extras in self._extras:
                self._valid[[positions[row] for row in extras[2]]] = False
        return self._valid

    @property
    def infos(self) -> dict[Any, Any]:
        """As in Gymnasium: an array under each key, and under `_key` the rows that have it."""
        if self._infos is None:
            parts: list[InfoPart] = []
            last_parts: list[InfoPart] = []
            if self._extras:
                parts = [(positions, extras[0]) for positions, extras in self._extras if extras[0]]
                if last := self._thaw_finals():
                    last_parts = [(list(last), packed_infos.pack(list(last.values())))]
            infos = self._columns(self._records, parts) if self._records or parts else {}
            if self._endings:
                final_info = {}
                if self._final_records or last_parts:
                    final_info = self._columns(self._final_records, last_parts)
                finals.add_columns(infos, self._endings, final_info, len(self.env_ids))
            self._infos = infos
        return self._infos

    @property
    def info_list(self) -> list[dict[Any, Any]]:
        """A dict for each row."""
        if self._info_list is None:
            infos = self._dicts(self._records)
            for positions, extras in self._extras:
                if extras[0]:
                    packed_infos.unpack_into([infos[row] for row in positions], extras[0])
            last = self._thaw_finals()
            recorded = self._reader.dicts(self._final_records) if self._final_records else None
            for row, observation in self._endings:
                final_info = last.get(row) or (recorded[row] if recorded else {})
                infos[row].update(final_obs=observation, final_info=final_info)
            self._info_list = infos
        return self._info_list

    @property
    def _all_valid(self) -> bool:
        return not any([extras[2] for _, extras in self._extras])

    def _columns(self, records: bytes, parts: list[InfoPart]) -> dict[Any, Any]:
        recorded = self._reader.columns(records) if records else {}
        if not parts and recorded is not None:
            return recorded
        count = len(self.env_ids)
        others = info_columns.build(parts, count)
        if recorded is not None and recorded.keys().isdisjoint(others):
            return recorded | others
        repacked = range(count), packed_infos.pack(self._dicts(records))
        return info_columns.build([repacked, *parts], count)

    def _dicts(self, records: bytes) -> list[dict[Any, Any]]:
        return self._reader.dicts(records) if records else [{} for _ in range(len(self.env_ids))]

    def _convert_endings(self, convert: Callable[[Any], Any]) -> dict[int, Any]:
        """Returns the final observations as they were, by row."""
        self._thaw_finals()
        before = dict(self._endings)
        self._endings = [(row, convert(observation)) for row, observation in self._endings]
        return before

    def _thaw_finals(self) -> dict[int, Any]:
        """Adds the endings that came in replies to the table's, and returns their infos."""
        if self._last_infos is None:
            self._last_infos = {}
            for positions, extras in self._extras:
                for row, (frozen, info) in extras[3].items():
                    self._endings.append((positions[row], finals.thaw(frozen)))
                    if info:
                        self._last_infos[positions[row]] = info
        return self._last_infos
