"""Holds Python's signal handlers back while a pool's state is half changed.

A handler, and so a KeyboardInterrupt, can run between any two bytecodes of the main thread. While
signals are held, each handler is replaced by a stand-in that only notes the signal. The real one
runs at `run_pending` or `release`, where the pool's state is whole. Blocking the signals would not
do, since another thread would receive them and Python would run the handler all the same.
"""

import os
import signal
import sys
import threading
from _signal import getsignal  # type: ignore[import-not-found]
from _signal import signal as set_handler  # The public two take ten times as long.
from collections.abc import Callable
from threading import get_ident
from time import monotonic
from typing import Any

_NAMES = "INT TERM HUP QUIT ALRM VTALRM PROF USR1 USR2 CHLD CONT TSTP WINCH XCPU BREAK"
_SIGNALS = tuple(
    int(getattr(signal, f"SIG{it}")) for it in _NAMES.split() if hasattr(signal, f"SIG{it}")
)

_LONGEST_HOLD_SECONDS = 2.0
"""A signal that comes again after this long is handled at once, in case the pool is stuck."""


class _StandIn:
    def __init__(self, number: int, handler: Callable[[int, Any], Any]) -> None:
        self.number, self.handler = number, handler
        # Environments use timers and the like, and a user must be able to stop one that hangs.
        ends_the_job = number in (signal.SIGTERM, signal.SIGINT)
        self._waits_for_environment = ends_the_job and handler is not signal.default_int_handler

    def __call__(self, number: int, frame: Any) -> None:
        if _state.held and (self._waits_for_environment or not _state.in_environment):
            _, since = pending.setdefault(number, (self, monotonic()))
            if monotonic() - since < _LONGEST_HOLD_SECONDS:
                return
            del pending[number]
        self.handler(number, frame)


class _State:
    held = in_environment = False
    main_thread = threading.main_thread().ident
    known: tuple[list[Any], list[_StandIn]] = [], []
    """The handlers of `_SIGNALS` at the last look, and a stand-in for each that is Python's."""


_state = _State()
pending: dict[int, tuple[_StandIn, float]] = {}
"""The signals whose handlers have yet to run, each with the time at which it came."""


def hold() -> bool:
    """Begin to hold signals. Return whether this call did, and so must be followed by `release`."""
    if _state.held or get_ident() != _state.main_thread:
        return False
    handlers = [*map(getsignal, _SIGNALS)]
    if handlers != _state.known[0]:
        _state.known = (
            handlers,
            [
                handler if type(handler) is _StandIn else _StandIn(number, handler)
                for number, handler in zip(_SIGNALS, handlers, strict=True)
                if callable(handler)
            ],
        )
    try:
        for stand_in in _state.known[1]:
            set_handler(stand_in.number, stand_in)
        # Set last and cleared first. A stand-in that is somehow left in place then does no harm.
        _state.held = True
    except BaseException:
        _put_handlers_back()
        raise
    return True


def release() -> None:
    """Put the handlers back, and run those whose signals came meanwhile."""
    try:
        _state.held = False
        _put_handlers_back()
    except BaseException:  # From a handler that was not held any more.
        _put_handlers_back()
        raise
    if pending:
        _run_handlers()


def run_pending() -> None:
    """Run the handlers that are waiting, and go on holding signals."""
    try:
        release()
    finally:
        hold()


def run_environment(function: Callable[[Any], Any], argument: Any) -> Any:
    """Call environments' code in this process, where Ctrl-C and timers act as in a plain loop."""
    if get_ident() != _state.main_thread:
        return function(argument)
    before = _state.in_environment
    try:
        _state.in_environment = True
        return function(argument)
    finally:
        _state.in_environment = before


def _put_handlers_back() -> None:
    for stand_in in _state.known[1]:
        if getsignal(stand_in.number) is stand_in:
            set_handler(stand_in.number, stand_in.handler)


def _run_handlers() -> None:
    number = next(iter(pending), 0)
    stand_in, _ = pending.pop(number, (None, 0))
    try:
        if stand_in:
            stand_in.handler(number, sys._getframe())
    finally:
        if pending:
            _run_handlers()


def _release_in_fork() -> None:
    pending.clear()
    _state.main_thread, _state.in_environment = get_ident(), False
    if _state.held:
        release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_in_fork)
