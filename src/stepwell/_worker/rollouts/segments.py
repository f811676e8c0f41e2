"""Records the steps of a rollout: frames and choices in the store, and all else in a segment."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from stepwell._buffers.actions import PackedActions
from stepwell._buffers.choices import Choices
from stepwell._buffers.columns import Rows, rows_of
from stepwell._buffers.store import FramePacker, Store, layout_of
from stepwell._buffers.table import Table
from stepwell._protocol.commands import BlockRows, PolicySource, Run
from stepwell._protocol.config import WorkerConfig
from stepwell._protocol.replies import (
    Event,
    NextActions,
    Overflow,
    Reply,
    RunStopped,
    Segment,
    is_error,
)
from stepwell._protocol.status import STOP_ROLLOUTS
from stepwell._worker.attachment import Attachment
from stepwell._worker.recovery.recoverer import Pausable
from stepwell._worker.rollouts.actors import Actor

if TYPE_CHECKING:
    from stepwell._worker.worker import WorkerHost

_SEGMENT_BYTES = 128 << 10  # Small enough to stay in the cache through the copies on its way.
_SEGMENT_STEPS = 512


class SegmentBuilder:
    """Gathers the steps of the rows `where` of a table. `save` keeps the frame that it is given.

    What a policy chooses goes to `choices` if it fits there, and otherwise into the segment.
    """

    def __init__(
        self,
        command: Run,
        actor: Actor,
        table: Table,
        where: Rows,
        save: Callable[[int], None],
        choices: Choices | None = None,
    ) -> None:
        self._actor, self._save, self._choices = actor, save, choices
        self._has_policy = isinstance(command.source, PolicySource)
        self._segment = Segment(command.steps.start)
        if command.steps.start == 0:
            save(0)
            if (observations := table.buffers.observations).vary_in_size:
                first = observations.read_variable(rows_of(where, len(table.episodes)))
                self._segment.overflows[0] = Overflow([], first, {})

    def add(self, actions: PackedActions, overflow: Overflow | None) -> bool:
        """Record the step whose results the table shows. Return whether the store has all of it."""
        segment = self._segment
        segment.stop = frame = segment.stop + 1
        self._save(frame)
        if overflow:
            segment.overflows[frame] = overflow
        if not self._has_policy:
            return not overflow
        choices, record = self._choices, self._actor.record or {}
        if choices and not segment.actions:
            was_known = choices.form is not None
            if choices.write(frame - 1, actions, record):
                if not was_known:
                    segment.form = choices.form
                return was_known and not overflow and self._actor.state is None
        segment.actions.append(actions)
        for name, array in record.items():
            segment.record.setdefault(name, []).append(array)
        return False

    def segment(self, with_state: bool = True) -> Segment:
        """Return what has been recorded since the last `clear`."""
        segment = self._segment
        segment.record = {name: np.asarray(arrays) for name, arrays in segment.record.items()}
        segment.state = self._actor.state if with_state else None
        return segment

    def clear(self) -> None:
        self._segment = Segment(self._segment.stop)


class RolloutRecorder:
    """Is a worker's `Recorder` for a rollout. It lasts through each `Run` that goes on with that.

    Frames go into the segment too if the store is out of reach. Where the pool would go on after
    this worker's death, a step counts only once all of it is where it outlives the worker.
    """

    _room: int
    """How many more bytes the present command may send as partial replies."""
    _goes_on: bool

    def __init__(
        self,
        command: Run,
        actor: Actor,
        step_block: Callable[[BlockRows, PackedActions], Overflow | None],
        recover_step: Callable[[BlockRows], Pausable[Overflow | None]],
        attachment: Attachment,
        config: WorkerConfig,
        host: "WorkerHost",
        events: list[Event],
    ) -> None:
        schema, table, where = attachment.schema, attachment.table, command.rows or slice(None)
        self._step_block, self._host, self._events = step_block, host, events
        self._stopped, self._recover_step = attachment.block.stopped, recover_step
        self._rows, self._length = command.rows, command.steps.stop
        self._keeps_state, self._announces = config.keeps_state, config.writes_failure_files
        self._packer: FramePacker | None = None
        self._progress, choices = memoryview(bytearray(8)).cast("q"), None
        if (place := command.store) and (memory := host.open_store(place.handle)):
            has_policy = isinstance(command.source, PolicySource)
            store = Store(layout_of(schema, command.steps.stop, place.width, has_policy), memory)
            save = store.saver(table, where, place.positions)
            self._progress = store.progress[rows_of(place.positions, place.width)[0] :].data
            choices = Choices(store.choices[place.choices])
        else:
            self._packer = FramePacker(schema, table, where)
            save = self._packer.save
        self._builder = SegmentBuilder(command, actor, table, where, save, choices)

    def begin(self, command: Run) -> None:
        self._room, self._goes_on = command.most_bytes, False

    def take(self, step: int, actions: PackedActions) -> Pausable[bool]:
        if self._announces and not self._send(Reply(None, [NextActions(actions)])):
            return False
        overflow = self._step_block(self._rows, actions)
        if self._stopped:
            overflow = yield from self._recover_step(self._rows)
        is_stored = self._builder.add(actions, overflow)
        if (taken := step + 1) == self._length:
            return False  # The reply is what makes the last step count.
        events, packer = self._events, self._packer
        if self._keeps_state:
            is_due = bool(packer) or not is_stored
        else:
            is_due = not taken % _SEGMENT_STEPS or bool(packer and packer.nbytes > _SEGMENT_BYTES)
        if is_due or events:
            if any(map(is_error, events)):
                return False
            if not self._send(Reply(self._segment(with_state=self._keeps_state), events)):
                return False
            events.clear()
            self._clear()
        self._progress[0] = taken
        if self._room < 0:
            self._goes_on = not self._host.status.words[STOP_ROLLOUTS]
            return False
        return True

    def finish(self) -> Segment:
        last = self._segment(with_state=True)
        last.goes_on = self._goes_on
        self._clear()
        return last

    def _send(self, reply: Reply) -> bool:
        """Send a partial reply, and return whether that could be done."""
        assert self._host.answer_partly is not None
        try:
            self._room -= self._host.answer_partly(reply)
        except Exception as error:
            self._events.append(RunStopped(error))
            return False
        return True

    def _segment(self, with_state: bool) -> Segment:
        segment = self._builder.segment(with_state)
        segment.frames = self._packer.packed() if self._packer else None
        return segment

    def _clear(self) -> None:
        self._builder.clear()
        if self._packer:
            self._packer.clear()
