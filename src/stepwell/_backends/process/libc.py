"""Calls the functions of Linux that the ring needs and that not every Python offers.

Importing this fails on a system that lacks one of them.
"""

import ctypes
import mmap
import os
import platform
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

WEAKLY_ORDERED = platform.machine() != "x86_64"
"""Whether `fence` is needed to keep stores in order, and loads. On x86 they are in order anyway."""

_blocking = ctypes.CDLL(None, use_errno=True)
_instant = ctypes.PyDLL(None)  # Keeps the GIL, which is faster.

_blocking.mmap.restype = _blocking.mremap.restype = ctypes.c_void_p
_FAILED = ctypes.c_void_p(-1).value
_MOVE = 3  # MREMAP_MAYMOVE | MREMAP_FIXED
_fallocate = _blocking.fallocate
_PUNCH_HOLE_KEEPING_SIZE = 3
_CLOSE_ON_EXEC = 1
_MEMFD_CREATE_NUMBERS = {"x86_64": 319, "aarch64": 279, "ppc64le": 360}

_private_semaphore = (ctypes.c_int64 * 16)()
_instant.sem_init(_private_semaphore, 0, 0)

current_core = _instant.sched_getcpu


def memfd_create(name: str) -> int:
    """Create an anonymous file in memory, and return its descriptor.

    `os.memfd_create` is missing from Pythons that were built for old systems, such as conda's.
    Those systems' own libc lacks it too, though their kernels have the call.
    """
    create = getattr(_blocking, "memfd_create", None) or partial(
        _blocking.syscall, _MEMFD_CREATE_NUMBERS.get(platform.machine(), -1)
    )
    descriptor: int = create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise _last_error()
    return descriptor


def map_shared(descriptor: int, nbytes: int) -> memoryview:
    """Map a file into shared memory, for as long as any view of the result lasts.

    Unlike `mmap.mmap`, the mapping holds no descriptor.
    """
    return _map(descriptor, nbytes, mmap.MAP_SHARED)[0]


def map_private(descriptor: int, nbytes: int) -> memoryview:
    """Map a file as `map_shared` does, but so that a write changes only this process's copy."""
    return _map(descriptor, nbytes, mmap.MAP_PRIVATE)[0]


def prepare_private(descriptor: int, shared: memoryview) -> Callable[[], None]:
    """Return a function that makes a result of `map_shared` private, at the same address.

    The private mapping is made now and moved later, so the function needs neither the descriptor
    nor more memory. Only its first call acts.
    """
    private, unmap = _map(descriptor, len(shared), mmap.MAP_PRIVATE)
    size = ctypes.c_size_t(len(shared))

    def make_private() -> None:
        if (
            unmap.detach()
            and _blocking.mremap(private.obj, size, size, _MOVE, shared.obj) == _FAILED
        ):
            raise _last_error()

    return make_private


def _map(
    descriptor: int, nbytes: int, flags: int
) -> "tuple[memoryview, weakref.finalize[Any, Any]]":
    size, access = ctypes.c_size_t(nbytes), mmap.PROT_READ | mmap.PROT_WRITE
    address = _blocking.mmap(None, size, access, flags, descriptor, ctypes.c_long(0))
    if address == _FAILED:
        raise _last_error()
    memory = (ctypes.c_char * nbytes).from_address(address)
    unmap = weakref.finalize(memory, _blocking.munmap, ctypes.c_void_p(address), size)
    unmap.atexit = False
    return memoryview(memory).cast("B"), unmap


def release(descriptor: int, offset: int, nbytes: int) -> None:
    """Return the memory of part of a file to the system, keeping the file's size."""
    span = ctypes.c_int64(offset), ctypes.c_int64(nbytes)
    _fallocate(descriptor, _PUNCH_HOLE_KEEPING_SIZE, *span)


def fence() -> None:
    """Keep memory accesses before this call ahead of those after it, by using a semaphore."""
    _instant.sem_post(_private_semaphore)
    _instant.sem_trywait(_private_semaphore)


def _last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
