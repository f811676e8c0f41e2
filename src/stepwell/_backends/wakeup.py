"""Lets one thread end another's wait for descriptors."""

import socket
from contextlib import suppress


class Wakeup:
    """An event that a wait for descriptors can include, as `reader`.

    The waiting thread calls `clear`, then looks for work, and only then waits.
    """

    def __init__(self) -> None:
        self.reader, self._writer = socket.socketpair()
        self.reader.setblocking(False)
        self._is_set = False

    def set(self) -> None:
        if not self._is_set:
            self._is_set = True
            with suppress(OSError):  # It has been closed.
                self._writer.send(b"!")

    def clear(self) -> None:
        with suppress(BlockingIOError):
            self.reader.recv(4096)
        self._is_set = False

    def close(self) -> None:
        self.reader.close()
        self._writer.close()
