"""Tells a hang from a slow but healthy worker."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from enum import IntEnum

_ALLOWANCE_BETWEEN_CALLS = 30.0


class Stage(IntEnum):
    """Names what an environment is being asked to do."""

    STEP = 0
    RESET = 1
    CONSTRUCTION = 2
    CALL = 3
    RENDER = 4
    CLOSE = 5
    EXIT = 6
    """Every environment is closed, and their threads, exit handlers and processes are finishing."""
    POLICY = 7
    """No environment is running, as the user's policy is choosing a rollout's next actions."""
    WAIT = 8
    """No environment is running, as the worker is waiting out `restart_delay`."""

    @property
    def runs_no_environment(self) -> bool:
        return self in (Stage.POLICY, Stage.WAIT)

    def __str__(self) -> str:
        return self.name.lower()


@dataclass(frozen=True)
class Deadlines:
    """Holds the seconds allowed for one call of one environment. `None` means no limit."""

    step_timeout: float | None = None
    reset_timeout: float | None = None
    close_timeout: float | None = 60.0
    """The limit on the whole of closing, and not on one call."""

    def option_for(self, stage: Stage) -> str:
        """Return the name of the option that limits a call in this stage."""
        slow = stage in (Stage.RESET, Stage.CONSTRUCTION, Stage.CLOSE, Stage.EXIT)
        return "reset_timeout" if slow else "step_timeout"

    def limit(self, stage: Stage) -> float | None:
        """Return the seconds allowed for a call in this stage."""
        return None if stage.runs_no_environment else getattr(self, self.option_for(stage))

    def passed(self, stage: Stage | None, seconds: float) -> bool:
        """Return whether a worker that has spent `seconds` in one call is overdue.

        No stage means that the worker has work, and is starting up or between two calls.
        """
        if stage is None:
            return bool(self._limits) and seconds > max(self._limits) + _ALLOWANCE_BETWEEN_CALLS
        limit = self.limit(stage)
        return limit is not None and seconds > limit

    def backstop(self) -> "Deadlines":
        """Return longer deadlines, for a worker that enforces these on its own processes."""
        limits = self.step_timeout, self.reset_timeout
        longer = [limit and limit + _ALLOWANCE_BETWEEN_CALLS for limit in limits]
        return replace(self, step_timeout=longer[0], reset_timeout=longer[1])

    @property
    def inspection_interval(self) -> float:
        """Return the seconds between looks at a worker: how late a hang or death can be seen."""
        return max(min([0.1, *[limit / 10 for limit in self._limits]]), 0.002)

    @property
    def longest_gap(self) -> float:
        """Return the most that the time between two looks at a worker counts for."""
        return max(3 * self.inspection_interval, 0.03)

    @property
    def _limits(self) -> list[float]:
        return [limit for limit in (self.step_timeout, self.reset_timeout) if limit is not None]


class Stopwatch:
    """Times one worker's current call from outside, by noting when its activity last changed.

    The worker reads no clock, so deadlines cost it nothing. The figure can only be too low: a call
    within its deadline is never taken for a hang. A long gap between two looks counts for only
    `longest_gap`, since the whole job may have been suspended, and the call with it.
    """

    def __init__(self, longest_gap: float = math.inf) -> None:
        self._longest_gap = longest_gap
        self._activity: Hashable = None
        self._last_look = self._seconds = 0.0

    def look(self, activity: Hashable, now: float) -> float:
        """Return the seconds for which the worker has been seen at `activity`; `None` is idle."""
        if activity is None or activity != self._activity:
            self._activity, self._seconds = activity, 0.0
        else:
            self._seconds += min(now - self._last_look, self._longest_gap)
        self._last_look = now
        return self._seconds
