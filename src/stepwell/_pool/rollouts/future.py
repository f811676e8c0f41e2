"""Follows one worker's part of a rollout, so that the pool can journal it and resume it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from stepwell._backends.handle import Future
from stepwell._pool.env_states import EnvStates
from stepwell._pool.rollouts.steps import BlockSteps
from stepwell._protocol.commands import Collect, PolicySource, Step
from stepwell._protocol.replies import NextActions, RolloutEvent, Segment


class RolloutFuture(Future):
    """The future of a `Collect`. Its segments go into `steps` as they are read.

    Attributes:
        next_step: The step after the last segment, if the worker has announced its actions.
    """

    __slots__ = ("next_step", "steps")

    def __init__(self, steps: BlockSteps, command: Collect, message: Any) -> None:
        super().__init__(steps.part, command, message)
        self.steps = steps
        self.next_step: Step | None = None

    def take(self, result: Segment | None) -> None:
        if result:
            self.steps.add(result)
            self.next_step = None

    def note(self, event: RolloutEvent) -> None:
        if isinstance(event, NextActions):
            self.next_step = Step(self.command.rows, event.actions)
        else:
            self.steps.error = event.error

    def update(self, states: EnvStates) -> None:
        """Take in the steps of the present command. The table must show the last of them."""
        taken = self.steps.actions[self.command.steps.start :]
        if states.journals:
            states.journals.note_steps(self.part.worker, self.command.rows, taken)
        overflow, *_ = self.steps.extras.get(len(self.steps.actions), [None])
        if overflow and overflow.variable_observations:
            observations = states.table.buffers.observations
            observations.write_variable(self.part.env_ids, overflow.variable_observations)

    def resume(self, states: EnvStates, encode: Callable[[Collect], Any]) -> bool:
        """Return a lost worker's rows to its last segment, and ask only for the steps after that.

        Return whether the worker had taken any.
        """
        command, steps = self.command, self.steps
        if len(steps.actions) == command.steps.start:
            return False
        for name in steps.last_frame.dtype.names:
            states.table.columns[name][self.part.env_ids] = steps.last_frame[name]
        self.update(states)
        source = command.source
        if isinstance(source, PolicySource):
            source = replace(source, state=steps.state)
        self.command = Collect(command.rows, range(len(steps.actions), command.steps.stop), source)
        self.message = encode(self.command)
        return True
