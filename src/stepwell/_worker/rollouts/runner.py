"""Serves `Run` commands: the ordinary step, many times, with no wait in between."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol

from stepwell._buffers.actions import PackedActions
from stepwell._protocol.commands import BlockRows, PolicySource, Run
from stepwell._protocol.config import WorkerSpec
from stepwell._protocol.replies import Event, Overflow, Played, RunStopped, Segment
from stepwell._protocol.status import ACTIVITY, IDLE, IN_POLICY, ROLLOUT_STEP, STOP_ROLLOUTS
from stepwell._worker.attachment import Attachment
from stepwell._worker.envs.exits import as_failure
from stepwell._worker.recovery.recoverer import Pausable
from stepwell._worker.rollouts.actors import Actor, GivenActions, Policy, PolicyActor, actor_for
from stepwell._worker.rollouts.outcomes import OutcomeRecorder
from stepwell._worker.rollouts.segments import RolloutRecorder

if TYPE_CHECKING:
    from stepwell._worker.worker import WorkerHost


class Recorder(Protocol):
    """Takes the steps of a run, and keeps what its reply needs."""

    def take(self, step: int, actions: Any) -> Pausable[bool]:
        """Step with what the actor has chosen, and return whether the run goes on."""


class Runner:
    """Joins each run's actor to its recorder, and keeps what a later run goes on with.

    `step_block` takes a step of a rollout, and `recover_step` finishes one that has stopped a row.
    `before_policy` comes before each call of a policy.
    """

    def __init__(
        self,
        spec: WorkerSpec,
        attachment: Attachment,
        host: "WorkerHost",
        events: list[Event],
        step_block: Callable[[BlockRows, PackedActions], Overflow | None],
        recover_step: Callable[[BlockRows], Pausable[Overflow | None]],
        before_policy: Callable[[int | None], None],
    ) -> None:
        self._spec, self._attachment, self._host, self._events = spec, attachment, host, events
        self._step_block, self._recover_step = step_block, recover_step
        self._before_policy = before_policy
        self._rollout: tuple[Actor, RolloutRecorder] | None = None
        self._policy: Policy | None = None
        """That of the runs that are no rollouts, with whatever it remembers."""

    def run(self, command: Run) -> Pausable[Segment | Played]:
        return self._roll_out(command) if command.is_rollout else self._play(command)

    def _take_steps(self, steps: Iterable[int], actor: Actor, recorder: Recorder) -> Pausable[None]:
        words, act, take = self._host.status.words, actor.act, recorder.take
        for step in steps:
            if words[STOP_ROLLOUTS]:
                break
            words[ROLLOUT_STEP] += 1  # So that each step has a deadline of its own.
            words[ACTIVITY] = IN_POLICY
            try:
                actions = act(step)
            except BaseException as raised:
                self._events.append(RunStopped(as_failure(raised)))
                break
            if not (yield from take(step, actions)):
                break
        words[ACTIVITY] = IDLE

    def _roll_out(self, command: Run) -> Pausable[Segment]:
        rollout, self._rollout = self._rollout, None
        if rollout is None or command.source is not None:
            attachment, where = self._attachment, command.rows or slice(None)
            actor = actor_for(
                command, attachment.schema, attachment.table.buffers, where, self._before_policy
            )
            surroundings = attachment, self._spec.config, self._host, self._events
            recorder = RolloutRecorder(
                command, actor, self._step_block, self._recover_step, *surroundings
            )
            rollout = actor, recorder
        actor, recorder = rollout
        recorder.begin(command)
        yield from self._take_steps(command.steps, actor, recorder)
        segment = recorder.finish()
        self._rollout = rollout if segment.goes_on else None
        return segment

    def _play(self, command: Run) -> Pausable[Played]:
        source, rows = command.source, list(command.rows or self._attachment.out.all_rows)
        recorder = OutcomeRecorder(
            rows, self._attachment, self._spec.config, self._host.status, self._events
        )
        if source is None or isinstance(source, PolicySource):
            yield from self._follow_policy(command, rows, recorder)
        else:
            assert not isinstance(source, list)
            yield from self._take_steps([0], GivenActions([source.open()]), recorder)
        return recorder.finish(self._has_policy())

    def _follow_policy(
        self, command: Run, rows: list[int], recorder: OutcomeRecorder
    ) -> Pausable[None]:
        if not self._has_policy():
            # A new copy of the policy must not see the middle of an episode that another began.
            if recorder.end_lost_episodes():
                return
            if isinstance(source := command.source, PolicySource):
                self._policy = Policy(replace(source, torch_seed=None), 0, self._before_policy)
        if self._policy:
            schema, buffers = self._attachment.schema, self._attachment.table.buffers
            env_ids = [self._spec.block[row] for row in rows]
            actor = PolicyActor(self._policy, schema, buffers, rows, env_ids, command.is_chunked)
            yield from self._take_steps(itertools.count(), actor, recorder)

    def _has_policy(self) -> bool:
        return self._policy is not None and self._policy.is_open
