"""Which worker holds which environment, and how a list of ids divides between them."""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stepwell._schema.columns import Rows, rows_of

EnvIds: TypeAlias = Iterable[int] | NDArray[np.integer[Any]] | None

_CACHED_SELECTIONS = 256


@dataclass(frozen=True, slots=True)
class Share:
    """The environments of a selection that one worker holds."""

    worker: int
    env_ids: list[int]
    subset: list[int] | None
    """Their rows in the worker's block; `None` for the whole block, in order."""
    positions: Sequence[int]
    """Their rows in the batch."""


@dataclass(slots=True)
class Selection:
    env_ids: list[int]
    array: NDArray[np.int64]
    where: Rows
    """The same ids, as a slice where they form one."""
    shares: list[Share]
    parts: list[Rows]
    """The positions of each share, as a slice where they form one."""
    readers: list[Callable[[], Any]] = field(default_factory=list)
    """Of its rows in the table, kept from their first use."""

    def split(self, values: Sequence[Any]) -> list[list[Any]]:
        return [[values[position] for position in share.positions] for share in self.shares]


class Layout:
    """Contiguous blocks whose sizes differ by one at most."""

    def __init__(self, num_envs: int, workers: int) -> None:
        edges = [num_envs * index // workers for index in range(workers + 1)]
        self.blocks = [range(start, stop) for start, stop in pairwise(edges)]
        self.worker_of = [index for index, block in enumerate(self.blocks) for _ in block]
        self.everyone = self._divide(list(range(num_envs)))
        self._cache: dict[tuple[int, ...], Selection] = {}

    def select(self, env_ids: EnvIds) -> Selection:
        if env_ids is None:
            return self.everyone
        key = _as_ints(env_ids)
        if key not in self._cache:
            self._check(key)
            if len(self._cache) >= _CACHED_SELECTIONS:
                self._cache.clear()
            self._cache[key] = self._divide(list(key))
        return self._cache[key]

    def release_table(self) -> None:
        self.everyone.readers.clear()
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

    def _divide(self, env_ids: list[int]) -> Selection:
        by_worker: dict[int, list[int]] = {}
        for position, env_id in enumerate(env_ids):
            by_worker.setdefault(self.worker_of[env_id], []).append(position)
        shares, parts = [], []
        for worker, positions in by_worker.items():
            block = self.blocks[worker]
            own = [env_ids[position] for position in positions]
            whole = len(own) == len(block) and own == list(block)
            subset = None if whole else [env_id - block.start for env_id in own]
            parts.append(_compact(positions))
            shares.append(Share(worker, own, subset, rows_of(parts[-1], len(env_ids))))
        return Selection(env_ids, read_only(env_ids), _compact(env_ids), shares, parts)


def read_only(values: list[int]) -> NDArray[np.int64]:
    array = np.array(values, np.int64)
    array.flags.writeable = False
    return array


def _compact(rows: list[int]) -> Rows:
    span = range(rows[0], rows[0] + len(rows))
    return slice(span.start, span.stop) if rows == list(span) else rows


def _as_ints(env_ids: Any) -> tuple[int, ...]:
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
