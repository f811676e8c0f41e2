"""Holds Python's signal handlers back while a pool's state is half changed.

A handler, and so a KeyboardInterrupt, can run between any two bytecodes of the main thread. While
signals are held, each handler is replaced by a stand-in that only notes the signal. The real one
runs at `run_pending` or `release`, where the pool's state is whole. Blocking the signals would not
do, since another thread would receive them and Python would run the handler all the same.
"""

import ctypes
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

from stepwell._native import fastest
from stepwell._worker.envs.exits import has_interrupted, note_interrupt

_NAMES = "INT TERM HUP QUIT ALRM VTALRM PROF USR1 USR2 CHLD CONT TSTP WINCH XCPU BREAK"
_SIGNALS = tuple(
    int(getattr(signal, f"SIG{it}")) for it in _NAMES.split() if hasattr(signal, f"SIG{it}")
)

_LONGEST_HOLD_SECONDS = 2.0
"""A signal that comes again after this long is handled at once, in case the pool is stuck."""

_sigaction = ctypes.PyDLL(None).sigaction if os.name == "posix" else lambda *arguments: 0
_Action = ctypes.c_void_p * 32
"""Has room for a `struct sigaction`, which begins with the address of the native handler."""


class _StandIn:
    """Takes the place of a signal's handler, and delays it while signals are held."""

    def __init__(self, number: int, handler: Callable[[int, Any], Any]) -> None:
        self.number, self.handler = number, handler
        # Environments use timers and the like, and a user must be able to stop one that hangs.
        ends_the_job = number in (signal.SIGTERM, signal.SIGINT)
        self._waits_for_environment = ends_the_job and handler is not signal.default_int_handler

    def __call__(self, number: int, frame: Any) -> None:
        if _state.holder and (self._waits_for_environment or not _state.in_environment):
            _, since = pending.setdefault(number, (self, monotonic()))
            if monotonic() - since < _LONGEST_HOLD_SECONDS:
                return
            del pending[number]
        self.run(frame, _state.holder)

    def run(self, frame: Any, holder: object) -> None:
        """Run the real handler, noting that it interrupts a call of `holder`'s."""
        before = _state.interrupted
        try:
            _state.interrupted = (*before, holder)
            self.handler(self.number, frame)
        except BaseException as raised:
            if holder:
                note_interrupt(raised, holder)
            raise
        finally:
            _state.interrupted = before


_Swap = tuple[int, Any, _StandIn | None]
"""A signal's number, its handler, and a stand-in if the handler is a function."""


class _State:
    def __init__(self) -> None:
        self.holder: object = None
        """The guard of the call for which signals are held, if they are."""
        self.interrupted: tuple[object, ...] = ()
        """The holder of each call that a running handler has interrupted."""
        self.in_environment = False
        self.main_thread = threading.main_thread().ident
        self.swaps: tuple[_Swap, ...] = ((_SIGNALS[0], object(), None),)
        """One for each of `_SIGNALS`. The initial one never fits, so the first hold makes them."""
        self.ran_environment = False
        """Whether code has run in this hold that may have changed a signal's action."""


_state = _State()
_actions = {number: _Action() for number in _SIGNALS}
_pythons_action = _Action()
pending: dict[int, tuple[_StandIn, float]] = {}
"""The signals whose handlers have yet to run, each with the time at which it came."""


def swap_handlers(swaps: tuple[_Swap, ...], back: bool, reads: bool) -> bool:
    """Put the stand-ins in place of Python's handlers, or with `back` the reverse.

    `signal.signal` drops `SA_RESTART`, and a native handler such as `faulthandler`'s, so each
    signal's action is set again: as it is now with `reads`, and else as it was last read. A
    native handler is still gone for that moment, so a stand-in beneath one stays for good.

    Return `False` if a handler is neither of its swap's two.
    """
    for number, handler, stand_in in swaps:
        present = getsignal(number)
        if not back and present is not handler and present is not stand_in:
            return False
        if stand_in is None:
            continue
        old, new = (stand_in, handler) if back else (handler, stand_in)
        if reads:
            _sigaction(number, None, _actions[number])
        if present is not old or (back and _actions[number][0] != _pythons_action[0]):
            continue
        try:
            set_handler(number, new)
            if not _pythons_action[0]:
                _sigaction(number, None, _pythons_action)
        finally:
            _sigaction(number, _actions[number], None)
    return True


_swap_handlers = fastest(swap_handlers)


def hold(holder: object, thread: int) -> bool:
    """Begin to hold signals. Return whether this call did, and so must be followed by `release`."""
    if _state.holder or thread != _state.main_thread:
        return False
    try:
        while not _swap_handlers(_state.swaps, False, True):
            _state.swaps = tuple(map(_swap_for, _SIGNALS))
        # Set last and cleared first. A stand-in that is left in place then does no harm.
        _state.ran_environment, _state.holder = False, holder
    except BaseException:
        _swap_handlers(_state.swaps, True, True)
        raise
    return True


def release() -> None:
    """Put the handlers back, and run those whose signals came meanwhile."""
    try:
        holder, _state.holder = _state.holder, None
        _swap_handlers(_state.swaps, True, _state.ran_environment)
    except BaseException as raised:  # From a handler that was not held any more.
        _swap_handlers(_state.swaps, True, True)
        note_interrupt(raised, holder)
        raise
    if pending:
        _run_handlers(holder)


def run_pending() -> None:
    """Run the handlers that are waiting, and go on holding signals."""
    holder = _state.holder
    try:
        release()
    finally:
        hold(holder, get_ident())


def run_environment(function: Callable[[Any], Any], argument: Any) -> Any:
    """Call environments' code in this process, where Ctrl-C and timers act as in a plain loop."""
    if (thread := get_ident()) != _state.main_thread:
        return function(argument)
    # A pool builds outside its guard, and must still tell a handler's exit from an environment's.
    before, began_hold = _state.in_environment, not _state.holder and hold(function, thread)
    try:
        _state.in_environment = _state.ran_environment = True
        return function(argument)
    finally:
        _state.in_environment = before
        if began_hold:
            release()


def has_cut_into(holder: object) -> bool:
    """Return whether the caller runs because a signal has interrupted a call of `holder`'s.

    It is then a handler, or a `finally` or `except` that a handler's exception has reached.
    """
    return holder in _state.interrupted or has_interrupted(sys.exception(), holder)


def _swap_for(number: int) -> _Swap:
    handler = getsignal(number)
    if type(handler) is _StandIn:
        return number, handler.handler, handler
    return number, handler, _StandIn(number, handler) if callable(handler) else None


def _run_handlers(holder: object) -> None:
    stand_in, _ = pending.pop(next(iter(pending), 0), (None, 0))
    try:
        if stand_in:
            stand_in.run(sys._getframe(), holder)
    finally:
        if pending:
            _run_handlers(holder)


def _release_in_fork() -> None:
    pending.clear()
    _state.main_thread, _state.in_environment = get_ident(), False
    if _state.holder:
        release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_in_fork)
