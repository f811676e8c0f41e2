"""Delivers signals to the caller at chosen moments."""

import inspect
import os
import signal
import sys
from contextlib import contextmanager


@contextmanager
def handling(number, handler):
    earlier = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, earlier)


def raising(error):
    """A signal handler that raises `error`."""

    def handler(number, frame):
        raise error

    return handler


def signal_caller(number):
    """A hook that sends a signal to this process, from whichever process it runs in."""
    caller = os.getpid()
    return lambda env: os.kill(caller, number)


class NewPlaces:
    """Raises a signal at the first place in a call where none was raised before.

    The places are those where Python looks for signals: the start of a function, and the return
    from one that is written in C.
    """

    def __init__(self, number):
        self._number, self.visited, self.latest = number, set(), None

    def run(self, call):
        """Make the call. Afterwards `latest` describes the place, or is `None` if none is left."""
        self.latest = None
        sys.setprofile(self._look)
        try:
            return call()
        finally:
            sys.setprofile(None)

    def _look(self, frame, event, _):
        if event not in ("call", "c_return") or self.latest:
            return
        # A generator also starts when it is collected, and Python then drops any exception.
        if frame.f_code.co_flags & inspect.CO_GENERATOR and event == "call":
            return
        place = frame.f_code, frame.f_lasti, frame.f_back.f_code, frame.f_back.f_lasti
        if place not in self.visited:
            self.visited.add(place)
            self.latest = f"{event} at {frame.f_code.co_filename}:{frame.f_lineno}"
            signal.raise_signal(self._number)
