"""Decides how long the tools wait for an environment before they say that it hangs."""

from dataclasses import dataclass, replace
from typing import Any, Self

from stepwell._backends.process.allowance import usable_cores
from stepwell._protocol.deadlines import Deadlines
from stepwell._tools.errors import Fault

STEP_TIMEOUT = 10.0
RESET_TIMEOUT = 60.0

_MARGIN = 10
"""A healthy call may take this many times its mean."""
_LEAST_AFTER_A_HANG = 2.0


@dataclass(frozen=True)
class Timeouts:
    """The user's deadlines for one call, and what healthy calls were seen to take, in seconds.

    Attributes:
        start_up: For a new process to import what it needs and to build one environment.
    """

    step_timeout: float = STEP_TIMEOUT
    reset_timeout: float = RESET_TIMEOUT
    step: float = 0.0
    reset: float = 0.0
    construction: float = 0.0
    start_up: float = 1.0

    @property
    def deadlines(self) -> Deadlines:
        return Deadlines(self.step_timeout, self.reset_timeout)

    def pool_options(self, workers: int | str) -> dict[str, Any]:
        """Return a pool's timeouts, with room for workers that start together on too few cores."""
        if workers == 0:
            return {}
        crowd = max(workers / usable_cores() - 1, 0) if isinstance(workers, int) else 0
        reset_timeout = round(self.reset_timeout + 2 * crowd * self.start_up, 1)
        return {
            "step_timeout": self.step_timeout,
            "reset_timeout": max(reset_timeout, self.reset_timeout),
        }

    def for_building(self, instances: int, processes: int) -> float:
        """Return the seconds to allow for building this many instances in this many processes."""
        starting = 4 * self.start_up * max(processes / usable_cores(), 1)
        return self.reset_timeout + starting + _MARGIN * instances * self.construction

    def for_batch(self, num_envs: int, own_deadlines: bool) -> float:
        """Return the seconds to allow for a batch, as a timed loop's single calls can't be seen.

        A pool with its `own_deadlines` says more of a hang, and may restart after it.
        """
        healthy = 4 * num_envs * (self.step + self.reset)
        if not own_deadlines:
            return self.step_timeout + healthy
        restarting = self.step_timeout + self.for_building(num_envs, num_envs)
        return 2 * restarting + healthy

    def after(self, fault: Fault) -> Self:
        """Return a copy that waits less after a hang, which later runs are likely to meet too."""
        if fault.kind != "hung":
            return self
        if "--reset-timeout" in fault.summary:
            healthy = max(self.reset, self.start_up)
            return replace(self, reset_timeout=_shortened(self.reset_timeout, healthy))
        return replace(self, step_timeout=_shortened(self.step_timeout, self.step))


def _shortened(limit: float, healthy: float) -> float:
    return min(limit, round(max(_MARGIN * healthy, _LEAST_AFTER_A_HANG), 1))
