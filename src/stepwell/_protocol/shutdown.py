"""Decides how long a worker may take to close."""

import math
from collections.abc import Hashable
from enum import Enum, auto

from stepwell._protocol.deadlines import Deadlines, Stage, Stopwatch

GRACE = 3.0
SHORT_GRACE = 0.5
CLOSING_STAGES = Stage.CLOSE, Stage.EXIT


class ShutdownAction(Enum):
    """Names what to do next about a worker that has not finished closing."""

    WAIT = auto()
    INTERRUPT = auto()
    KILL = auto()


class ShutdownPolicy:
    """Decides when to interrupt or kill one worker that is being closed.

    Closing may take `close_timeout`, and a call that it has to wait for may take `GRACE`, but not
    go on past `stop_work_at`. A call that outlasts its time is interrupted, so that the other
    environments can close, and the worker is killed if that has no effect. After `close_timeout`,
    environments that close quickly still may, for `GRACE` more. Times are seconds since closing
    began.
    """

    def __init__(self, deadlines: Deadlines, stop_work_at: float) -> None:
        self._reset_timeout = deadlines.reset_timeout or math.inf
        self._close_timeout = deadlines.close_timeout or math.inf
        self._stop_work_at = stop_work_at
        self._stopwatch = Stopwatch()
        self._interrupted: tuple[Hashable, float] | None = None

    def decide(self, activity: Hashable, stage: Stage | None, now: float) -> ShutdownAction:
        """Return what to do about a worker that is seen at `activity`, in `stage`, at `now`."""
        seconds = self._stopwatch.look(activity, now)
        if now > self._close_timeout + GRACE:
            return ShutdownAction.KILL
        if self._interrupted and self._interrupted[0] == activity:
            return (
                ShutdownAction.KILL
                if now - self._interrupted[1] > SHORT_GRACE
                else ShutdownAction.WAIT
            )
        if stage in CLOSING_STAGES:
            overdue = seconds > self._reset_timeout
        else:
            # Whatever blocks one call often blocks those that are queued behind it.
            overdue = seconds > (SHORT_GRACE if self._interrupted else GRACE)
            overdue |= stage is not None and now >= self._stop_work_at
        if overdue or (now > self._close_timeout and seconds > SHORT_GRACE and stage is not None):
            self._interrupted = activity, now
            return ShutdownAction.INTERRUPT
        return ShutdownAction.WAIT
