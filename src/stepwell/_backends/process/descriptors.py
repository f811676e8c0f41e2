"""Separates a process from the open files, pipes and sockets that it shares with others."""

import gc
import io
import os
import stat
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

_STANDARD_STREAMS = 3
_always_kept: set[int] = set()


def open_now() -> list[int]:
    """Return this process's descriptors beyond the standard three, and one that has just closed."""
    return [it for it in map(int, os.listdir("/dev/fd")) if it >= _STANDARD_STREAMS]


def keep_all() -> None:
    """Leave all that is open now to this process's forks, as `context="fork"` promises."""
    _always_kept.update(open_now())


def make_private(kept: Collection[int]) -> None:
    """In a fork, give each open file its own offset, and disable other descriptors but `kept`.

    A file that is only written keeps the shared offset, so that no writer overwrites another.
    """
    import fcntl

    for number in set(open_now()).difference(kept, _always_kept):
        with suppress(OSError):
            mode, flags = os.fstat(number).st_mode, fcntl.fcntl(number, fcntl.F_GETFL)
            if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode) or stat.S_ISCHR(mode)):
                # Every use of such a descriptor fails, and its number can't go to another file.
                replace(number, os.open("/dev/full", os.O_PATH))
            elif stat.S_ISREG(mode) and (flags & os.O_APPEND or not flags & os.O_WRONLY):
                access = flags & (os.O_ACCMODE | os.O_APPEND) if flags & os.O_APPEND else 0
                offset = os.lseek(number, 0, os.SEEK_CUR)
                replace(number, os.open(f"/proc/self/fd/{number}", access))
                os.lseek(number, offset, os.SEEK_SET)


def read_only() -> set[int]:
    """Return the descriptors of the files that this process has open only for reading."""
    import fcntl

    found = set()
    for number in open_now():
        with suppress(OSError):
            access = fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE
            if access == os.O_RDONLY and stat.S_ISREG(os.fstat(number).st_mode):
                found.add(number)
    return found


def close_pipes(kept: Collection[int]) -> None:
    """Close this process's pipes and sockets but for `kept`, so that their readers see an end."""
    flush(gc.get_objects())
    for number in set(open_now()).difference(kept) if os.name == "posix" else ():
        with suppress(OSError):
            if stat.S_IFMT(os.fstat(number).st_mode) in (stat.S_IFIFO, stat.S_IFSOCK):
                replace(number, os.open(os.devnull, os.O_RDWR))


def replace(number: int, other: int) -> None:
    """Make the descriptor `number` refer to the file of `other`, and close `other`."""
    os.dup2(other, number, inheritable=os.get_inheritable(number))
    os.close(other)


def is_buffered_writer(value: Any) -> bool:
    return type(value) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


def flush(objects: Iterable[Any]) -> None:
    """Flush those of these objects that are open files."""
    for file in filter(is_buffered_writer, objects):
        with suppress(OSError, ValueError):
            file.flush()
