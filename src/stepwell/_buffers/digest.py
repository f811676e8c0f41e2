"""Keeps a running digest, for each row, of an episode's observations, rewards and flags.

A step turns the digest into the dot product, modulo 2**64, of fixed odd keys with the old digest
and the row's new bytes, taken at most 32 bits at a time. So a whole block costs two NumPy calls.
It finds accidents, with a chance of at most 2**-32 of missing one, and is no defence against an
adversary. Stored files hold digests, so a change here needs a new version of their format.
"""

import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepwell._buffers.buffers import Buffers


class Digest:
    """Folds the rows of `buffers` into `values`, which has a digest for each row."""

    def __init__(self, values: NDArray[np.uint64], buffers: Buffers) -> None:
        self.values = values
        self.buffers = buffers
        self._observations = buffers.observations
        of_step = [self.values, buffers.rewards.array, buffers.terminated, buffers.truncated]
        self._parts = list(map(_words, of_step))
        self._words_of_step = sum(part.shape[1] for part in self._parts)
        self._parts += map(_words, buffers.observation_arrays)
        self._variable = np.zeros((len(self.values), 1), np.uint32)
        if self._observations.vary_in_size:
            self._parts.append(self._variable)
        width = sum(part.shape[1] for part in self._parts)
        self._keys = _keys(width)
        self._scratch = np.empty((len(self.values), width), np.uint64)
        self._steps_part: list[Any] = [row[: self._words_of_step].data for row in self._scratch]
        self._zeros = np.zeros(self._words_of_step, np.uint64).data

    def update(self, rows: list[int] | None, begun: Iterable[int]) -> None:
        """Add the buffers' current values to the digests of these rows; `None` means all.

        A row in `begun` starts a new episode, so its digest depends on its observation alone.
        """
        if self._observations.vary_in_size:
            each = rows or range(len(self.values))
            variable = zip(*self._observations.read_variable(each), strict=True)
            self._variable[each, 0] = [zlib.crc32(_canonical(leaves)) for leaves in variable]
        scratch = self._scratch
        if rows is None:
            np.concatenate(self._parts, 1, scratch)
        else:
            scratch[rows] = np.concatenate([part[rows] for part in self._parts], 1)
        for row in begun:
            self._steps_part[row][:] = self._zeros
        if rows is None:
            scratch.dot(self._keys, self.values)
        else:
            self.values[rows] = scratch[rows].dot(self._keys)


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
