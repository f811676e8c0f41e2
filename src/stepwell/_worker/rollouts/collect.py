"""Runs a rollout in a worker: the ordinary step, many times, with no wait in between."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from stepwell._buffers.actions import PackedActions
from stepwell._buffers.columns import rows_of
from stepwell._buffers.store import FramePacker, Store, layout_of
from stepwell._protocol.commands import Collect, PolicySource
from stepwell._protocol.config import WorkerConfig
from stepwell._protocol.failures import FailureAction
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
from stepwell._worker.attachment import Attachment
from stepwell._worker.envs.exits import as_failure
from stepwell._worker.rollouts.actors import actor_for

if TYPE_CHECKING:
    from stepwell._worker.worker import WorkerHost

_SEGMENT_BYTES = 128 << 10  # Small enough to stay in the cache through the copies on its way.
_SEGMENT_STEPS = 512


class RolloutRun:
    """Takes one worker's steps of a rollout. It lasts through each `Collect` that goes on with it.

    A step's frame goes into the store. All else about it goes into a segment, and so does the frame
    if the store is out of reach. Where the pool would go on after this worker's death, a step
    counts only once both are where they outlive the worker.
    """

    def __init__(
        self,
        command: Collect,
        before_policy: Callable[[int | None], None],
        attachment: Attachment,
        config: WorkerConfig,
        host: "WorkerHost",
        events: list[Event],
    ) -> None:
        schema, table, where = attachment.schema, attachment.table, command.rows or slice(None)
        self._config, self._host, self._events = config, host, events
        self._actor = actor_for(command, schema, table.buffers, where, before_policy)
        self._has_policy = isinstance(command.source, PolicySource)
        self._segment = Segment(command.steps.start)
        self._packer: FramePacker | None = None
        self._progress = memoryview(bytearray(8)).cast("q")
        if (place := command.store) and (memory := host.open_store(place.handle)):
            store = Store(layout_of(schema, command.steps.stop, place.width), memory)
            self._save = store.saver(table, where, place.positions)
            self._progress = store.progress[rows_of(place.positions, place.width)[0] :].data
        else:
            self._packer = FramePacker(schema, table, where)
            self._save = self._packer.save
        if command.steps.start == 0:
            self._save(0)
            self._segment.begin(table.buffers.observations, command.rows or attachment.out.all_rows)

    def run(
        self, command: Collect, step_block: Callable[[PackedActions], Overflow | None]
    ) -> Segment:
        """Take a command's steps, and return the last segment. The others are partial replies."""
        actor, events, packer, progress = self._actor, self._events, self._packer, self._progress
        words, room = self._host.status.words, command.most_bytes
        keeps_state, announces = self._config.keeps_state, self._config.writes_failure_files
        for step in command.steps:
            segment = self._segment
            if words[STOP_ROLLOUTS] or room < 0:
                segment.goes_on = not words[STOP_ROLLOUTS]
                break
            words[ROLLOUT_STEP], words[ACTIVITY] = step, IN_POLICY
            try:
                actions = actor.act(step)
                if announces:
                    room -= self._send(Reply(None, [NextActions(actions)]))
            except BaseException as raised:
                events.append(RolloutStopped(as_failure(raised)))
                break
            overflow = step_block(actions)
            segment.stop = stop = step + 1
            self._save(stop)
            if overflow:
                segment.overflows[stop] = overflow
            if self._has_policy:
                segment.add_choice(actions, actor.record)
            if keeps_state:
                is_due = bool(overflow or packer or self._has_policy)
            else:
                is_due = not stop % _SEGMENT_STEPS or bool(
                    packer and packer.nbytes > _SEGMENT_BYTES
                )
            if (is_due or events) and stop < command.steps.stop:
                if any(type(it) is Failure and it.action is FailureAction.RAISE for it in events):
                    break
                try:
                    room -= self._send(Reply(self._finished(with_state=keeps_state), events))
                except Exception as error:
                    events.append(RolloutStopped(error))
                    break
                events.clear()
                self._begin_segment()
            if stop < command.steps.stop:  # The reply is what makes the last step count.
                progress[0] = stop
        words[ACTIVITY] = IDLE
        last = self._finished(with_state=True)
        self._begin_segment()
        return last

    def _send(self, reply: Reply) -> int:
        assert self._host.answer_partly is not None
        return self._host.answer_partly(reply)

    def _finished(self, with_state: bool) -> Segment:
        segment = self._segment
        segment.stack_records()
        segment.frames = self._packer.packed() if self._packer else None
        segment.state = self._actor.state if with_state else None
        return segment

    def _begin_segment(self) -> None:
        self._segment = Segment(self._segment.stop)
        if self._packer:
            self._packer.clear()
