"""A queue of bytes in shared memory, from one writer to one reader, that outlives the writer.

    | bytes written | ... | bytes read | ... | length, checksum, message | length, ... |

The checksum stands in for a memory fence, which Python lacks: the reader leaves a message that it
can't see whole for its next look.
"""

import struct
import zlib
from collections.abc import Iterator

NBYTES = 1 << 16

_HEADER_BYTES = 128
_WRITTEN, _READ = 0, 8
_PREFIX = struct.Struct("II")


class NoticeQueue:
    """Either end of the queue in `buffer`. All its state lies in that buffer."""

    def __init__(self, buffer: memoryview) -> None:
        self._words = buffer[:_HEADER_BYTES].cast("q")
        self._data = buffer[_HEADER_BYTES:]

    def put(self, message: bytes) -> bool:
        """Add a message that is not empty, and return whether there was room for it."""
        entry = _PREFIX.pack(len(message), zlib.crc32(message)) + message
        written, size = self._words[_WRITTEN], len(self._data)
        if written + len(entry) - self._words[_READ] > size:
            return False
        start = written % size
        head, tail = entry[: size - start], entry[size - start :]
        self._data[start : start + len(head)] = head
        self._data[: len(tail)] = tail
        self._words[_WRITTEN] = written + len(entry)
        return True

    def take(self) -> Iterator[bytes]:
        """Yield the messages that are there. Each leaves the queue once it has been dealt with."""
        written = self._words[_WRITTEN]
        while (position := self._words[_READ]) < written:
            length, checksum = _PREFIX.unpack(self._at(position, _PREFIX.size))
            message = self._at(position + _PREFIX.size, length)
            if not message or zlib.crc32(message) != checksum:
                return
            yield message
            self._words[_READ] = position + _PREFIX.size + length

    def _at(self, position: int, length: int) -> bytes:
        """Return `length` bytes from `position` on, wrapping round the end of the buffer."""
        start = position % len(self._data)
        head = self._data[start : start + length].tobytes()
        return head + self._data[: length - len(head)].tobytes()
