"""Steps a block in order: autoreset, and the rows of an episode whose environment fails."""

from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any, NoReturn, TypeAlias

import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode

from stepwell._buffers.actions import ActionCodec
from stepwell._buffers.columns import SpaceMismatchError
from stepwell._buffers.copying import copy_value
from stepwell._buffers.freezing import freeze
from stepwell._buffers.info_records import NO_RECORD, RecordWriter
from stepwell._errors import error_of
from stepwell._native import fastest
from stepwell._protocol.commands import Reset, Step
from stepwell._protocol.config import WorkerConfig
from stepwell._protocol.deadlines import Stage
from stepwell._protocol.failures import FailureAction
from stepwell._protocol.payloads import Payload
from stepwell._protocol.replies import Event, Failure, InfoLayout
from stepwell._protocol.state import FailedCall, Start
from stepwell._protocol.status import ACTIVITY, IDLE, Status
from stepwell._worker.blocks.row_loop import StepFunction, Transition, step_rows
from stepwell._worker.blocks.writer import BufferWriter
from stepwell._worker.envs.managed import ManagedEnv
from stepwell._worker.recovery.recoverer import Pausable, Recoverer

_step_rows = fastest(step_rows)

Probe: TypeAlias = Callable[[int, Callable[[Any], Any], Any], Any]
"""Makes one environment's step in a block's place, so as to time or inspect it. Given
`(row, step, action)`, it must return `step(action)`."""


class SerialBlock:
    """Steps and resets environments one after another, and writes their rows.

    `steps[row]` is what a step of that row runs: usually the environment's own `step`, and
    otherwise a stand-in, such as a pending autoreset. The loop so has no state to test.
    This is that loop's `RowHandler`.

    A row whose environment raises is *stopped*, and the loop goes on with the others.
    `stopped[row]` is what completes it.
    """

    command: Any
    """The present `Step` or `Reset`."""

    def __init__(
        self,
        envs: list[ManagedEnv],
        out: BufferWriter,
        codec: ActionCodec,
        config: WorkerConfig,
        status: Status,
        events: list[Event],
        recoverer: Recoverer,
    ) -> None:
        self._envs = envs
        self._out = out
        self._codec = codec
        self._same_step = config.autoreset_mode is AutoresetMode.SAME_STEP
        self._next_step = config.autoreset_mode is AutoresetMode.NEXT_STEP
        self._counts_failures = config.failure_policy.restarts
        self._has_journal = config.journal
        self._status = status
        self._events = events
        self._recoverer = recoverer
        self.steps: list[StepFunction] = [self._refuse] * len(envs)
        self.stopped: dict[int, Callable[[], Pausable[None]]] = {}
        self._raised: set[int] = set()
        """The rows whose instance has failed, under "raise", and has not been reset since."""
        self.records = RecordWriter(lambda fields: events.append(InfoLayout(fields)))
        self._unpacked: tuple[Step | None, dict[int, Any]] = None, {}

    def step(self, command: Step, probe: Probe | None) -> None:
        out = self._out
        rows = out.begin(command.rows)
        steps = self.steps
        if probe:
            steps = {row: partial(probe, row, steps[row]) for row in rows}  # type: ignore[assignment]
        words, actions = self._status.words, self._codec.unpack(command.actions)
        _step_rows(rows, actions, steps, words, out, self.records, self)
        words[ACTIVITY] = IDLE

    def reset(self, command: Reset) -> None:
        out = self._out
        rows = out.begin(command.rows)
        each = zip(rows, command.root_seeds, command.seeds, command.options, strict=True)
        for row, root_seed, seed, options in each:
            self._envs[row].history.root_seed = root_seed
            self._write_reset(row, *self._reset(row, seed, options))
            out.buffers.rewards.array[row] = 0
            out.mark_invalid(row)
        self._status.words[ACTIVITY] = IDLE
        self.records.announce_again()  # The reset may follow the loss of a reply.

    def recover(self) -> Pausable[float]:
        """Complete each stopped row, which may stop it again, before going on to the next.

        Return the seconds for which that was paused.
        """
        before = self._recoverer.paused_seconds
        for row in list(self.stopped):
            while row in self.stopped:
                yield from self.stopped.pop(row)()
        self._status.words[ACTIVITY] = IDLE
        return self._recoverer.paused_seconds - before

    def note_progress(self, command: Step | Reset) -> None:
        """Note how far a finished command has brought its rows past their failures."""
        recoverer = self._recoverer
        if recoverer.steps_to_go or recoverer.replayed or recoverer.unreported:
            rows = set(command.rows or self._out.all_rows)
            recoverer.note_recovered(recoverer.replayed & rows)
            for row in recoverer.unreported.keys() & rows:
                self._out.add_info(row, "env_failure", recoverer.unreported.pop(row))
            recoverer.note_good_steps(rows - self._out.invalid)

    def resume(self, row: int, lost: bool) -> None:
        """Go on from a row of the table, to which the row's instance has been brought.

        If its episode is `lost`, its next step ends that instead.
        """
        out = self._out
        out.flagged.add(row)
        if not self._same_step and (out.terminated[row] or out.truncated[row]):
            self._await_reset(row)
        else:
            self.steps[row] = partial(self._cut_short if lost else self._step_on, row)

    def release(self) -> None:
        """Let go of the instances, so that they need not wait for the garbage collector."""
        self.steps[:] = [self._refuse] * len(self.steps)

    def survives(self, row: int, failure: Failure) -> Pausable[bool]:
        """Recover from the loss of an instance's own process. Return whether its row goes on."""
        action = yield from self._recover(row, failure, FailedCall([], None))
        if action is not FailureAction.RAISE:
            self.resume(row, lost=action is FailureAction.RESTART)
        return action is not FailureAction.RAISE

    def end(
        self, row: int, observation: Any, terminated: Any, truncated: Any, info: Any
    ) -> tuple[Any, Any]:
        """Write the end of an episode, and return the observation and info that the row shows."""
        out = self._out
        out.flagged.add(row)
        out.terminated[row] = terminated
        out.truncated[row] = truncated
        if self._counts_failures and row not in out.invalid:
            self._recoverer.states.end_streak(row)
        if not self._same_step:
            self._await_reset(row)
            return observation, info
        if info and self.records.write(out.final_records[row], info):
            info = None
        elif info:
            out.final_records[row][:] = NO_RECORD
        if out.final_observations and not info and type(observation) is np.ndarray:
            try:
                out.final_observations[row][:] = observation.data
                out.has_final[row] = True
            except (ValueError, NotImplementedError):
                out.finals[row] = freeze(observation), None
        else:
            out.finals[row] = freeze(observation), copy_value(info) if info else None
        return self._reset(row, after_step=True)

    def step_failed(self, row: int, raised: BaseException) -> Transition:
        """Stop a row, and return a transition that leaves it as it was."""
        self.stopped[row] = partial(self._recover_step, row, self._recoverer.failure(row, raised))
        buffers = self._out.buffers
        return buffers.observations.read_one(row), buffers.zero_reward, False, False, {}

    def write_reward(self, row: int, reward: Any) -> None:
        self._write(self._out.buffers.rewards.write, row, reward)

    def write_observation(self, row: int, observation: Any) -> None:
        self._write(self._out.buffers.observations.write, row, observation)

    def unpacked(self, result: Any) -> Transition:
        observation, reward, terminated, truncated, info = result
        return observation, reward, terminated, truncated, info

    def _await_reset(self, row: int) -> None:
        self.steps[row] = partial(self._autoreset if self._next_step else self._step_on, row)

    def _reset(
        self,
        row: int,
        seed: int | None = None,
        options: Payload | None = None,
        after_step: bool = False,
        is_retry: bool = False,
    ) -> tuple[Any, Any]:
        """Reset one environment. If that fails, stop its row and return what that shows."""
        env, out, start = self._envs[row], self._out, perf_counter()
        try:
            instance, observation, info = env.reset(seed, options)
        except BaseException as raised:
            failure = self._recoverer.failure(row, raised)
        else:
            if self._raised:
                self._raised.discard(row)
            self.steps[row] = instance.step
            out.flagged.add(row)
            out.episode_start[row] = True
            out.begun[row] = perf_counter() - start
            return observation, info
        if row in self._raised:
            # It failed before and can't be reset either: only a new instance will do.
            self._raised.remove(row)
            env.drop_instance()
            return self._reset(row, seed, options, after_step, is_retry=True)
        reset = Start(seed, None, options)
        self.stopped[row] = partial(self._recover_reset, row, failure, reset, after_step, is_retry)
        return out.buffers.observations.read_one(row), {}

    def _write_reset(self, row: int, observation: Any, info: Any) -> None:
        # A record fixes a key's type on first sight, and a reset often gives an int where a step
        # gives a float.
        self._out.keep_info(row, info)
        self.write_observation(row, observation)

    def _recover_step(self, row: int, failure: Failure) -> Pausable[None]:
        """Take a failed step again after a replay, or else write a row that stands in for it."""
        actions, out = self._failed_actions(row), self._out
        action = yield from self._recover(row, failure, FailedCall(actions, None))
        if action is FailureAction.RAISE:
            out.mark_invalid(row)
            return
        step = partial(self._step_on if action is FailureAction.REPLAY else self._cut_short, row)
        own = self._failed_actions(row) or [None]
        _step_rows([row], own, {row: step}, self._status.words, out, self.records, self)

    def _recover_reset(
        self, row: int, failure: Failure, reset: Start, after_step: bool, was_retry: bool
    ) -> Pausable[None]:
        actions = self._failed_actions(row) if after_step else []
        action = yield from self._recover(row, failure, FailedCall(actions, reset))
        if action is FailureAction.RAISE:
            return
        if action is FailureAction.REPLAY and reset.seed is None:
            self._envs[row].episode[0] -= 1
        seed = None if was_retry else reset.seed  # The caller's seed gets one second chance.
        self._write_reset(row, *self._reset(row, seed, reset.options, after_step, is_retry=True))

    def _recover(self, row: int, failure: Failure, call: FailedCall) -> Pausable[FailureAction]:
        action = yield from self._recoverer.recover(row, failure, call)
        if action is FailureAction.RAISE:
            self._raised.add(row)
            self.steps[row] = self._refuse
        return action

    def _failed_actions(self, row: int) -> list[Any]:
        """Return a failed call's action as it was sent. Only a journal has a use for it."""
        if not self._has_journal:
            return []
        command = self.command
        if self._unpacked[0] is not command:
            rows, actions = command.rows or self._out.all_rows, self._codec.unpack(command.actions)
            self._unpacked = command, dict(zip(rows, actions, strict=True))
        return [copy_value(self._unpacked[1][row])]

    def _autoreset(self, row: int, action: Any) -> Transition:
        return self._filler(row, *self._reset(row), truncated=False)

    def _cut_short(self, row: int, action: Any) -> Transition:
        return self._filler(row, self._out.buffers.observations.read_one(row), {}, truncated=True)

    def _step_on(self, row: int, action: Any) -> Transition:
        step = self.steps[row] = self._envs[row].live().step
        self._status.begin(row, Stage.STEP)
        transition: Transition = step(action)
        return transition

    def _refuse(self, action: Any) -> NoReturn:
        raise ResetNeeded("this environment failed in an earlier call; call reset() first")

    def _filler(self, row: int, observation: Any, info: Any, truncated: bool) -> Transition:
        self._out.mark_invalid(row)
        return observation, self._out.buffers.zero_reward, False, truncated, info

    def _write(self, write: Callable[[int, Any], None], row: int, value: Any) -> None:
        """Write a value that a row's fast view refused, or report why it does not fit."""
        try:
            write(row, value)
        except SpaceMismatchError as mismatch:
            env_id = self._envs[row].env_id
            error = error_of((ValueError, mismatch.kind), f"environment {env_id}: its {mismatch}")
            self._events.append(Failure(env_id, None, error))
