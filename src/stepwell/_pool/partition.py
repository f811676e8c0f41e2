"""Assigns environments to workers, and divides the ids of a call between them."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stepwell._backends.handle import WorkerSlice
from stepwell._buffers.buffers import Readers
from stepwell._buffers.columns import Rows, rows_of

EnvIds: TypeAlias = Iterable[int] | NDArray[np.integer[Any]] | None

_INT = frozenset({int})
_CACHED_SUBSETS = 256
"""The cache has room for so many of the largest, and so for one of each environment alone."""
_IDS_OF_A_SUBSET = 32  # What a subset takes besides its ids, as a number of those.


@dataclass(slots=True)
class EnvSubset:
    """Holds the environments of one call, in the caller's order and divided between the workers."""

    env_ids: list[int]
    array: NDArray[np.int64]
    where: Rows
    """The same ids, as a slice where they form one."""
    parts: list[WorkerSlice]
    positions: list[Rows]
    """The positions of each part, as a slice where they form one."""
    readers: Readers | None = None
    """The functions that read these rows of the table, kept from their first use."""
    reads_records: bool = False

    def split(self, values: Sequence[Any]) -> list[list[Any]]:
        """Divide a value for each environment into a list for each part."""
        return [[values[position] for position in part.positions] for part in self.parts]

    def joined(self, count: int) -> "EnvSubset":
        """Return the same environments in at most `count` parts, each of whole parts of this.

        Such a part may span workers, so no command can be sent to it.
        """
        count = min(count, len(self.parts))
        edges = [len(self.parts) * index // count for index in range(count + 1)]
        parts, wheres = [], []
        for members in (self.parts[start:stop] for start, stop in pairwise(edges)):
            wheres.append(compact([position for it in members for position in it.positions]))
            env_ids = [env_id for it in members for env_id in it.env_ids]
            positions = rows_of(wheres[-1], len(self.env_ids))
            parts.append(WorkerSlice(members[0].worker, env_ids, None, positions))
        return EnvSubset(self.env_ids, self.array, self.where, parts, wheres)


class Partition:
    """Gives each worker a contiguous block of environments. Sizes differ by one at most."""

    def __init__(self, num_envs: int, workers: int) -> None:
        edges = [num_envs * index // workers for index in range(workers + 1)]
        self.blocks = [range(start, stop) for start, stop in pairwise(edges)]
        self.worker_of = [index for index, block in enumerate(self.blocks) for _ in block]
        self.everyone = self._divide(list(range(num_envs)))
        self._cache: dict[tuple[int, ...], EnvSubset] = {}
        self._room = 0

    def select(self, env_ids: EnvIds) -> EnvSubset:
        """Check a caller's ids and return their subset, which is cached. `None` means all."""
        if env_ids is None:
            return self.everyone
        key = _as_ints(env_ids)
        if key not in self._cache:
            self._check(key)
            self._room -= len(key) + _IDS_OF_A_SUBSET
            if self._room < 0:
                self._cache.clear()
                self._room = _CACHED_SUBSETS * (len(self.worker_of) + _IDS_OF_A_SUBSET)
            self._cache[key] = self._divide(list(key))
        return self._cache[key]

    def release_table(self) -> None:
        """Drop the subsets' readers, which hold views of the table's memory."""
        self.everyone.readers = None
        self._cache.clear()

    def _check(self, env_ids: tuple[int, ...]) -> None:
        count = len(self.worker_of)
        if not env_ids:
            raise ValueError("env_ids is empty; pass None to mean every environment")
        seen = set()
        for env_id in env_ids:
            if not 0 <= env_id < count:
                raise ValueError(f"there is no environment {env_id}: ids run from 0 to {count - 1}")
            if env_id in seen:
                raise ValueError(f"env_ids names environment {env_id} twice")
            seen.add(env_id)

    def _divide(self, env_ids: list[int]) -> EnvSubset:
        by_worker: dict[int, list[int]] = {}
        for position, env_id in enumerate(env_ids):
            by_worker.setdefault(self.worker_of[env_id], []).append(position)
        parts, wheres = [], []
        for worker, positions in by_worker.items():
            block = self.blocks[worker]
            own = [env_ids[position] for position in positions]
            whole = len(own) == len(block) and own == list(block)
            rows = None if whole else [env_id - block.start for env_id in own]
            wheres.append(compact(positions))
            parts.append(WorkerSlice(worker, own, rows, rows_of(wheres[-1], len(env_ids))))
        return EnvSubset(env_ids, read_only(env_ids), compact(env_ids), parts, wheres)


def read_only(values: list[int]) -> NDArray[np.int64]:
    array = np.array(values, np.int64)
    array.flags.writeable = False
    return array


def compact(rows: list[int]) -> Rows:
    """Return the indices as a slice if they form one, which NumPy reads faster."""
    span = range(rows[0], rows[0] + len(rows))
    return slice(span.start, span.stop) if rows == list(span) else rows


def _as_ints(env_ids: Any) -> tuple[int, ...]:
    """Return the ids as Python ints, and refuse a mask or anything else that holds no ids."""
    if type(env_ids) is list and _INT.issuperset(map(type, env_ids)):
        return tuple(env_ids)
    try:
        values = env_ids.tolist() if hasattr(env_ids, "tolist") else list(env_ids)
        if bool not in set(map(type, values)):
            return tuple(map(operator.index, values))
    except TypeError:
        pass
    raise ValueError(
        f"env_ids must be a sequence of integers, not {env_ids!r}; "
        "np.flatnonzero turns a mask into one"
    )
