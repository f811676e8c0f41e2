"""Presents the results of a step or a reset, with a row for each environment."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stepwell._backends.handle import Future
from stepwell._buffers import finals, info_columns, packed_infos
from stepwell._buffers.freezing import thaw
from stepwell._buffers.info_columns import InfoPart
from stepwell._buffers.info_records import RecordReader
from stepwell._native import fastest
from stepwell._protocol.replies import Overflow

PlacedOverflow: TypeAlias = tuple[Sequence[int], Overflow]
"""The positions in a batch of one worker's environments, and that worker's overflow."""

_add_final_columns = fastest(finals.add_final_columns)


def overflows_of(futures: list[Future]) -> list[PlacedOverflow]:
    """Return the overflow of each future that has one, with its positions in the batch."""
    overflows = []
    for future in futures:
        if future.result:
            overflows.append((future.part.positions, future.result))
    return overflows


class Batch:
    """Holds the results of a step or a reset, with a row for each entry of `env_ids`.

    Row `i` belongs to environment `env_ids[i]`, which matters when only some were stepped:

        batch = pool.step(actions, env_ids=[5, 2])
        batch.rewards[0]  # The reward of environment 5.
        batch.env_ids[batch.ended]  # The environments whose episodes ended.

    Learn only from the rows that are `valid`. Infos come in two forms, `infos` and `info_list`, and
    each is built only when it is first read.

    Attributes:
        env_ids: The environment of each row. Read-only.
        obs: Observations, nested like their space, with a batch at each leaf.
        rewards: float64 of shape `(rows,)`. With `vector_rewards`, `(rows, objectives)` in the
            dtype of the reward space.
        terminated: Whether the episode reached a terminal state.
        truncated: Whether the episode was cut short, by a time limit or by a failure.
    """

    __module__ = "stepwell"

    _valid: NDArray[np.bool_] | None = None
    _last_infos: dict[int, Any] | None = None
    _infos: dict[Any, Any] | None = None
    _info_list: list[dict[Any, Any]] | None = None

    def __init__(
        self,
        env_ids: NDArray[np.int64],
        reader: RecordReader,
        overflows: Sequence[PlacedOverflow],
        rewards: Any,
        terminated: Any,
        truncated: Any,
        invalid: bytes,
        endings: list[finals.Ending],
        records: bytes,
        final_records: bytes,
        obs: Any,
    ) -> None:
        # The arguments after the first three are what `Readers` gives.
        self.env_ids = env_ids
        self.obs = obs
        self.rewards = rewards
        self.terminated = terminated
        self.truncated = truncated
        self._invalid = invalid
        self._endings = endings
        self._overflows = overflows
        self._reader = reader
        self._records = records
        self._final_records = final_records

    def __len__(self) -> int:
        return len(self.env_ids)

    def __repr__(self) -> str:
        return f"Batch(env_ids={self.env_ids})"

    @property
    def ended(self) -> NDArray[np.bool_]:
        """A mask of the rows whose episode ended: `terminated | truncated`."""
        ended: NDArray[np.bool_] = self.terminated | self.truncated
        return ended

    @property
    def valid(self) -> NDArray[np.bool_]:
        """A mask of the rows that are real transitions.

        It is false for a reset, for the step that next-step autoreset spends on resetting, and for
        a row that stands in for a failed step.
        """
        if self._valid is None:
            self._valid = ~np.frombuffer(self._invalid, np.bool_)
        return self._valid

    @property
    def infos(self) -> dict[Any, Any]:
        """The infos as Gymnasium's vector environments give them.

        Each key holds an array with an entry for every row, and `_key` a mask of the rows that have
        it. Under same-step autoreset, `final_obs` and `final_info` hold the end of an episode.
        """
        if self._infos is None:
            parts: list[InfoPart] = []
            last_parts: list[InfoPart] = []
            if self._overflows:
                parts = [
                    (positions, overflow.infos)
                    for positions, overflow in self._overflows
                    if overflow.infos
                ]
                if last := self._thaw_finals():
                    last_parts = [(list(last), packed_infos.pack(list(last.values())))]
            infos = self._columns(self._records, parts) if self._records or parts else {}
            if self._endings:
                final_info = {}
                if self._final_records or last_parts:
                    final_info = self._columns(self._final_records, last_parts)
                _add_final_columns(infos, self._endings, final_info, len(self.env_ids))
            self._infos = infos
        return self._infos

    @property
    def info_list(self) -> list[dict[Any, Any]]:
        """The infos as a list with a dict for each row, which has only that row's keys."""
        if self._info_list is None:
            infos = self._dicts(self._records)
            for positions, overflow in self._overflows:
                if overflow.infos:
                    packed_infos.unpack_into([infos[at] for at in positions], overflow.infos)
            last = self._thaw_finals()
            has_records = self._endings and self._final_records
            recorded = self._reader.dicts(self._final_records) if has_records else None
            for position, observation in self._endings:
                final_info = last.get(position) or (recorded[position] if recorded else {})
                infos[position].update(final_obs=observation, final_info=final_info)
            self._info_list = infos
        return self._info_list

    @property
    def _all_valid(self) -> bool:
        return 1 not in self._invalid

    def _columns(self, records: bytes, parts: list[InfoPart]) -> dict[Any, Any]:
        """Merge the infos from the table's records with those from replies, as columns."""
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
        """Convert each final observation, and return the originals by position."""
        self._thaw_finals()
        before = dict(self._endings)
        self._endings = [(at, convert(observation)) for at, observation in self._endings]
        return before

    def _thaw_finals(self) -> dict[int, Any]:
        """Add the endings that came in replies to the table's, once, and return their infos."""
        if self._last_infos is None:
            self._last_infos = {}
            for positions, overflow in self._overflows:
                for index, (frozen, info) in overflow.finals.items():
                    self._endings.append((positions[index], thaw(frozen)))
                    if info:
                        self._last_infos[positions[index]] = info
        return self._last_infos
