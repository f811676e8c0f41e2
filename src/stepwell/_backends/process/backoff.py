"""Stops a reader from spinning while it shares its core with a thread that never yields.

A yield hands such a thread a whole time slice, about 3 ms, whereas a sleeper that is woken gets
the core at once. Torch's idle OpenMP threads are the usual case: they spin after every forward
pass, on every core.
"""

LATE_NS = 1_000_000
"""A message that waits this long for a spinning reader shows that the reader had lost its core."""

# Sleeping costs a hundredth of a time slice, so it pays if one message in a hundred is late.
_BREAK_EVEN = 100
_GROWTH = 4
_LONGEST_PAUSE = 1024


class Backoff:
    """Decides from which message on a reader may spin again, after one that was late.

    Pauses are counted in messages, so that a reader need only compare a number with `spins_from`.
    """

    def __init__(self) -> None:
        self.spins_from = 0
        self._pause = 1

    def was_late(self, number: int) -> None:
        """Pause spinning after a late message, and for longer if the last pause ended recently."""
        again = number - self.spins_from < _BREAK_EVEN
        self._pause = min(self._pause * _GROWTH, _LONGEST_PAUSE) if again else 1
        self.spins_from = number + self._pause
