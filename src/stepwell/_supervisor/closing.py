"""Decides how long a worker may take to close."""

from collections.abc import Hashable
from enum import Enum, auto

from stepwell._supervisor.deadlines import Deadlines, Stage, Stopwatch

GRACE = 3.0
SHORT_GRACE = 0.5


class Order(Enum):
    WAIT = auto()
    INTERRUPT = auto()
    KILL = auto()


class Usher:
    """Lets a worker go on while it makes progress. A call that does not is interrupted, so that
    the other environments can close, and the worker is killed if that has no effect.

    Graces are short after the first interruption, since whatever blocks one call often blocks all.
    """

    def __init__(self, deadlines: Deadlines, stop_work_at: float) -> None:
        self._close_grace = deadlines.limit(Stage.CLOSE) or GRACE
        self._stop_work_at = stop_work_at
        self._stopwatch = Stopwatch()
        self._interrupted: tuple[Hashable, float] | None = None

    def decide(self, activity: Hashable, stage: Stage | None, now: float) -> Order:
        seconds = self._stopwatch.look(activity, now)
        if self._interrupted and self._interrupted[0] == activity:
            return Order.KILL if now - self._interrupted[1] > SHORT_GRACE else Order.WAIT
        grace = self._close_grace if stage is Stage.CLOSE else GRACE
        if self._interrupted:
            grace = min(grace, SHORT_GRACE)
        unwanted = stage not in (None, Stage.CLOSE) and now >= self._stop_work_at
        if seconds > grace or unwanted:
            self._interrupted = activity, now
            return Order.INTERRUPT
        return Order.WAIT
