"""Times steps in one loop, which drives the limit and every library alike."""

import itertools
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import numpy as np

LEAD_IN_SHARE = 0.1


class Stepper:
    """Built environments whose every call of `step` makes `num_envs` real transitions."""

    def __init__(
        self,
        step: Callable[[Any], Any],
        close: Callable[[], object],
        action_batches: Sequence[Any],
        num_envs: int,
        *,
        note: str = "",
    ) -> None:
        self.close = close
        self.note = note
        self.step = step
        self._actions = itertools.cycle(action_batches)
        self._num_envs = num_envs
        self._filler_rows = 0
        self._seconds_per_call = 0.0

    def take_turn(self, seconds: float, think_seconds: float = 0.0) -> tuple[int, float]:
        """Step for about `seconds` after a lead-in, and return what `run` does."""
        # An untimed lead-in refills the caches, wakes the workers and outlasts any spinning
        # by the previous contender. Calls that take longer than it have no need of it.
        lead_in = seconds * LEAD_IN_SHARE
        if self._seconds_per_call < lead_in:
            self.run(lead_in, think_seconds)
        return self.run(seconds, think_seconds)

    def run(self, seconds: float, think_seconds: float = 0.0) -> tuple[int, float]:
        """Step at least once, and return the real transitions made and the time they took."""
        step = self.step
        self._filler_rows = calls = 0
        start = now = perf_counter()
        end = start + seconds
        for actions in self._actions:
            if think_seconds:
                # Spinning holds a core as a policy does, and is exact where sleeping overshoots.
                decided = now + think_seconds
                while perf_counter() < decided:
                    pass
            step(actions)
            calls += 1
            now = perf_counter()
            if now >= end:
                break
        self._seconds_per_call = (now - start) / calls
        return calls * self._num_envs - self._filler_rows, now - start


class NextStepStepper(Stepper):
    """A stepper for next-step autoreset, which does not count the row after an episode's end."""

    def __init__(
        self,
        step: Callable[[Any], Any],
        close: Callable[[], object],
        action_batches: Sequence[Any],
        num_envs: int,
    ) -> None:
        ended = 0

        def counting_step(actions: Any) -> None:
            nonlocal ended
            self._filler_rows += ended
            _, _, terminated, truncated, _ = step(actions)
            ended = int(np.count_nonzero(terminated | truncated))

        super().__init__(counting_step, close, action_batches, num_envs, note="next-step autoreset")
