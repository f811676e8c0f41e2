"""Runs a rollout in a worker: the ordinary step, many times, with no wait in between."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from stepwell._envs.exits import as_failure
from stepwell._policies.failures import FailureAction
from stepwell._protocol.commands import Collect, Step
from stepwell._protocol.config import WorkerConfig
from stepwell._protocol.replies import (
    Event,
    Failure,
    NextActions,
    Overflow,
    Reply,
    RolloutStopped,
    Segment,
)
from stepwell._protocol.status import ACTIVITY, IDLE, IN_POLICY, ROLLOUT_STEP, STOP_ROLLOUTS
from stepwell._rollouts.actors import actor_for
from stepwell._rollouts.recorder import Recorder, lendable
from stepwell._worker.attachment import Attachment

if TYPE_CHECKING:
    from stepwell._worker.worker import WorkerHost


def run_rollout(
    command: Collect,
    step_block: Callable[[Step], Overflow | None],
    before_policy: Callable[[int | None], None],
    attachment: Attachment,
    config: WorkerConfig,
    host: "WorkerHost",
    events: list[Event],
) -> Segment:
    """Take a command's steps, and return the last segment. The others go as partial replies.

    Where the pool would go on after this worker's death, every step is a segment, so that the
    death loses none.
    """
    assert host.answer_partly is not None
    schema, table, rows = attachment.schema, attachment.table, command.rows
    where = rows or slice(None)
    actor = actor_for(command, schema, table.buffers, where, before_policy)
    recorder = Recorder(schema, table, where, command.steps.start)
    words, is_due, keeps_every_step = host.status.words, False, config.keeps_state
    for step in command.steps:
        if words[STOP_ROLLOUTS]:
            break
        words[ROLLOUT_STEP] = step
        try:
            if is_due:
                host.answer_partly(Reply(recorder.segment(actor.state), events))
                recorder.clear()
                events.clear()
            words[ACTIVITY] = IN_POLICY
            actions = actor.act(step)
            if config.writes_failure_files:
                host.answer_partly(Reply(None, [NextActions(actions)]))
        except BaseException as raised:
            events.append(RolloutStopped(as_failure(raised)))
            break
        overflow = step_block(Step(rows, lendable(actions)))
        is_due = recorder.add(actions, actor.record, overflow) or keeps_every_step
        if events:
            if any(type(it) is Failure and it.action is FailureAction.RAISE for it in events):
                break
            is_due = True
    words[ACTIVITY] = IDLE
    return recorder.segment(actor.state)
