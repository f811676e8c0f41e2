"""Tells a hang from a slow but healthy worker."""

from collections.abc import Hashable
from dataclasses import dataclass
from enum import IntEnum


class Stage(IntEnum):
    """What an environment is being asked to do."""

    STEP = 0
    RESET = 1
    CONSTRUCTION = 2
    CALL = 3
    RENDER = 4
    CLOSE = 5

    def __str__(self) -> str:
        return self.name.lower()


@dataclass(frozen=True)
class Deadlines:
    """Seconds allowed for one call of one environment."""

    step_timeout: float | None = None
    reset_timeout: float | None = None

    def option_for(self, stage: Stage) -> str:
        slow = stage in (Stage.RESET, Stage.CONSTRUCTION, Stage.CLOSE)
        return "reset_timeout" if slow else "step_timeout"

    def limit(self, stage: Stage) -> float | None:
        limit: float | None = getattr(self, self.option_for(stage))
        return limit

    def passed(self, stage: Stage, seconds: float) -> bool:
        limit = self.limit(stage)
        return limit is not None and seconds > limit


class Stopwatch:
    """Times one worker's current call from outside, by noting when its activity last changed.

    The worker reads no clock, so deadlines cost it nothing. The figure can only be too low, by up
    to the gap between two looks: a call within its deadline is never taken for a hang.
    """

    def __init__(self) -> None:
        self._activity: Hashable = None
        self._since = 0.0

    def look(self, activity: Hashable, now: float) -> float:
        """Seconds for which the worker has been seen at `activity`. `None` means idle."""
        if activity is None or activity != self._activity:
            self._since = now
            self._activity = activity
        return now - self._since
