"""Keeps a worker in C from one plain step to the next. See `_native/serving.c`.

A step is plain if it is of the whole block, its actions are one array, and it leaves nothing to
report. C then answers, waits and steps by itself, and does what the block would: it notes the
time, and calls any features. It returns for anything else, and for the steps that the profiler
samples.
"""

from collections.abc import Callable, Sequence, Sized
from functools import partial
from typing import Any, NamedTuple

from stepwell._buffers.actions import PackedActions
from stepwell._buffers.tree import Tree
from stepwell._native import extension
from stepwell._protocol.commands import OMITS_SAME_TEXT, Step
from stepwell._protocol.status import REQUEST, Status
from stepwell._worker.attachment import Attachment
from stepwell._worker.blocks.serial import SerialBlock


class _Loop(NamedTuple):
    """Holds what C needs. The first seven are the arguments of `step_rows`, with a shape."""

    rows: Sequence[int]
    action_shape: tuple[int, ...]
    steps: Any
    words: memoryview
    out: Any
    record_writer: Any
    handler: SerialBlock
    left_over: tuple[Sized, ...]
    """If one of these holds anything before a step, `clear` is called."""
    clear: Callable[[], object]
    begun: Sized
    add_resets: Callable[[], None]
    to_report: tuple[Sized, ...]
    """If one of these holds anything after a step, Python must answer."""
    busy_seconds: memoryview
    mark: int
    """The bits that a request's first byte must have besides the letter of its dtype."""
    begin: Callable[[PackedActions], None] | None
    finish: Callable[[], None] | None
    """These two come around each step of a block that has features."""


class PlainSteps:
    """Takes one worker's plain steps, in lock step and in rollouts."""

    def __init__(
        self, channel: Any, attachment: Attachment, status: Status, to_report: Sequence[Sized]
    ) -> None:
        out, serial, profiler = attachment.out, attachment.serial, attachment.profiler
        shape = len(out.all_rows), *(attachment.schema.action_space.shape or ())
        self._channel, self._profiler, self._words = channel, profiler, status.words
        block, observations = attachment.block, out.buffers.observations
        self._vary_in_size, self._stopped = observations.vary_in_size, serial.stopped
        self._loop = _Loop(
            *(out.all_rows, shape, serial.steps, status.words, out, serial.records, serial),
            *((out.flagged, out.infos), partial(out.begin, None)),
            *(out.begun, profiler.add_resets),
            (out.infos, out.finals, serial.stopped, observations.changed, *to_report),
            profiler.busy,
            OMITS_SAME_TEXT if observations.vary_in_size else 0,
            (lambda actions: block.begin(Step(None, actions))) if block.has_features else None,
            block.finish if block.has_features else None,
        )

    @staticmethod
    def are_possible(attachment: Attachment) -> bool:
        actions = Tree(attachment.schema.action_space)
        return (
            hasattr(extension, "serve_steps")
            and actions.is_flat
            and actions.leaves[0].shape is not None
        )

    def step(self, actions: PackedActions) -> bool | None:
        """Take a step of a rollout, and return whether it has anything to report.

        Return `None`, and take none, if it must go the general way.
        """
        profiler = self._profiler
        if profiler.until_sample <= 1 or type(actions) is not tuple:
            return None
        try:
            reports: bool | None = extension.take_step(self._loop, actions)
        except BaseException:
            self._stopped.clear()  # The command has failed, and the next must not finish it.
            raise
        if reports is None:
            return None
        profiler.until_sample -= 1
        return reports or self._vary_in_size

    def serve(self, taken: Step) -> bool:
        """Go on from a step while steps are plain. Return whether the last awaits its reply."""
        profiler, first = self._profiler, self._words[REQUEST]
        must_send_text = self._vary_in_size and not taken.omits_same_text
        if profiler.until_sample <= 1 or taken.rows or must_send_text:
            return True
        try:
            return bool(extension.serve_steps(self._loop, self._channel, profiler.until_sample - 1))
        except BaseException:
            self._stopped.clear()
            raise
        finally:
            profiler.until_sample -= self._words[REQUEST] - first
