"""The few things that the ring needs of Linux and that Python does not offer."""

import ctypes
import fcntl
import itertools
import mmap
import operator
import os
import signal
import weakref
from collections.abc import Callable, Iterator
from functools import partial

SEMAPHORE_BYTES = 128  # Room for a `sem_t`, on cache lines of its own.

_blocking = ctypes.CDLL(None, use_errno=True)
_instant = ctypes.PyDLL(None)  # Keeps the GIL, which is faster.

_blocking.mmap.restype = ctypes.c_void_p
_PUNCH_HOLE_KEEPING_SIZE = 3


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


class Semaphore:
    """A POSIX semaphore in shared memory. It has no name, so nothing can be left behind.

    `try_take` and `take` return 0 on success.
    """

    def __init__(self, memory: memoryview) -> None:
        self._pointer = ctypes.byref(ctypes.c_char.from_buffer(memory))
        self.post: Callable[[], int] = partial(_instant.sem_post, self._pointer)
        self.try_take: Callable[[], int] = partial(_instant.sem_trywait, self._pointer)
        self.take: Callable[[], int] = partial(_blocking.sem_wait, self._pointer)

    def initialise(self) -> None:
        _instant.sem_init(self._pointer, 1, 0)

    def tally(self) -> Iterator[int]:
        """Each `next` tries to take a token, and gives the number taken so far.

        The count is kept in C, so a KeyboardInterrupt can't come between taking and counting.
        """
        attempts = map(_instant.sem_trywait, itertools.repeat(self._pointer))
        return itertools.accumulate(map(operator.not_, attempts))
