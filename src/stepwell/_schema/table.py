"""The arrays that a pool shares with its shards, laid out in one buffer."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space
from numpy.typing import NDArray

from stepwell._schema.columns import ArrayColumn, Rows, RowType, ScalarRewardColumn, copier
from stepwell._schema.episode_totals import EpisodeTotals
from stepwell._schema.finals import FinalColumn
from stepwell._schema.info_records import RECORD_BYTES
from stepwell._schema.observations import Observations
from stepwell._schema.roster import Roster
from stepwell._schema.tree import Tree

_CACHE_LINE = 64

_COUNTER: RowType = (), np.dtype(np.int64)
_SECONDS: RowType = (), np.dtype(np.float64)
_RECORD: RowType = (RECORD_BYTES,), np.dtype(np.uint8)
_FLAG: RowType = (), np.dtype(np.bool_)


@dataclass(frozen=True)
class Schema:
    """All that two processes must agree on to read one buffer in the same way."""

    num_envs: int
    observation_space: Space[Any]
    action_space: Space[Any]
    reward_space: Space[Any] | None
    """`None` for scalar rewards."""
    with_backup: bool = False
    with_finals: bool = False
    with_totals: bool = False
    with_journal: bool = False
    roster: Roster | None = None

    @property
    def final_type(self) -> RowType | None:
        """That of final observations, if the table keeps them."""
        leaf = Tree(self.observation_space).leaves[0]
        if not self.with_finals or leaf.path or leaf.shape is None or len(leaf.shape) != 1:
            return None
        return leaf.shape, np.dtype(leaf.space.dtype)

    @property
    def nbytes(self) -> int:
        return sum(map(self.padded_size, self.row_types().values()))

    def row_types(self) -> dict[str, RowType]:
        state = self.state_types()
        backups = {f"backup of {name}": state[name] for name in state if self.with_backup}
        results = {"reward": self._reward_type, "has_final": _FLAG}
        results |= {"failure_streak": _COUNTER, "retrying": _FLAG}
        results |= dict.fromkeys(["busy_seconds", "reset_seconds", "step_seconds"], _SECONDS)
        results |= {"step_count": _COUNTER, "info": _RECORD}
        if self.with_finals:
            results["final_info"] = _RECORD
        if self.final_type:
            results["final"] = self.final_type
        return results | state | backups

    def state_types(self) -> dict[str, RowType]:
        """Of the columns that carry over from one request to the next, and so have backups."""
        types = {"terminated": _FLAG, "truncated": _FLAG, "episode": _COUNTER}
        for index, leaf in enumerate(Tree(self.observation_space).leaves):
            if leaf.shape is not None:
                types[f"observation {index}"] = leaf.shape, np.dtype(leaf.space.dtype)
        if self.with_totals:
            types |= EpisodeTotals.row_types(self._reward_type[0])
        if self.with_journal:
            types |= {"start": ((48,), np.dtype(np.uint8)), "steps": _COUNTER}
            types["digest"] = (), np.dtype(np.uint64)
        return types

    @property
    def _reward_type(self) -> RowType:
        if self.reward_space is None:
            return (), np.dtype(np.float64)
        return self.reward_space.shape or (), np.dtype(self.reward_space.dtype)

    def padded_size(self, row_type: RowType) -> int:
        shape, dtype = row_type
        size = self.num_envs * math.prod(shape) * dtype.itemsize
        return -(-size // _CACHE_LINE) * _CACHE_LINE


class Table:
    """A row per environment of a block. A shard writes a row only while it has work for it.

    Attributes:
        episodes: How many resets each environment has begun since its last seeded one.
        failure_streaks: Its failures since it last finished an episode.
        retrying: Whether it has been replayed and has yet to get past its failure.
    """

    def __init__(self, schema: Schema, buffer: memoryview, block: range) -> None:
        arrays: dict[str, NDArray[Any]] = {}
        offset = 0
        for name, (shape, dtype) in schema.row_types().items():
            whole: NDArray[Any] = np.ndarray((schema.num_envs, *shape), dtype, buffer, offset)
            arrays[name] = whole[block.start : block.stop]
            offset += schema.padded_size((shape, dtype))
        self.columns = {name: arrays[name] for name in arrays if not name.startswith("backup")}
        names = schema.state_types() if schema.with_backup else {}
        self.backups = {name: arrays[f"backup of {name}"] for name in names}
        self._backups = [(arrays[name], backup) for name, backup in self.backups.items()]
        self._backup_bytes = [
            [array.reshape(-1).view(np.uint8).data for array in pair] for pair in self._backups
        ]

        self.episodes, self.failure_streaks = arrays["episode"], arrays["failure_streak"]
        self.retrying = arrays["retrying"]
        self.terminated, self.truncated = arrays["terminated"], arrays["truncated"]
        self.has_final, rewards = arrays["has_final"], arrays["reward"]
        self.finals = FinalColumn(arrays["final"], self.has_final) if schema.final_type else None
        leaves = [array for name, array in arrays.items() if name.startswith("observation")]
        self.observation_arrays = leaves
        self.observations = Observations(Tree(schema.observation_space), leaves, len(block))
        scalar = schema.reward_space is None
        self.rewards = (ScalarRewardColumn if scalar else ArrayColumn)(rewards, "reward")
        self.zero_reward = np.zeros(rewards.shape[1:], rewards.dtype)[()]

    def readers(self, where: Rows, copy_observations: bool) -> list[Callable[[], Any]]:
        """Functions that read the observations, rewards, two flags and endings of these rows, and
        then their records of infos and of final infos."""
        arrays = self.rewards.array, self.terminated, self.truncated
        observations = self.observations.reader(where, copy_observations)
        endings = self.finals.reader(where) if self.finals else list
        records = [
            _bytes_reader(self.columns[name], where) if name in self.columns else bytes
            for name in ("info", "final_info")
        ]
        return [observations, *[copier(array, where) for array in arrays], endings, *records]

    def back_up(self, rows: list[int] | None) -> None:
        """Saves the state of these rows, in case the writer dies halfway through a new one."""
        if rows is None:
            for live_bytes, backup_bytes in self._backup_bytes:
                backup_bytes[:] = live_bytes
        else:
            for live, backup in self._backups:
                backup[rows] = live[rows]

    def roll_back(self, where: Rows) -> None:
        for live, backup in self._backups:
            live[where] = backup[where]


def _bytes_reader(array: NDArray[Any], where: Rows) -> Callable[[], bytes]:
    return array[where].data.tobytes if isinstance(where, slice) else lambda: array[where].tobytes()
