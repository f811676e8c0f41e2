"""Keeps a log file whole, although another process opens it for writing and so empties it."""

import io
import os
from typing import Any

_HEAD = 64
"""Enough bytes to hold the start time in a `Monitor`'s header."""


def keep_whole(file: Any, newline: str | None = None) -> None:
    """Make an open text file write its contents again if another process empties it.

    From now on it has a copy in memory, and checks the file's size and start before each write.
    A further call compares all of the file, and mends it at once. Anything but an open, regular
    file is left as it is.

    Args:
        file: What `open` returned for writing. It stays the same object.
        newline: The argument of that name with which it was opened.
    """
    if type(file) is not io.TextIOWrapper or file.closed:
        return
    file.flush()
    if copy := copy_of(file):
        copy.mend(is_thorough=True)
    elif type(file.name) is not int and os.path.isfile(file.name):
        copy, encoding, errors = Copy(file.name), file.encoding, file.errors
        file.detach().close()
        # A `csv.writer` holds the object's `write`, so a new object would not do.
        io.TextIOWrapper.__init__(file, copy, encoding, errors, newline)


def copy_of(file: Any) -> "Copy | None":
    """Return the copy that `keep_whole` has given a file, if it has."""
    buffer = getattr(file, "buffer", None)
    return buffer if type(buffer) is Copy else None


class Copy(io.BytesIO):
    """The contents of a file, which passes each change on to that file.

    What other writers append is kept, since several monitors may share a file.
    """

    def __init__(self, path: str) -> None:
        self.name, self._file = path, open(path, "a+b", buffering=0)  # noqa: SIM115
        self.read_again()

    def read_again(self) -> None:
        """Take the file's present contents for the right ones."""
        super().__init__(self._read(0))
        self.seek(0, os.SEEK_END)

    def mend(self, is_thorough: bool = False) -> None:
        """Write the file again if it has lost any of this, or else take in what it has gained."""
        length, size = self.seek(0, os.SEEK_END), self._file.seek(0, os.SEEK_END)
        with self.getbuffer() as own:
            compared = bytes(own if is_thorough else own[:_HEAD])
        if size < length or self._read(0, len(compared)) != compared:
            self._write_again()
        elif size > length:
            super().write(self._read(length))

    def write(self, data: Any) -> int:
        position, length = self.tell(), self.seek(0, os.SEEK_END)
        if position < length:  # SB3's CSV logger writes its rows again for a new column.
            self.seek(position)
            super().write(data)
            self._write_again()
            return len(data)
        self.mend()
        self._append(data)
        if (between := self._file.tell() - len(data) - self.tell()) > 0:
            super().write(self._read(self.tell(), between))  # Another writer came first.
        return super().write(data)

    def truncate(self, size: int | None = None) -> int:
        return self._file.truncate(super().truncate(size))

    def fileno(self) -> int:
        return self._file.fileno()

    def close(self) -> None:
        """Close without mending, since a later run may rightly have begun the file anew."""
        self._file.close()
        super().close()

    def _read(self, start: int, count: int = -1) -> bytes:
        self._file.seek(start)
        return self._file.read(count)

    def _append(self, data: Any) -> None:
        while data:
            data = data[self._file.write(data) :]

    def _write_again(self) -> None:
        self._file.truncate(0)
        self._append(self.getvalue())
