"""Lays out the arrays that a pool shares with its workers in one piece of memory."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import Space
from numpy.typing import NDArray

from stepwell._buffers.agent_spaces import AgentSpaces
from stepwell._buffers.buffers import Buffers
from stepwell._buffers.columns import Rows, RowType, padded_bytes
from stepwell._buffers.frames import copy_frame
from stepwell._buffers.info_records import RECORD_BYTES
from stepwell._buffers.tree import Tree
from stepwell._native import fastest
from stepwell._util.episode_totals import EpisodeTotals

_ALL = slice(None)
_copy_frame = fastest(copy_frame)

RECOVERY_COLUMNS = "failure_streak", "replayed", "start", "steps", "digest"
"""What the pool reads to decide about a failure. The last three exist only with a journal."""

_COUNTER: RowType = (), np.dtype(np.int64)
_SECONDS: RowType = (), np.dtype(np.float64)
_RECORD: RowType = (RECORD_BYTES,), np.dtype(np.uint8)
_FLAG: RowType = (), np.dtype(np.bool_)


@dataclass(frozen=True)
class Schema:
    """Holds all that two processes must agree on to read one table in the same way."""

    num_envs: int
    observation_space: Space[Any]
    action_space: Space[Any]
    reward_space: Space[Any] | None
    """`None` for scalar rewards."""
    with_backup: bool = False
    with_finals: bool = False
    with_totals: bool = False
    with_journal: bool = False
    agent_spaces: AgentSpaces | None = None

    @cached_property
    def final_type(self) -> RowType | None:
        """Return the row type of final observations, or `None` if the table keeps none.

        It keeps only those that are a single one-dimensional array.
        """
        leaf = Tree(self.observation_space).leaves[0]
        if not self.with_finals or leaf.path or leaf.shape is None or len(leaf.shape) != 1:
            return None
        return leaf.shape, np.dtype(leaf.space.dtype)

    def of_block(self, size: int) -> "Schema":
        """Return the schema of a worker's own table, whose rows are sent to the pool's.

        It needs no backup: the pool's table is one, as it takes only the rows of finished commands.
        """
        return replace(self, num_envs=size, with_backup=False)

    @property
    def nbytes(self) -> int:
        return sum(map(self.padded_size, self.row_types().values()))

    # Four columns count things: `steps` the actions in the running episode's journal, `length` its
    # real steps (only with `EpisodeTotals`), `step_count` the profiler's estimate of all steps, and
    # `episode` resets.
    def row_types(self) -> dict[str, RowType]:
        """Return the shape and dtype of one row of each column, in the order of their memory."""
        state = self.state_types()
        backups = {f"backup of {name}": state[name] for name in state if self.with_backup}
        results = {"reward": self._reward_type, "has_final": _FLAG, "invalid": _FLAG}
        results |= {"failure_streak": _COUNTER, "replayed": _FLAG}
        results |= dict.fromkeys(["busy_seconds", "reset_seconds", "step_seconds"], _SECONDS)
        results |= {"step_count": _COUNTER, "info": _RECORD}
        if self.with_finals:
            results["final_info"] = _RECORD
        if self.final_type:
            results["final"] = self.final_type
        return results | state | backups

    def state_types(self) -> dict[str, RowType]:
        """Return the row types of the columns that carry over between commands and have backups."""
        types = {"terminated": _FLAG, "truncated": _FLAG, "episode_start": _FLAG}
        types["episode"] = _COUNTER
        for index, leaf in enumerate(Tree(self.observation_space).leaves):
            if leaf.shape is not None:
                types[f"observation {index}"] = leaf.shape, np.dtype(leaf.space.dtype)
        if self.with_totals:
            types |= EpisodeTotals.row_types(self._reward_type[0])
        if self.with_journal:
            types |= {"start": ((48,), np.dtype(np.uint8)), "steps": _COUNTER}
            types["digest"] = (), np.dtype(np.uint64)
        return types

    @cached_property
    def frame_types(self) -> tuple[tuple[str, RowType], ...]:
        """Return the row types of the columns that a rollout records after each step.

        Besides a step's results they have all that carries over to the next, so that a worker's
        replacement can go on from the last frame.
        """
        types = self.row_types()
        names = [*self.state_types(), "reward", "failure_streak", "replayed", "has_final"]
        names += ["invalid", "info", "final_info", "final"]
        return tuple([(name, types[name]) for name in dict.fromkeys(names) if name in types])

    @property
    def _reward_type(self) -> RowType:
        if self.reward_space is None:
            return (), np.dtype(np.float64)
        return self.reward_space.shape or (), np.dtype(self.reward_space.dtype)

    def padded_size(self, row_type: RowType) -> int:
        """Return the bytes of one column, rounded up to whole cache lines."""
        shape, dtype = row_type
        return padded_bytes((self.num_envs, *shape), dtype)


class Table:
    """Holds all that a pool and its workers share about some environments, a row for each.

    A worker writes a row only while it has a command for it.

    Attributes:
        columns: Every array but the backups, by its name in `Schema.row_types`.
        backups: What `back_up` saved of each column in `Schema.state_types`, if there are backups.
        buffers: The columns that hold the results of the latest step or reset.
        episodes: How many resets each environment has begun since its last seeded one.
    """

    def __init__(self, schema: Schema, memory: memoryview, block: range) -> None:
        arrays: dict[str, NDArray[Any]] = {}
        offset = 0
        for name, (shape, dtype) in schema.row_types().items():
            whole: NDArray[Any] = np.ndarray((schema.num_envs, *shape), dtype, memory, offset)
            arrays[name] = whole[block.start : block.stop]
            offset += schema.padded_size((shape, dtype))
        self.columns = {name: arrays[name] for name in arrays if not name.startswith("backup")}
        names = schema.state_types() if schema.with_backup else {}
        self.backups = {name: arrays[f"backup of {name}"] for name in names}
        self._backed_up = tuple(
            [(arrays[name], it[None], None) for name, it in self.backups.items()]
        )
        self.buffers = Buffers(schema.observation_space, schema.reward_space, self.columns)
        self.episodes = arrays["episode"]

    @classmethod
    def allocate(cls, schema: Schema) -> "Table":
        """Return a table in this process's own memory."""
        return cls(schema, memoryview(bytearray(schema.nbytes)), range(schema.num_envs))

    def back_up(self, rows: list[int] | None) -> None:
        """Save the state of these rows, in case the writer dies halfway through a new one."""
        _copy_frame(self._backed_up, rows or _ALL, rows or _ALL, 0)

    def roll_back(self, where: Rows) -> None:
        """Return these rows to the state that `back_up` saved."""
        for name, backup in self.backups.items():
            self.columns[name][where] = backup[where]
