"""Sends notices, such as log records, from a worker to its caller at any time.

A notice goes into a queue in shared memory, where the caller finds it even if the worker hangs or
dies. The next reply tells the caller to look, and brings those that the queue had no room for.
Logging, imports and `__main__` belong to a whole process, and so does this module's state.
"""

import os
import pickle
import threading
import time
from collections.abc import Callable
from typing import Any

from stepwell._protocol.status import ACTIVITY, IDLE, REQUEST, Status

_POLL_SECONDS = 0.002

due: set[Callable[[], None] | None] = set()
"""Functions for `flush` to run. Any entry, even `None`, means that the next reply must call it."""

_overflow: list[bytes] = []
_overflowed_in = -1
"""The command whose reply has overflow. Until the next, later notices must not overtake that."""
_pid = 0
_put: Callable[[bytes], bool]
_take_answer: Callable[[], bytes]
_status: Status
_sending = _asking = threading.RLock()


def connect(put: Callable[[bytes], bool], take_answer: Callable[[], bytes], status: Status) -> None:
    """Make this process a worker that sends notices by `put` and gets answers by `take_answer`."""
    global _pid, _put, _take_answer, _status, _sending, _asking, _overflowed_in
    _overflowed_in = -1
    _pid, _put, _take_answer, _status = os.getpid(), put, take_answer, status
    _sending, _asking = threading.RLock(), threading.RLock()  # A fork may inherit them locked.
    due.clear()
    _overflow.clear()


def is_connected() -> bool:
    """Return whether this is a worker, and not a process that an environment has forked."""
    return os.getpid() == _pid


def is_between_calls() -> bool:
    """Return whether this thread is running the worker's own code, and no environment's."""
    return _status.words[ACTIVITY] == IDLE and threading.main_thread() is threading.current_thread()


def send(notice: tuple[Any, ...]) -> None:
    """Send a notice, whose first item says what kind it is."""
    _send(pickle.dumps(notice))


def ask(notice: tuple[Any, ...]) -> bytes:
    """Send a notice and return the answer, which comes while the caller waits for this worker."""
    question = pickle.dumps(notice)
    with _asking:
        while not _put_now(question):
            time.sleep(_POLL_SECONDS)
        # An interrupted caller may have answered an earlier question twice.
        while not (answer := _take_answer()).startswith(question):
            time.sleep(_POLL_SECONDS)
    return answer.removeprefix(question)


def pass_on(data: bytes) -> bytes | None:
    """Forward a notice from an instance's own process to the caller, and return any answer."""
    notice = pickle.loads(data)
    if notice[0] == "name":
        return data + ask(notice)
    _send(data)
    return None


def flush() -> list[bytes]:
    """Return the notices that must travel in the reply that is about to be sent."""
    global _overflowed_in
    for function in filter(None, list(due)):
        due.discard(function)
        function()
    with _sending:
        due.discard(None)
        overflow = _overflow.copy()
        _overflow.clear()
        _overflowed_in = _status.words[REQUEST] if overflow else -1
    return overflow


def _put_now(data: bytes) -> bool:
    with _sending:
        return _put(data)


def _send(data: bytes) -> None:
    """Queue a notice, or keep it for the next reply if it, or one before it, had no room."""
    with _sending:
        if _overflow or _overflowed_in == _status.words[REQUEST] or not _put(data):
            _overflow.append(data)
        due.add(None)
