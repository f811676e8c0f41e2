"""Keeps the messages that are too large for a ring's slot in the rest of its file.

The file is sparse, but `ulimit -f` counts offsets and not bytes in use. So a message takes the
lowest free place, and the two directions and partial replies divide what the limit allows.
"""

import errno
import os
import pickle
import resource
from collections.abc import Hashable, Iterator
from typing import NoReturn

from stepwell._backends.pickling import Deferred
from stepwell._backends.process import libc

_PAGE = 4096
_LARGEST_AREA = 1 << 40
_LARGEST_KEPT = 1 << 20
_LARGEST_KEPT_LOG = 8 << 20


def area_bytes(start: int) -> int:
    """Return the size of each of three areas that begin at the offset `start`."""
    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    third = _LARGEST_AREA if limit == resource.RLIM_INFINITY else max(limit - start, 0) // 3
    return min(third, _LARGEST_AREA) // _PAGE * _PAGE


class SpillArea:
    """The part of a ring's file in which one side writes its large messages."""

    def __init__(self, descriptor: int, start: int, nbytes: int) -> None:
        self._descriptor = descriptor
        self._start, self._stop = start, start + nbytes
        self._taken: dict[Hashable, tuple[int, int]] = {}

    def write(self, key: Hashable, message: bytes) -> int:
        """Store a message, and return its offset. An int `key` is its number in the ring."""
        self._taken.pop(key, None)
        offset = self._start
        for start, stop in sorted(self._taken.values()):
            if offset + len(message) <= start:
                break
            offset = stop
        if offset + len(message) > self._stop:
            raise OSError(
                errno.EFBIG,
                f"a message of {len(message) / 1e6:,.1f} MB between a pool and its worker needs a "
                "`ulimit -f` of more than three times that",
            )
        self._taken[key] = offset, offset + -(-len(message) // _PAGE) * _PAGE
        _write(self._descriptor, message, offset)
        return offset

    def free_below(self, number: int) -> None:
        """Give up the places of the ring's messages that the other side has read."""
        for key in [key for key in self._taken if isinstance(key, int) and key < number]:
            del self._taken[key]


class LogArea:
    """The part of a ring's file that holds partial replies, each after its length."""

    def __init__(self, descriptor: int, start: int, nbytes: int) -> None:
        self._descriptor = descriptor
        self._start, self._nbytes = start, nbytes

    def append(self, used: int, message: bytes) -> int:
        """Store a message after the first `used` bytes, and return how many are then in use."""
        entry = len(message).to_bytes(8) + message
        if used + len(entry) > self._nbytes:
            raise OSError(
                errno.EFBIG,
                f"`ulimit -f` leaves a worker {self._nbytes / 1e6:,.1f} MB for its part of a "
                'rollout; raise it, take fewer steps, or pass policy_in="caller"',
            )
        _write(self._descriptor, entry, self._start + used)
        return used + len(entry)

    def take(self, used: int) -> Iterator[bytes]:
        """Yield the messages in the first `used` bytes, and then free their memory."""
        offset = self._start
        while offset < self._start + used:
            length = int.from_bytes(read(self._descriptor, offset, 8))
            yield read(self._descriptor, offset + 8, length)
            offset += 8 + length
        if used > _LARGEST_KEPT_LOG:
            libc.release(self._descriptor, self._start, used)


def _write(descriptor: int, message: bytes, offset: int) -> None:
    done = os.pwrite(descriptor, message, offset)
    while done < len(message):
        done += os.pwrite(descriptor, memoryview(message)[done:], offset + done)


def read(descriptor: int, offset: int, length: int) -> bytes:
    data = os.pread(descriptor, length, offset)
    while len(data) < length:  # One call moves 2 GB at most.
        data += os.pread(descriptor, length - len(data), offset + len(data))
    return data


def release(descriptor: int, offset: int, length: int) -> None:
    """Return a large message's memory to the system. That of a small one is used again."""
    if length > _LARGEST_KEPT:
        libc.release(descriptor, offset, length)


def failing_with(error: OSError) -> bytes:
    """Return a message whose unpickling raises `error`, to stand in for one that had no room."""
    return pickle.dumps(Deferred(_fail, error))


def _fail(error: OSError) -> NoReturn:
    raise error
