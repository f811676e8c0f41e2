"""Ends GNU OpenMP's idle threads before each fork. They start again when they are needed.

A fork has none of its parent's threads, and OpenMP would wait for them for ever, even to end them.
That holds for the user's forks too, in which a pool may be built and stepped.
"""

import ctypes
import os
import re
from contextlib import suppress
from pathlib import Path

SOFT_PAUSE = 1
"""The argument of `omp_pause_resource_all` that keeps OpenMP's settings."""

_FORKED_WITHOUT_EXEC = 0x40  # Among the flags of a Linux process.


def _libraries() -> set[str]:
    mappings = Path("/proc/self/maps").read_text(errors="replace")
    return set(re.findall(r"/.*/libgomp[^/\n]*$", mappings, re.MULTILINE))


def _is_a_fork() -> bool:
    fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    return bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)


def _end_idle_threads() -> None:
    with suppress(OSError):
        for path in _libraries():
            with suppress(OSError, AttributeError):
                ctypes.CDLL(path, os.RTLD_NOLOAD).omp_pause_resource_all(SOFT_PAUSE)


may_be_paused = True
"""False if this process was forked before this import, and so may have lost OpenMP's threads."""

if os.path.exists("/proc/self/maps") and hasattr(os, "register_at_fork"):
    may_be_paused = not (_is_a_fork() and _libraries())
    if may_be_paused:
        os.register_at_fork(before=_end_idle_threads)
