"""Turns an alarm that an environment could not set into an error.

Graders limit their time with `signal.alarm`, and count any error as a wrong answer. Off the main
thread Python refuses their handler, so every answer would be wrong, in silence.
"""

import _signal  # type: ignore[import-not-found]
import threading
from typing import Any

_TIMERS = {getattr(_signal, name, None) for name in ("SIGALRM", "SIGVTALRM", "SIGPROF")}
_set_handler = _signal.signal


class _Thread(threading.local):
    was_refused = False


_thread = _Thread()


def watch() -> None:
    """Begin to note refusals in this process. `signal.signal` behaves as before."""
    _signal.signal = _set_handler_and_note  # Also reaches those who have imported the public name.


def check() -> None:
    """Raise if this thread has ever been refused the handler of a timer."""
    if _thread.was_refused:
        raise RuntimeError(
            "the environment limits its time with signal.alarm, which works only on a process's "
            "main thread, so its results may be wrong. Run it in workers, without threads=True "
            "or workers=0; or remove its alarm, and set step_timeout"
        )


def _set_handler_and_note(number: int, handler: Any) -> Any:
    try:
        return _set_handler(number, handler)
    except ValueError:
        _thread.was_refused |= number in _TIMERS
        raise
