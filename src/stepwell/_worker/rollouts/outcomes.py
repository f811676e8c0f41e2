"""Takes steps that never pass the end of an episode, and records only how each episode went."""

from collections.abc import Callable
from typing import Any

from stepwell._buffers.actions import ActionCodec, PackedActions
from stepwell._buffers.copying import copy_value
from stepwell._protocol.commands import Step
from stepwell._protocol.config import WorkerConfig
from stepwell._protocol.replies import Event, Played, StepTaken, is_error
from stepwell._protocol.status import ROLLOUT_STEP, STOP_ROLLOUTS, Status
from stepwell._worker.attachment import Attachment
from stepwell._worker.recovery.recoverer import Pausable
from stepwell._worker.rollouts.chunks import Chunks
from stepwell._worker.rollouts.success import either, success_in

NEW_LIFE = "stepwell_new_life"
"""A key for a step's info, which makes `Pool.send_play` tell the policy that an episode starts.

The episode itself goes on. A wrapper sets the key where a recurrent policy was trained to clear its
state, as after a lost life in an Atari game.
"""


class OutcomeRecorder:
    """Is the `Recorder` of one `Run` that is no rollout.

    It ends the run once an episode has ended, so that the pool can begin the next.
    """

    def __init__(
        self,
        rows: list[int],
        attachment: Attachment,
        config: WorkerConfig,
        status: Status,
        events: list[Event],
    ) -> None:
        self._rows, self._block, self._out = rows, attachment.block, attachment.out
        self._codec = ActionCodec(attachment.schema.action_space)
        self._is_lost = attachment.is_lost
        self._words, self._events = status.words, events
        self._reports_steps = config.writes_failure_files
        self._infos: dict[int, Any] = {}
        self._successes: dict[int, bool | None] = dict.fromkeys(rows)
        self._last_infos: dict[int, Any] = {}

    def take(self, step: int, actions: PackedActions | Chunks) -> Pausable[bool]:
        if isinstance(actions, Chunks):
            yield from self._take_chunks(actions)
        else:
            yield from self._take_step(self._rows, actions)
        return not (self._last_infos or self._has_failed())

    def end_lost_episodes(self) -> bool:
        """Report each lost episode that was past its start. Return whether there was any."""
        lost = [it for it in self._rows if self._is_lost(it) and not self._out.episode_start[it]]
        self._last_infos = {row: {"env_failure": "its worker was lost"} for row in lost}
        return bool(lost)

    def finish(self, has_policy: bool) -> Played:
        return Played(
            [self._successes[row] for row in self._rows],
            [self._last_infos.get(row) for row in self._rows],
            self._out.buffers.observations.read_variable(self._rows),
            has_policy,
        )

    def _has_failed(self) -> bool:
        return any(map(is_error, self._events))

    def _take_chunks(self, chunks: Chunks) -> Pausable[None]:
        """Take each row's chunk, up to the end of its episode or of a life."""
        rows, starts = self._rows, self._out.episode_start
        for step in range(chunks.length):
            positions = [
                at
                for at, row in enumerate(rows)
                if row not in self._last_infos and not (step and starts[row])
            ]
            if not positions or self._words[STOP_ROLLOUTS] or self._has_failed():
                return
            self._words[ROLLOUT_STEP] += 1  # So that each step has a deadline of its own.
            actions = chunks.packed(step, positions, self._codec)
            yield from self._take_step([rows[at] for at in positions], actions)

    def _take_step(self, rows: list[int], actions: PackedActions) -> Pausable[None]:
        out = self._out
        self._infos = {}
        command = Step(None if rows == list(out.all_rows) else rows, actions)
        self._block.run(command, self._watch)
        if self._block.stopped:
            yield from self._block.recover()
        if self._reports_steps:
            self._events.append(StepTaken(command.rows, actions))
        for row in rows:
            if out.terminated[row] or out.truncated[row]:
                # The block has added to the latter, which lacks what fitted the table.
                self._last_infos[row] = {**self._infos.get(row, {}), **out.infos.get(row, {})}

    def _watch(self, row: int, step: Callable[[Any], Any], action: Any) -> Any:
        """Make one environment's step, and note what its info says."""
        transition = step(action)
        _, _, terminated, truncated, info = transition
        if info:
            self._successes[row] = either(self._successes[row], success_in(info))
            if terminated or truncated:
                self._infos[row] = copy_value(info)
            elif NEW_LIFE in info:
                self._out.episode_start[row] = True
                self._out.flagged.add(row)
        return transition
