"""Gives each rollout an anonymous file in memory, into which workers on Linux write their frames.

Large observations reach the user as a private mapping of that file, and so without a copy. A file
is used again once nothing refers to its contents, since new pages cost more than filling them.
"""

import os
import weakref
from contextlib import suppress
from typing import Any, NamedTuple

from stepwell._backends.process import libc
from stepwell._buffers.store import Layout, Store

_MOST_FILES = 3  # One that is learnt from, one that is being collected, and one that is queued.
_LARGEST_REUSED = 128 << 20
# A process has only so many mappings, and a user may keep every rollout.
_SMALLEST_MAPPED = 4 << 20

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_fork)


class Handle(NamedTuple):
    """Lets a worker open a file of its caller's."""

    path: str
    identity: tuple[int, int]
    nbytes: int
    is_reused: bool


class StoreFile:
    """One file for stores, which knows whether a rollout's workers or its user still need it."""

    def __init__(self, nbytes: int, is_reused: bool) -> None:
        self._descriptor = descriptor = libc.memfd_create("stepwell-store")
        self.close = weakref.finalize(self, os.close, descriptor)
        os.ftruncate(descriptor, nbytes)
        self._memory = libc.map_shared(descriptor, nbytes)
        path = f"/proc/{os.getpid()}/fd/{descriptor}"
        self.handle = Handle(path, _identity(descriptor), nbytes, is_reused)
        self._writer: Any = lambda: None
        self._reader: Any = lambda: None
        self._forks = _forks

    @property
    def is_being_written(self) -> bool:
        return self._writer() is not None

    @property
    def is_free(self) -> bool:
        # A fork may hold a rollout that this process has dropped.
        return not self.is_being_written and self._reader() is None and self._forks == _forks

    def new_store(self, layout: Layout) -> Store:
        """Return an empty store in this file, which is taken for as long as that lasts."""
        # Left to the first write, a shortage would be a SIGBUS.
        os.posix_fallocate(self._descriptor, 0, layout.dense_bytes)
        libc.release(self._descriptor, layout.first_record, self.handle.nbytes)
        store = Store(layout, self._memory)
        store.progress.fill(0)
        self._writer = weakref.ref(store)
        return store

    def private_store(self, layout: Layout) -> Store | None:
        """Return a large, finished store in memory whose changes no other process sees."""
        if layout.dense_bytes < _SMALLEST_MAPPED or not self.close.alive:
            return None
        memory = libc.map_private(self._descriptor, layout.nbytes)
        self._reader = weakref.ref(memory.obj)
        return Store(layout, memory)


class StoreFiles:
    """Keeps a pool's latest files, to use them again."""

    def __init__(self) -> None:
        self._files: list[StoreFile] = []

    def allocate(self, layout: Layout) -> tuple[Store, StoreFile | None]:
        """Return an empty store, and its file unless a limit stands in the way of one."""
        with suppress(OSError):
            if file := self._file_for(layout):
                return file.new_store(layout), file
        return Store(layout), None

    def close(self) -> None:
        while self._files:
            self._files.pop().close()

    def _file_for(self, layout: Layout) -> StoreFile | None:
        if layout.dense_bytes > _LARGEST_REUSED:
            return StoreFile(layout.nbytes, is_reused=False)
        nbytes, files = 1 << (layout.nbytes - 1).bit_length(), self._files
        file = next((it for it in files if it.is_free and it.handle.nbytes == nbytes), None)
        if file is None and len(files) == _MOST_FILES:
            oldest = next((it for it in files if not it.is_being_written), None)
            if oldest is None:
                return None
            files.remove(oldest)
        file = file or StoreFile(nbytes, is_reused=True)
        self._files = [*[it for it in files if it is not file], file]
        return file


class OpenFiles:
    """Maps its caller's files into a worker, and keeps those that will be used again."""

    def __init__(self) -> None:
        self._kept: dict[Handle, memoryview] = {}

    def open(self, handle: Handle) -> memoryview | None:
        """Return a file's memory, or `None` if the system hides the caller's descriptors."""
        try:
            memory = self._kept.pop(handle, None) or _map(handle)
        except OSError:
            return None
        if handle.is_reused:
            self._kept = dict([*self._kept.items(), (handle, memory)][-_MOST_FILES:])
        return memory


def _map(handle: Handle) -> memoryview:
    # The caller may have given the rollout up, and have another file under its number by now.
    if _identity(handle.path) == handle.identity:
        with open(handle.path, "r+b", buffering=0) as file:
            if _identity(file.fileno()) == handle.identity:
                return libc.map_shared(file.fileno(), handle.nbytes)
    raise FileNotFoundError(handle.path)


def _identity(file: int | str) -> tuple[int, int]:
    status = os.stat(file)
    return status.st_dev, status.st_ino
