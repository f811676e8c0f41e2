"""Keeps torch's idle threads off the cores on which workers step.

After a forward pass, OpenMP's threads spin for milliseconds in case more work comes. Using fewer
would change the bits of a run, so they are ended before a step, and start again when needed. That
costs more than it saves if steps are short or threads are many, so both ways are timed.
"""

import ctypes
import sys
from collections.abc import Callable
from time import perf_counter
from typing import Self

from stepwell import Pool
from stepwell._util import openmp

# After shorter turns, the system has not yet moved the workers away from a thread that spins.
_STEPS_OF_A_TURN, _STEPS_OF_A_TRIAL, _STEPS_BETWEEN_TRIALS = 64, 256, 4096
_OUTLIERS = 2  # The longest times of a trial may hold an update of the policy, or an evaluation.


class IdleThreads:
    """Ends the idle threads before each step, if that made the caller's loop faster in a trial."""

    def __init__(self, pause: Callable[[int], object]) -> None:
        self._pause = pause
        self._steps = 0
        self._ends_them = False
        self._seconds: dict[bool, list[float]] = {}
        self._last_step_at = 0.0

    @classmethod
    def of(cls, pool: Pool) -> Self | None:
        """Return one if torch is imported with OpenMP 5, and the workers are on this machine."""
        torch = sys.modules.get("torch._C")
        if torch is None or pool.options["workers"] == 0 or pool.options["backend"] == "ray":
            return None
        pause = getattr(ctypes.CDLL(torch.__file__), "omp_pause_resource_all", None)
        return cls(pause) if pause and openmp.may_be_paused else None

    def before_step(self) -> None:
        if (step := self._steps % _STEPS_BETWEEN_TRIALS) <= _STEPS_OF_A_TRIAL:
            self._try_both(step)
        self._steps += 1
        if self._ends_them:
            self._pause(openmp.SOFT_PAUSE)

    def _try_both(self, step: int) -> None:
        """Note the time since the last step, and choose the way of this one."""
        now = perf_counter()
        if step == 0:
            self._seconds = {False: [], True: []}
        else:
            self._seconds[self._ends_them].append(now - self._last_step_at)
        self._last_step_at = now
        if step < _STEPS_OF_A_TRIAL:
            self._ends_them = bool(step // _STEPS_OF_A_TURN % 2)
        else:
            totals = {way: sum(sorted(it)[:-_OUTLIERS]) for way, it in self._seconds.items()}
            self._ends_them = totals[True] < totals[False]
