"""Leaves to the caller the signals that a scheduler sends to every process of a job.

A caller that does not handle one dies of it, and its workers then follow.
"""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_NAMES = "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU"
SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]

_HAS_MASKS = hasattr(signal, "pthread_sigmask")  # On Windows, nothing can catch them.
_fork = threading.local()


@contextmanager
def blocked() -> Iterator[None]:
    """Block the signals in this thread, so that a program started meanwhile begins with them so."""
    if not _HAS_MASKS:
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def ignore_here() -> None:
    """Make the signals do nothing to this process, and still end the processes that it starts.

    Those would inherit `SIG_IGN`, and an environment could then not terminate its simulator.
    """
    for number in SIGNALS:
        signal.signal(number, _do_nothing)
        if _HAS_MASKS:
            signal.siginterrupt(number, False)  # Native code may not expect EINTR.
    if _HAS_MASKS:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_reset_in_fork)


def _do_nothing(number: int, frame: Any) -> None:
    pass


def _block() -> None:
    """Keep a signal for a new fork waiting until that has dropped the handler."""
    _fork.__dict__.setdefault("mask", signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS))


def _unblock() -> None:
    # A fork of a worker that is itself a worker has these hooks twice.
    if (mask := _fork.__dict__.pop("mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _reset_in_fork() -> None:
    for number in SIGNALS:
        if signal.getsignal(number) is _do_nothing:
            signal.signal(number, signal.SIG_DFL)
    _unblock()
