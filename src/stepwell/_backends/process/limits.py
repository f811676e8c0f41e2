"""Turns a shortage of memory, descriptors or processes into an error that names the limit."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

from stepwell._backends.process.allowance import available_memory

_ALWAYS_FITS = 1 << 20
_FEWER = "use fewer environments or smaller observations"
_MEMORY_ADVICE = {
    errno.EFBIG: f"it counts as a file, so raise `ulimit -f`, or {_FEWER}",
    errno.ENOMEM: f"{_FEWER}, or raise `ulimit -v` if that is set",
}
_DESCRIPTORS = (
    "Too few file descriptors: each worker needs three; use fewer workers, or raise `ulimit -n`"
)
_START_ADVICE = {
    errno.EMFILE: _DESCRIPTORS,
    errno.ENFILE: _DESCRIPTORS,
    errno.EAGAIN: "Too many processes: use fewer workers, or raise `ulimit -u`",
}


@contextmanager
def reserving(nbytes: int, already_counted: bool = False) -> Iterator[None]:
    """Raise `MemoryError` if the `with` body can't get `nbytes` of shared memory."""
    try:
        if not already_counted and nbytes > _ALWAYS_FITS and nbytes > available_memory():
            raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))
        yield
    except OSError as error:
        if error.errno in _START_ADVICE:
            raise
        raise MemoryError(
            f"could not reserve {nbytes / 1e6:,.1f} MB of shared memory ({error.strerror}); "
            + _MEMORY_ADVICE.get(error.errno or 0, _FEWER)
        ) from None


@contextmanager
def starting_workers() -> Iterator[None]:
    """Add the remedy to an `OSError` that comes from a lack of descriptors or processes."""
    try:
        yield
    except OSError as error:
        if error.errno in _START_ADVICE:
            raise OSError(error.errno, _START_ADVICE[error.errno]) from None
        raise
