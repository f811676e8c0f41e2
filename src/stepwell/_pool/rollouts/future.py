"""Follows one worker's part of a rollout, so that the pool can journal it and resume it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from stepwell._backends.handle import Future
from stepwell._pool.env_states import EnvStates
from stepwell._pool.rollouts.steps import BlockSteps
from stepwell._protocol.commands import PolicySource, Run, Step
from stepwell._protocol.replies import NextActions, RunEvent, Segment


class RolloutFuture(Future):
    """The future of a rollout's `Run`. Its segments go into `steps` as they are read.

    Attributes:
        next_step: The step after the last segment, if the worker has announced its actions.
        goes_on: Whether the worker has stopped only so that the pool can read its segments.
    """

    __slots__ = (
        "_encode",
        "_journalled",
        "_resets_at_end",
        "_source",
        "goes_on",
        "next_step",
        "steps",
    )

    is_answered_in_parts = True

    def __init__(self, steps: BlockSteps, command: Run, encode: Callable[[Run], Any]) -> None:
        super().__init__(steps.part, command, encode(command))
        self.steps = steps
        self.next_step: Step | None = None
        self.goes_on = False
        self._source, self._encode = command.source, encode
        self._resets_at_end: Any = None
        self._journalled = 0

    def take(self, result: Segment | None) -> None:
        self.goes_on = bool(result and result.goes_on)
        if result:
            self.steps.add(result)
            self.next_step = None

    def note(self, event: RunEvent) -> None:
        if isinstance(event, NextActions):
            self.next_step = Step(self.command.rows, event.actions)
        else:
            self.steps.error = event.error

    def update(self, states: EnvStates) -> None:
        """Take in the steps of the present command. The table must show the last of them."""
        steps = self.steps
        self.update_journal(states)
        if (overflow := steps.overflows.get(steps.taken)) and overflow.variable_observations:
            observations = states.table.buffers.observations
            observations.write_variable(self.part.env_ids, overflow.variable_observations)
        self._resets_at_end = states.resets[self.part.env_ids]

    def update_journal(self, states: EnvStates) -> None:
        """Give the journal the steps that it lacks. The table must count the last of them."""
        if states.journal:
            self.steps.read_progress()
            start, self._journalled = self._journalled, self.steps.taken
            taken = self.steps.actions[start : self._journalled]
            states.journal.note_steps(self.part.worker, self.command.rows, taken)

    def go_on(self) -> None:
        """Become the command for the remaining steps, to the worker that took the others."""
        self._ask_for_rest(None)

    def resume(self, states: EnvStates) -> bool:
        """Return a lost worker's rows to its last whole frame, and ask only for the later steps.

        Return whether the worker had taken any for the present command.
        """
        steps, source = self.steps, self._source
        steps.read_progress()
        if has_stepped := steps.taken > self.command.steps.start:
            steps.go_back(states.table)
            self.update(states)
        steps.clear_next_frame()
        if steps.taken and isinstance(source, PolicySource):
            source = replace(source, state=steps.state)
        self._ask_for_rest(source)
        return bool(has_stepped)

    def abandon(self, states: EnvStates, error: BaseException) -> None:
        """Have these environments await a reset, since the rollout's results are lost.

        Those that failed themselves already do, and one that has been reset since needs no other.
        """
        if not self.error:
            env_ids = np.array(self.part.env_ids)
            if self.done:
                env_ids = env_ids[states.resets[env_ids] == self._resets_at_end]
            states.require_reset(env_ids.tolist(), error)

    def _ask_for_rest(self, source: Any) -> None:
        rest = range(self.steps.taken, self.command.steps.stop)
        self.command = replace(self.command, steps=rest, source=source)
        self.message = self._encode(self.command)
