"""The arrays that a pool shares with its shards, laid out in one buffer."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space
from numpy.typing import NDArray

from stepwell._schema.columns import ArrayColumn, Rows, ScalarRewardColumn, copier
from stepwell._schema.finals import FinalColumn
from stepwell._schema.observations import Observations
from stepwell._schema.tree import Tree

_CACHE_LINE = 64

_RowType = tuple[tuple[int, ...], np.dtype[Any]]


@dataclass(frozen=True)
class Schema:
    """All that two processes must agree on to read one buffer in the same way."""

    num_envs: int
    observation_space: Space[Any]
    action_space: Space[Any]
    reward_space: Space[Any] | None
    """`None` for scalar rewards."""
    with_backup: bool
    with_finals: bool

    @property
    def final_type(self) -> _RowType | None:
        """That of final observations, if the table keeps them."""
        leaf = Tree(self.observation_space).leaves[0]
        if not self.with_finals or leaf.path or leaf.shape is None or len(leaf.shape) != 1:
            return None
        return leaf.shape, np.dtype(leaf.space.dtype)

    @property
    def nbytes(self) -> int:
        return sum(map(self.padded_size, self.row_types()))

    def row_types(self) -> list[_RowType]:
        counter: _RowType = ((), np.dtype(np.int64))
        flag: _RowType = ((), np.dtype(np.bool_))
        reward: _RowType = ((), np.dtype(np.float64))
        if self.reward_space is not None:
            reward = (self.reward_space.shape or (), np.dtype(self.reward_space.dtype))
        state = [flag, flag] + [
            (leaf.shape, np.dtype(leaf.space.dtype))
            for leaf in Tree(self.observation_space).leaves
            if leaf.shape is not None
        ]
        final = [flag, self.final_type or ((0,), flag[1])]
        return [counter, counter, reward, *final, *state * (2 if self.with_backup else 1)]

    def padded_size(self, row_type: _RowType) -> int:
        shape, dtype = row_type
        size = self.num_envs * math.prod(shape) * dtype.itemsize
        return -(-size // _CACHE_LINE) * _CACHE_LINE


class Table:
    """A row per environment of a block. A shard writes a row only while it has work for it.

    Attributes:
        episodes: How many resets each environment has begun since its last seeded one.
        failure_streaks: Its failures since it last finished an episode.
    """

    def __init__(self, schema: Schema, buffer: memoryview, block: range) -> None:
        arrays: list[NDArray[Any]] = []
        offset = 0
        for shape, dtype in schema.row_types():
            whole: NDArray[Any] = np.ndarray((schema.num_envs, *shape), dtype, buffer, offset)
            arrays.append(whole[block.start : block.stop])
            offset += schema.padded_size((shape, dtype))

        self.episodes, self.failure_streaks, rewards, self.has_final, final, *state = arrays
        self.finals = FinalColumn(final, self.has_final) if schema.final_type else None
        live = state[: len(state) // 2] if schema.with_backup else state
        self._backups = list(zip(live, state[len(live) :], strict=False))
        self._backup_bytes = [
            [array.reshape(-1).view(np.uint8).data for array in pair] for pair in self._backups
        ]
        self.terminated, self.truncated, *leaves = live
        self.observations = Observations(Tree(schema.observation_space), leaves, len(block))
        scalar = schema.reward_space is None
        self.rewards = (ScalarRewardColumn if scalar else ArrayColumn)(rewards, "reward")
        self.zero_reward = np.zeros(rewards.shape[1:], rewards.dtype)[()]

    def readers(self, where: Rows, copy_observations: bool) -> list[Callable[[], Any]]:
        """Functions that read the observations, rewards, two flags and endings of these rows."""
        arrays = self.rewards.array, self.terminated, self.truncated
        observations = self.observations.reader(where, copy_observations)
        endings = self.finals.reader(where) if self.finals else list
        return [observations, *[copier(array, where) for array in arrays], endings]

    def back_up(self, rows: list[int] | None) -> None:
        """Saves observations and flags, in case the writer dies halfway through new ones."""
        if rows is None:
            for live_bytes, backup_bytes in self._backup_bytes:
                backup_bytes[:] = live_bytes
        else:
            for live, backup in self._backups:
                backup[rows] = live[rows]

    def roll_back(self, where: Rows) -> None:
        for live, backup in self._backups:
            live[where] = backup[where]
