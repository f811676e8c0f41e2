"""The few things that the ring needs of Linux and that Python does not offer."""

import ctypes
import fcntl
import mmap
import os
import platform
import signal
import weakref

WEAKLY_ORDERED = platform.machine() != "x86_64"
"""On x86, other cores see stores in order, and loads happen in order. Elsewhere, use `fence`."""

_blocking = ctypes.CDLL(None, use_errno=True)
_instant = ctypes.PyDLL(None)  # Keeps the GIL, which is faster.

_blocking.mmap.restype = ctypes.c_void_p
_PUNCH_HOLE_KEEPING_SIZE = 3

_private_semaphore = (ctypes.c_int64 * 16)()
_instant.sem_init(_private_semaphore, 0, 0)


def map_shared(descriptor: int, nbytes: int) -> memoryview:
    """Unlike `mmap.mmap`, holds no descriptor. The mapping lasts as long as any view of it."""
    size, access = ctypes.c_size_t(nbytes), mmap.PROT_READ | mmap.PROT_WRITE
    address = _blocking.mmap(None, size, access, mmap.MAP_SHARED, descriptor, ctypes.c_long(0))
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    memory = (ctypes.c_char * nbytes).from_address(address)
    weakref.finalize(memory, _blocking.munmap, ctypes.c_void_p(address), size).atexit = False
    return memoryview(memory).cast("B")


def release(descriptor: int, offset: int, nbytes: int) -> None:
    span = ctypes.c_int64(offset), ctypes.c_int64(nbytes)
    _blocking.fallocate(descriptor, _PUNCH_HOLE_KEEPING_SIZE, *span)


def die_soon_after_input(descriptor: int) -> None:
    """Has the kernel end this process 3 s after `descriptor` becomes readable, with no Python.

    The input raises SIGQUIT, whose handler is libc's `alarm`, which takes the signal's number for
    its seconds. That works even while C code holds the GIL for ever.
    """
    _instant.signal(signal.SIGQUIT, _instant.alarm)
    fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGQUIT)
    fcntl.fcntl(descriptor, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(descriptor, fcntl.F_SETFL, fcntl.fcntl(descriptor, fcntl.F_GETFL) | os.O_ASYNC)


def fence() -> None:
    """Keeps memory accesses before this call ahead of those after it, as semaphores must."""
    _instant.sem_post(_private_semaphore)
    _instant.sem_trywait(_private_semaphore)


def current_core() -> int:
    return int(_instant.sched_getcpu())
