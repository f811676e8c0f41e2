"""The stepping loop: autoreset, and what becomes of an episode whose environment fails."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode

from stepwell._schema import packed_infos
from stepwell._schema.actions import ActionCodec, PackedActions
from stepwell._schema.columns import MisfitError, Rows
from stepwell._schema.snapshot import snapshot
from stepwell._schema.table import Table
from stepwell._shard.messages import Event, Extras, Failure, Parcel, Rules
from stepwell._shard.progress import ACTIVITY, BACKED_UP, IDLE, REQUEST, Progress
from stepwell._shard.slot import Slot
from stepwell._supervisor.deadlines import Stage

_Transition = tuple[Any, Any, Any, Any, Any]
_EVERY_ROW = slice(None)


class Stepper:
    """Runs steps and resets for a block, and writes their rows.

    `_steps[row]` is what a step of that row runs: usually the environment's own `step`, and
    otherwise a stand-in, such as a pending autoreset. The loop so has no state to test.
    """

    def __init__(
        self,
        slots: list[Slot],
        table: Table,
        codec: ActionCodec,
        rules: Rules,
        progress: Progress,
        events: list[Event],
    ) -> None:
        self._slots = slots
        self._table = table
        self._codec = codec
        self._same_step = rules.autoreset_mode is AutoresetMode.SAME_STEP
        self._next_step = rules.autoreset_mode is AutoresetMode.NEXT_STEP
        self._policy = rules.restart_policy
        self._backs_up = rules.restart_policy.restarts
        self._progress = progress
        self._events = events
        self._all_rows = range(len(slots))
        self._steps: list[Callable[[Any], _Transition]] = [self._refuse] * len(slots)
        self._invalid: list[int] = []
        self._unreported: dict[int, str] = {}
        self._suspects: set[int] = set()
        self._flags_raised = True

    def step(self, subset: list[int] | None, actions: PackedActions) -> Extras | None:
        rows, where = self._prepare(subset)
        steps, words = self._steps, self._progress.words
        observations, rewards, infos = [], [], []
        for row, action in zip(rows, self._codec.unpack(actions)):  # noqa: B905
            words[ACTIVITY] = row
            try:
                observation, reward, terminated, truncated, info = steps[row](action)
            except Exception as error:
                observation, reward, terminated, truncated, info = self._step_failed(row, error)
            if terminated or truncated:
                reward = snapshot(reward)
                observation, info = self._end(row, observation, terminated, truncated, info)
            observations.append(observation)
            rewards.append(reward)
            infos.append(info)
        return self._write(rows, where, observations, rewards, infos)

    def reset(
        self, subset: list[int] | None, seeds: list[int | None], options: list[Parcel | None]
    ) -> Extras | None:
        rows, where = self._prepare(subset)
        observations, infos = zip(*map(self._reset, rows, seeds, options), strict=True)
        self._invalid = list(rows)
        rewards = [self._table.zero_reward] * len(rows)
        return self._write(rows, where, list(observations), rewards, list(infos))

    def lose(self, row: int, cause: str) -> None:
        """Takes over an environment whose instance is gone. Its last row is still in the table."""
        self._unreported[row] = cause
        if self._same_step or not (self._table.terminated[row] or self._table.truncated[row]):
            self._steps[row] = partial(self._cut_short, row)
        else:
            self._await_reset(row)

    def _prepare(self, subset: list[int] | None) -> tuple[Sequence[int], Rows]:
        where = _EVERY_ROW if subset is None else subset
        if self._backs_up:
            self._table.back_up(where)
            words = self._progress.words
            words[BACKED_UP] = words[REQUEST]
        if self._flags_raised:
            self._table.terminated[where] = self._table.truncated[where] = False
            self._flags_raised = subset is not None
        self._invalid = []
        return subset or self._all_rows, where

    def _end(
        self, row: int, observation: Any, terminated: Any, truncated: Any, info: Any
    ) -> tuple[Any, Any]:
        table = self._table
        self._flags_raised = True
        table.terminated[row] = terminated
        table.truncated[row] = truncated
        if row not in self._invalid:
            table.failure_streaks[row] = 0
        if not self._same_step:
            self._await_reset(row)
            return observation, info
        ending = {"final_obs": snapshot(observation), "final_info": snapshot(info)}
        observation, info = self._reset(row)
        if info:
            ending.update(info)
        return observation, ending

    def _await_reset(self, row: int) -> None:
        self._steps[row] = partial(self._autoreset if self._next_step else self._step_on, row)

    def _reset(
        self, row: int, seed: int | None = None, options: Parcel | None = None
    ) -> tuple[Any, Any]:
        slot = self._slots[row]
        retried = False
        while True:
            try:
                instance, observation, info = slot.reset(seed, options)
            except Exception as error:
                if row in self._suspects:
                    # It failed before and can't be reset either: only a new instance will do.
                    self._suspects.remove(row)
                    slot.discard()
                elif not self._survives(row, error):
                    return self._table.observations.read_one(row), {}
                elif retried:
                    seed = None  # The caller's seed has had its second chance.
                retried = True
            else:
                self._suspects.discard(row)
                self._steps[row] = instance.step
                return observation, info

    def _step_failed(self, row: int, error: Exception) -> _Transition:
        observation = self._table.observations.read_one(row)
        return self._filler(row, observation, {}, truncated=self._survives(row, error))

    def _survives(self, row: int, error: Exception) -> bool:
        slot, activity = self._slots[row], self._progress.activity()
        self._table.failure_streaks[row] += 1
        streak = int(self._table.failure_streaks[row])
        survived = self._policy.survives(streak)
        stage = activity.stage if activity else None
        failure = Failure(slot.env_id, stage, error, streak, survived)
        self._events.append(failure)
        if survived:
            self._unreported[row] = failure.cause
            slot.discard()
        else:
            self._table.failure_streaks[row] = 0
            self._unreported.pop(row, None)
            self._suspects.add(row)
            self._steps[row] = self._refuse
        return survived

    def _autoreset(self, row: int, action: Any) -> _Transition:
        return self._filler(row, *self._reset(row), truncated=False)

    def _cut_short(self, row: int, action: Any) -> _Transition:
        return self._filler(row, self._table.observations.read_one(row), {}, truncated=True)

    def _step_on(self, row: int, action: Any) -> _Transition:
        step = self._steps[row] = self._slots[row].live().step
        self._progress.begin(row, Stage.STEP)
        transition: _Transition = step(action)
        return transition

    def _refuse(self, action: Any) -> NoReturn:
        raise ResetNeeded("this environment failed in an earlier call; call reset() first")

    def _filler(self, row: int, observation: Any, info: Any, truncated: bool) -> _Transition:
        self._invalid.append(row)
        return observation, self._table.zero_reward, False, truncated, info

    def _write(
        self,
        rows: Sequence[int],
        where: Rows,
        observations: list[Any],
        rewards: list[Any],
        infos: list[Any],
    ) -> Extras | None:
        self._progress.words[ACTIVITY] = IDLE
        try:
            variable = self._table.observations.write(where, observations)
            self._table.rewards.write(where, rewards)
        except MisfitError as misfit:
            env_id = self._slots[rows[misfit.position]].env_id
            error = ValueError(f"environment {env_id}: its {misfit}")
            self._events.append(Failure(env_id, None, error))
            return None
        if self._unreported:
            for position, row in enumerate(rows):
                if row in self._unreported:
                    infos[position] = {**infos[position], "env_failure": self._unreported.pop(row)}
        invalid = self._invalid
        if not (variable or invalid or any(infos)):
            return None
        if invalid and where is not _EVERY_ROW:
            position_of = {row: position for position, row in enumerate(rows)}
            invalid = [position_of[row] for row in invalid]
        return packed_infos.pack(infos), variable, invalid
