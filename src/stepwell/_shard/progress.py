"""A few shared words from which a caller learns what a worker is doing, even after its death."""

from typing import NamedTuple

from stepwell._supervisor.deadlines import Stage

ACTIVITY, REQUEST, BACKED_UP, CLOSING = range(4)
IDLE = -1
NBYTES = 64

_ROW_BITS, _STAGE_BITS, _SERIAL_BITS = 32, 4, 24


class Activity(NamedTuple):
    """One call of one environment. No two calls in a row compare equal."""

    row: int
    stage: Stage
    serial: tuple[int, int]


class Progress:
    """An activity is packed into one word, so it is never seen half-written.

    A step's word is just the row, which lets the stepping loop store it without any arithmetic.
    The words are diagnostics: no data is read on the strength of them while the writer lives.
    """

    def __init__(self, buffer: memoryview | None = None) -> None:
        self.words = (buffer or memoryview(bytearray(NBYTES))).cast("q")
        self._serial = 0

    def clear(self) -> None:
        self.words[ACTIVITY] = self.words[REQUEST] = self.words[BACKED_UP] = IDLE

    def begin(self, row: int, stage: Stage) -> None:
        self._serial = (self._serial + 1) % (1 << _SERIAL_BITS)
        self.words[ACTIVITY] = (self._serial << _STAGE_BITS | stage) << _ROW_BITS | row

    def show(self, activity: Activity | None) -> None:
        """Mirrors a worker on another machine."""
        self.words[ACTIVITY] = IDLE
        if activity:
            self.words[REQUEST], serial = activity.serial
            self._serial = serial - 1
            self.begin(activity.row, activity.stage)

    def activity(self) -> Activity | None:
        request, word = self.words[REQUEST], self.words[ACTIVITY]
        if word == IDLE:
            return None
        rest, row = divmod(word, 1 << _ROW_BITS)
        serial, stage = divmod(rest, 1 << _STAGE_BITS)
        return Activity(row, Stage(stage), (request, serial))
