"""Steps a block in order: autoreset, and the rows of an episode whose environment fails."""

from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any, NoReturn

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
from stepwell._worker.blocks.wrappers import Probe
from stepwell._worker.blocks.writer import BufferWriter
from stepwell._worker.envs.exits import as_failure
from stepwell._worker.envs.managed import ManagedEnv
from stepwell._worker.recovery.handler import FailureHandler

_step_rows = fastest(step_rows)


class SerialBlock:
    """Steps and resets environments one after another, and writes their rows.

    `steps[row]` is what a step of that row runs: usually the environment's own `step`, and
    otherwise a stand-in, such as a pending autoreset. The loop so has no state to test.
    This is that loop's `RowHandler`.
    """

    _out: BufferWriter
    _command: Step

    def __init__(
        self,
        envs: list[ManagedEnv],
        codec: ActionCodec,
        config: WorkerConfig,
        status: Status,
        events: list[Event],
        failures: FailureHandler,
    ) -> None:
        self._envs = envs
        self._codec = codec
        self._same_step = config.autoreset_mode is AutoresetMode.SAME_STEP
        self._next_step = config.autoreset_mode is AutoresetMode.NEXT_STEP
        self._counts_failures = config.failure_policy.restarts
        self._has_journal = config.journal
        self._status = status
        self._events = events
        self._failures = failures
        self.steps: list[StepFunction] = [self._refuse] * len(envs)
        self._raised: set[int] = set()
        """The rows whose instance has failed, under "raise", and has not been reset since."""
        self.records = RecordWriter(lambda fields: events.append(InfoLayout(fields)))
        self._unpacked: tuple[Step | None, dict[int, Any]] = None, {}

    def step(self, command: Step, out: BufferWriter, probe: Probe | None) -> None:
        self._command, self._out = command, out
        rows = out.begin(command.rows)
        steps = self.steps
        if probe:
            steps = {row: partial(probe, row, steps[row]) for row in rows}  # type: ignore[assignment]
        words, actions = self._status.words, self._codec.unpack(command.actions)
        _step_rows(rows, actions, steps, words, out, self.records, self)
        words[ACTIVITY] = IDLE
        failures = self._failures
        if failures.steps_to_go or failures.replayed or failures.unreported:
            self._report_recoveries(set(rows))
            failures.note_good_steps(set(rows) - out.invalid)

    def reset(self, command: Reset, out: BufferWriter, probe: Probe | None) -> None:
        self._out = out
        rows = out.begin(command.rows)
        each = zip(rows, command.root_seeds, command.seeds, command.options, strict=True)
        for row, root_seed, seed, options in each:
            self._envs[row].history.root_seed = root_seed
            reset = partial(self._reset, row, seed)
            observation, info = probe(row, reset, options) if probe else reset(options)
            # A record fixes a key's type on first sight, and a reset often gives an int where a
            # step gives a float.
            out.keep_info(row, info)
            self.write_observation(row, observation)
            out.buffers.rewards.array[row] = 0
            out.mark_invalid(row)
        self._status.words[ACTIVITY] = IDLE
        self.records.announce_again()  # The reset may follow the loss of a reply.
        self._report_recoveries(set(rows))

    def resume(self, row: int, out: BufferWriter, lost: bool) -> None:
        """Go on from a row of `out`, to which the row's instance has been brought.

        If its episode is `lost`, its next step ends that instead.
        """
        out.flagged.add(row)
        if not self._same_step and (out.terminated[row] or out.truncated[row]):
            self._await_reset(row)
        else:
            self.steps[row] = partial(self._cut_short if lost else self._step_on, row)

    def release(self) -> None:
        """Let go of the instances, so that they need not wait for the garbage collector."""
        self.steps[:] = [self._refuse] * len(self.steps)

    def survives(self, row: int, out: BufferWriter, error: Exception) -> bool:
        """Handle the loss of an instance's own process between steps. Return whether it goes on."""
        action = self._handle_failure(row, error, FailedCall([], None))
        if action is not FailureAction.RAISE:
            self.resume(row, out, lost=action is FailureAction.RESTART)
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
            self._failures.states.end_streak(row)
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
        """Return the step as a replay gives it, or else a row that stands in for it."""
        error = as_failure(raised)
        call = FailedCall(self._failed_actions(row), None)
        while (action := self._handle_failure(row, error, call)) is FailureAction.REPLAY:
            try:
                observation, reward, *flags, info = self._step_on(row, self._action_of(row))
                return observation, reward, bool(flags[0]), bool(flags[1]), info
            except BaseException as again:
                error = as_failure(again)
        observation = self._out.buffers.observations.read_one(row)
        return self._filler(row, observation, {}, truncated=action is FailureAction.RESTART)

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
    ) -> tuple[Any, Any]:
        """Reset one environment, as often as the failure policy allows."""
        env, start, retried = self._envs[row], perf_counter(), False
        while True:
            try:
                instance, observation, info = env.reset(seed, options)
            except BaseException as raised:
                error = as_failure(raised)
                if row in self._raised:
                    # It failed before and can't be reset either: only a new instance will do.
                    self._raised.remove(row)
                    env.drop_instance()
                else:
                    actions = self._failed_actions(row) if after_step else []
                    call = FailedCall(actions, Start(seed, None, options))
                    if self._handle_failure(row, error, call) is FailureAction.RAISE:
                        return self._out.buffers.observations.read_one(row), {}
                    if retried:
                        seed = None  # The caller's seed has had its second chance.
                retried = True
            else:
                if self._raised:
                    self._raised.discard(row)
                self.steps[row] = instance.step
                out = self._out
                out.flagged.add(row)
                out.episode_start[row] = True
                out.begun[row] = perf_counter() - start
                return observation, info

    def _failed_actions(self, row: int) -> list[Any]:
        """Return the action of a failed call, which only a pool with a journal has a use for."""
        return [self._action_of(row)] if self._has_journal else []

    def _action_of(self, row: int) -> Any:
        """Return a row's action as it was sent. The environment may have changed its own."""
        command = self._command
        if self._unpacked[0] is not command:
            rows, actions = command.rows or self._out.all_rows, self._codec.unpack(command.actions)
            self._unpacked = command, dict(zip(rows, actions, strict=True))
        return copy_value(self._unpacked[1][row])

    def _handle_failure(self, row: int, error: Exception, call: FailedCall) -> FailureAction:
        action = self._failures.handle(row, error, call)
        if action is FailureAction.RAISE:
            self._raised.add(row)
            self.steps[row] = self._refuse
        return action

    def _report_recoveries(self, rows: set[int]) -> None:
        failures = self._failures
        failures.note_recovered(failures.replayed & rows)
        for row in failures.unreported.keys() & rows:
            self._out.add_info(row, "env_failure", failures.unreported.pop(row))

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
