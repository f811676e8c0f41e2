"""Leaves SIGTERM to the caller, when a scheduler sends it to every process of a job."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_HAS_MASKS = hasattr(signal, "pthread_sigmask")  # On Windows, nothing can catch the signal.
_fork = threading.local()


@contextmanager
def blocked() -> Iterator[None]:
    """Block the signal in this thread, so that a program started meanwhile begins with it so."""
    if not _HAS_MASKS:
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def ignore_here() -> None:
    """Make the signal do nothing to this process, and still end the processes that it starts.

    Those would inherit `SIG_IGN`, and an environment could then not terminate its simulator.
    """
    signal.signal(signal.SIGTERM, _do_nothing)
    if _HAS_MASKS:
        signal.siginterrupt(signal.SIGTERM, False)  # Native code may not expect EINTR.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_reset_in_fork)


def _do_nothing(number: int, frame: Any) -> None:
    pass


def _block() -> None:
    """Keep a signal for a new fork waiting until that has dropped the handler."""
    _fork.__dict__.setdefault("mask", signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]))


def _unblock() -> None:
    # A fork of a worker that is itself a worker has these hooks twice.
    if (mask := _fork.__dict__.pop("mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _reset_in_fork() -> None:
    if signal.getsignal(signal.SIGTERM) is _do_nothing:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _unblock()
