"""Keeps a running digest, for each row, of an episode's observations, rewards and flags.

A step turns the digest into the dot product, modulo 2**64, of fixed odd keys with the old digest
and the row's new bytes, taken at most 32 bits at a time. It finds accidents, with a chance of at
most 2**-32 of missing one, and is no defence against an adversary. Stored files hold digests, so a
change here needs a new version of their format. `_native/digest.c` has `fold_rows` in C.
"""

import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stepwell._buffers.table import Table
from stepwell._native import fastest

_Words: TypeAlias = tuple[NDArray[Any], ...]
"""Arrays of `[row, word]`."""


def fold_rows(
    values: NDArray[np.uint64],
    of_step: _Words,
    observations: _Words,
    keys: NDArray[np.uint64],
    rows: Sequence[int],
    begun: Collection[int],
    counts: NDArray[np.int64],
    /,
) -> None:
    """Set each row's value to the dot product of its words with `keys`, and add one to its count.

    For a row in `begun`, the words `of_step` count as zeros. A range must have every row.
    """
    where: Any = slice(None) if type(rows) is range else rows
    parts = (*of_step, *observations)
    words = np.concatenate(parts if type(rows) is range else [it[where] for it in parts], 1)
    for row in begun:
        words[rows.index(row), : sum([part.shape[1] for part in of_step])] = 0
    values[where] = words.dot(keys)
    counts[where] += 1


_fold_rows = fastest(fold_rows)


class Digest:
    """Folds the results in a table into its column `digest`, and counts that in `steps`."""

    def __init__(self, table: Table) -> None:
        self.values = values = table.columns["digest"]
        self._counts, buffers = table.columns["steps"], table.buffers
        self._observations, self._all_rows = buffers.observations, range(len(values))
        of_step = values, buffers.rewards.array, buffers.terminated, buffers.truncated
        self._of_step = tuple(map(_words, of_step))
        self._of_observations = tuple(map(_words, buffers.observation_arrays))
        self._variable = np.zeros((len(values), 1), np.uint32)
        if self._observations.vary_in_size:
            self._of_observations += (self._variable,)
        self._keys = _keys(sum(it.shape[1] for it in self._of_step + self._of_observations))

    def update(self, rows: list[int] | None, begun: Collection[int]) -> None:
        """Add the buffers' current values to the digests of these rows; `None` means all.

        A row in `begun` starts a new episode, so its digest depends on its observation alone.
        """
        each = rows or self._all_rows
        if self._observations.vary_in_size:
            variable = zip(*self._observations.read_variable(each), strict=True)
            self._variable[each, 0] = [zlib.crc32(_canonical(leaves)) for leaves in variable]
        _fold_rows(
            self.values, self._of_step, self._of_observations, self._keys, each, begun, self._counts
        )


def _words(array: NDArray[Any]) -> NDArray[Any]:
    """Return a view of each row as 32-bit words, or as bytes if its size does not divide."""
    rows = array.reshape(len(array), array.size // len(array)).view(np.uint8)
    return rows.view(np.uint32) if rows.shape[1] and rows.shape[1] % 4 == 0 else rows


def _keys(count: int) -> NDArray[np.uint64]:
    """Return `count` fixed odd keys.

    This is SplitMix64, written out because NumPy does not promise that its streams stay the same.
    """
    keys = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
        keys = (keys ^ keys >> np.uint64(shift)) * np.uint64(factor)
    return keys | np.uint64(1)


def _canonical(value: Any) -> bytes:
    """Return bytes that are equal for equal values, which pickling does not promise."""
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return f"{value.dtype.str}{value.shape}".encode() + value.tobytes()
    if isinstance(value, Mapping):
        value = sorted(value.items(), key=lambda item: repr(item[0]))
    elif isinstance(value, set | frozenset):
        value = sorted(value, key=repr)
    if isinstance(value, list | tuple | np.ndarray):
        return b"[" + b",".join(map(_canonical, value)) + b"]"
    if isinstance(value, str | bytes | int | float | None):
        return ascii(value).encode()
    return _canonical(getattr(value, "__dict__", None) or type(value).__name__)
