"""Gives each rollout an anonymous file in memory, into which workers on Linux write their frames.

New pages cost more than filling them, and so does mapping old ones anew. So a file is used again
once nothing refers to its contents, and large observations reach the user in the one mapping that
the caller has of it. A fork makes such a mapping private, and no file from before it is used again.
"""

import ctypes
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from stepwell._backends.process import libc
from stepwell._buffers.store import Layout, Store

_MOST_FILES = 3  # One that is learnt from, one that is being collected, and one that is queued.
_LARGEST_REUSED = 128 << 20
# A process has only so many mappings, and a user may keep every rollout.
_SMALLEST_MAPPED = 4 << 20

_forks = 0
_held_by_users: weakref.WeakValueDictionary[Callable[[], None], Any] = weakref.WeakValueDictionary()
"""The shared memory that users' arrays refer to, by the function that makes it private."""


def _prepare_for_fork() -> None:
    global _forks
    _forks += 1
    with suppress(KeyError):
        while True:
            make_private, _held = _held_by_users.popitem()
            _forks += 1  # Another thread may have made this file since the first count.
            make_private()


os.register_at_fork(before=_prepare_for_fork)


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
        self._make_private = libc.prepare_private(descriptor, self._memory)
        path = f"/proc/{os.getpid()}/fd/{descriptor}"
        self.handle = Handle(path, _identity(descriptor), nbytes, is_reused)
        self._writer: Any = lambda: None
        self._reader: Any = lambda: None
        self._forks = _forks
        self.allocated_bytes = 0

    @property
    def is_being_written(self) -> bool:
        return self._writer() is not None

    @property
    def is_free(self) -> bool:
        # A fork may hold a rollout that this process has dropped.
        return not self.is_being_written and self._reader() is None and self._forks == _forks

    def new_store(self, layout: Layout) -> Store:
        """Return an empty store in this file, which is taken for as long as that lasts."""
        if layout.dense_bytes > self.allocated_bytes:
            # Left to the first write, a shortage would be a SIGBUS.
            os.posix_fallocate(self._descriptor, 0, layout.dense_bytes)
        self.allocated_bytes = layout.dense_bytes
        self.release(layout.first_record, self.handle.nbytes)
        store = Store(layout, self._memory)
        store.progress.fill(0)
        self._writer = weakref.ref(store)
        return store

    def release(self, start: int, nbytes: int) -> None:
        """Return the memory of these bytes to the system. They then read as zeros."""
        if nbytes and self.close.alive:
            libc.release(self._descriptor, start, nbytes)

    def users_store(self, layout: Layout) -> Store | None:
        """Return a large, finished store for the user. The file is taken while its arrays last."""
        if layout.dense_bytes < _SMALLEST_MAPPED:
            return None
        held = self._reader() or (ctypes.c_char * layout.nbytes).from_buffer(self._memory)
        self._reader, _held_by_users[self._make_private] = weakref.ref(held), held
        if self._forks != _forks:  # The other side of the fork may take this store too.
            self._make_private()
        return Store(layout, memoryview(held))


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

    def has_memory_for(self, layout: Layout) -> bool:
        """Return whether `allocate` would give a store whose dense pages exist already."""
        file = self._free_file(layout)
        return file is not None and layout.dense_bytes <= file.allocated_bytes

    def close(self) -> None:
        while self._files:
            self._files.pop().close()

    def _file_for(self, layout: Layout) -> StoreFile | None:
        if layout.dense_bytes > _LARGEST_REUSED:
            return StoreFile(layout.nbytes, is_reused=False)
        file, files = self._free_file(layout), self._files
        if file is None and len(files) == _MOST_FILES:
            oldest = next((it for it in files if not it.is_being_written), None)
            if oldest is None:
                return None
            files.remove(oldest)
        file = file or StoreFile(_reused_size(layout), is_reused=True)
        self._files = [*[it for it in files if it is not file], file]
        return file

    def _free_file(self, layout: Layout) -> StoreFile | None:
        nbytes = _reused_size(layout)
        return next((it for it in self._files if it.is_free and it.handle.nbytes == nbytes), None)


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


def _reused_size(layout: Layout) -> int:
    return 1 << (layout.nbytes - 1).bit_length()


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
