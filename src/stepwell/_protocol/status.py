"""Shows a caller what a worker is doing, even after its death, in a few shared words."""

import time
from collections.abc import Callable
from typing import NamedTuple

from stepwell._protocol.deadlines import Stage

# The indices of the words: the current call; the number of the current command; the number of the
# last command that the backup is for; whether the worker is to close; a signal for it to act on,
# where the system can't send one; the step that a rollout has reached; whether it is to stop; and
# the number of a command for whose sake the worker is to stop waiting for its subworkers.
ACTIVITY, REQUEST, BACKED_UP, CLOSING, SIGNAL, ROLLOUT_STEP, STOP_ROLLOUTS, NEXT_REQUEST = range(8)
IDLE = -1
NBYTES = 64

_ROW_BITS, _STAGE_BITS, _SERIAL_BITS = 32, 4, 24
IN_POLICY = Stage.POLICY << _ROW_BITS
"""The `ACTIVITY` of a worker that is running a rollout's policy."""


class Activity(NamedTuple):
    """Identifies one call of one environment. No two consecutive calls compare equal."""

    row: int
    stage: Stage
    serial: tuple[int, int]


class Status:
    """Reads and writes one worker's status words.

    An activity is packed into one word, so it is never seen half-written. A step's word is just the
    row, which lets the stepping loop store it without any arithmetic. The words are diagnostics: no
    data is read on the strength of them while the writer lives.
    """

    sleep: Callable[[float], None] = staticmethod(time.sleep)

    def __init__(self, buffer: memoryview | None = None) -> None:
        self.words = (buffer or memoryview(bytearray(NBYTES))).cast("q")
        self._serial = 0

    def clear(self) -> None:
        """Show a worker that is idle, and has had no command."""
        self.words[ACTIVITY] = self.words[REQUEST] = self.words[BACKED_UP] = IDLE

    def begin(self, row: int, stage: Stage) -> None:
        """Show that a row's environment is starting a call."""
        self._serial = (self._serial + 1) % (1 << _SERIAL_BITS)
        self.words[ACTIVITY] = (self._serial << _STAGE_BITS | stage) << _ROW_BITS | row

    def wait(self, seconds: float) -> None:
        """Sleep before a restart, and show that this is no hang."""
        if seconds:
            self.begin(0, Stage.WAIT)
            self.sleep(seconds)

    def show(self, activity: Activity | None) -> None:
        """Show the activity that a worker on another machine has reported."""
        self.words[ACTIVITY] = IDLE
        if activity:
            self.words[REQUEST], serial = activity.serial
            self._serial = serial - 1
            self.begin(activity.row, activity.stage)

    def activity(self) -> Activity | None:
        """Return the call that the worker is in, or `None` if it is in none."""
        number, word = self.words[REQUEST], self.words[ACTIVITY]
        if word == IDLE:
            return None
        rest, row = divmod(word, 1 << _ROW_BITS)
        serial, stage = divmod(rest, 1 << _STAGE_BITS)
        return Activity(row, Stage(stage), (number, serial + self.words[ROLLOUT_STEP]))
