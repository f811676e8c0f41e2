"""Tells a hang from a slow but healthy worker."""

from collections.abc import Hashable
from dataclasses import dataclass
from enum import IntEnum

_ALLOWANCE_BETWEEN_CALLS = 30.0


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

    def passed(self, stage: Stage | None, seconds: float) -> bool:
        """No stage means that the worker has work, and is starting up or between two calls."""
        if stage is None:
            return bool(self._limits) and seconds > max(self._limits) + _ALLOWANCE_BETWEEN_CALLS
        limit = self.limit(stage)
        return limit is not None and seconds > limit

    def backstop(self) -> "Deadlines":
        """For a worker that enforces these deadlines itself, on processes of its own."""
        limits = self.step_timeout, self.reset_timeout
        return Deadlines(*[limit and limit + _ALLOWANCE_BETWEEN_CALLS for limit in limits])

    @property
    def inspection_interval(self) -> float:
        """How often to look at a worker, and so how late a hang or death can be noticed."""
        return max(min([0.1, *[limit / 10 for limit in self._limits]]), 0.002)

    @property
    def _limits(self) -> list[float]:
        return [limit for limit in (self.step_timeout, self.reset_timeout) if limit is not None]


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
