"""The stepping loop: autoreset, and what becomes of an episode whose environment fails."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode

from stepwell._schema import finals, packed_infos
from stepwell._schema.actions import ActionCodec, PackedActions
from stepwell._schema.columns import MisfitError
from stepwell._schema.episode_totals import EpisodeTotals
from stepwell._schema.snapshot import snapshot
from stepwell._schema.table import Schema, Table
from stepwell._shard.messages import Event, Extras, Failure, Parcel, Rules
from stepwell._shard.progress import ACTIVITY, BACKED_UP, IDLE, REQUEST, Progress
from stepwell._shard.slot import Slot
from stepwell._supervisor.deadlines import Stage

_Transition = tuple[Any, Any, Any, Any, Any]


class Stepper:
    """Runs steps and resets for a block, and writes their rows.

    `_steps[row]` is what a step of that row runs: usually the environment's own `step`, and
    otherwise a stand-in, such as a pending autoreset. The loop so has no state to test.
    """

    def __init__(
        self,
        slots: list[Slot],
        table: Table,
        schema: Schema,
        rules: Rules,
        progress: Progress,
        events: list[Event],
    ) -> None:
        self._slots = slots
        self._table = table
        self._codec = ActionCodec(schema.action_space)
        self._roster = schema.roster
        self._same_step = rules.autoreset_mode is AutoresetMode.SAME_STEP
        self._next_step = rules.autoreset_mode is AutoresetMode.NEXT_STEP
        self._policy = rules.restart_policy
        self._backs_up = rules.restart_policy.restarts
        self._progress = progress
        self._events = events
        self._all_rows = range(len(slots))
        self._steps: list[Callable[[Any], _Transition]] = [self._refuse] * len(slots)
        self._unreported: dict[int, str] = {}
        self._suspects: set[int] = set()

        self._observation_cells = table.observations.cells()
        self._scalar_rewards = table.rewards.array.ndim == 1
        self._rewards: Any = table.rewards.array.data
        if not self._scalar_rewards:
            self._rewards = table.rewards.cells()
        self._terminated: Any = table.terminated.data
        self._truncated: Any = table.truncated.data
        self._has_final: Any = table.has_final.data
        self._final_cells: list[Any] = (
            [row.data for row in table.finals.array] if table.finals else []
        )
        self._flagged = set(self._all_rows)
        self._totals = (
            EpisodeTotals(table.columns, rules.discount) if rules.record_episodes else None
        )

        # What the current request has to report, by row.
        self._infos: dict[int, Any] = {}
        self._invalid: list[int] = []
        self._finals: dict[int, tuple[Any, Any]] = {}
        self._begun: list[int] = []

    def step(self, subset: list[int] | None, actions: PackedActions) -> Extras | None:
        rows = self._prepare(subset)
        steps, words, infos = self._steps, self._progress.words, self._infos
        cells, rewards, scalar = self._observation_cells, self._rewards, self._scalar_rewards
        for row, action in zip(rows, self._codec.unpack(actions)):  # noqa: B905
            words[ACTIVITY] = row
            try:
                observation, reward, terminated, truncated, info = steps[row](action)
                going_on = not (terminated or truncated)
            except Exception as error:
                observation, reward, terminated, truncated, info = self._step_failed(row, error)
                going_on = not truncated
            try:
                if scalar:
                    rewards[row] = reward
                else:
                    rewards[row][:] = reward
            except Exception:
                self._write(self._table.rewards.write, row, reward)
            if not going_on:
                observation, info = self._end(row, observation, terminated, truncated, info)
            try:
                cells[row][:] = observation
            except Exception:
                self._write(self._table.observations.write, row, observation)
            if info:
                infos[row] = info
        return self._report(rows)

    def reset(
        self, subset: list[int] | None, seeds: list[int | None], options: list[Parcel | None]
    ) -> Extras | None:
        rows = self._prepare(subset)
        for row, seed, own_options in zip(rows, seeds, options, strict=True):
            observation, self._infos[row] = self._reset(row, seed, own_options)
            self._write(self._table.observations.write, row, observation)
            self._table.rewards.array[row] = 0
        self._invalid += rows
        return self._report(rows)

    def lose(self, row: int, cause: str) -> None:
        """Takes over an environment whose instance is gone. Its last row is still in the table."""
        self._unreported[row] = cause
        if self._same_step or not (self._table.terminated[row] or self._table.truncated[row]):
            self._steps[row] = partial(self._cut_short, row)
        else:
            self._await_reset(row)

    def _prepare(self, subset: list[int] | None) -> Sequence[int]:
        if self._backs_up:
            self._table.back_up(subset)
            words = self._progress.words
            words[BACKED_UP] = words[REQUEST]
        if self._flagged:
            for row in self._flagged.intersection(subset or self._flagged):
                self._terminated[row] = self._truncated[row] = self._has_final[row] = False
                self._flagged.remove(row)
        if self._infos or self._invalid or self._finals:
            self._infos, self._invalid, self._finals = {}, [], {}
        return subset or self._all_rows

    def _end(
        self, row: int, observation: Any, terminated: Any, truncated: Any, info: Any
    ) -> tuple[Any, Any]:
        self._flagged.add(row)
        self._terminated[row] = terminated
        self._truncated[row] = truncated
        if self._backs_up and row not in self._invalid:
            self._table.failure_streaks[row] = 0
        if not self._same_step:
            self._await_reset(row)
            return observation, info
        if self._final_cells and not info and type(observation) is np.ndarray:
            try:
                self._final_cells[row][:] = observation.data
                self._has_final[row] = True
            except (ValueError, NotImplementedError):
                self._finals[row] = finals.freeze(observation), None
        else:
            self._finals[row] = finals.freeze(observation), snapshot(info) if info else None
        return self._reset(row)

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
                if self._totals:
                    self._begun.append(row)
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
            slot.distrust()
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

    def _write(self, write: Callable[[int, Any], None], row: int, value: Any) -> None:
        try:
            write(row, value)
        except MisfitError as misfit:
            env_id = self._slots[row].env_id
            error = ValueError(f"environment {env_id}: its {misfit}")
            self._events.append(Failure(env_id, None, error))

    def _keep_totals(self, totals: EpisodeTotals, rows: Sequence[int]) -> None:
        where = rows if isinstance(rows, list) else slice(None)
        totals.add(where, self._table.rewards.array[where], self._invalid)
        for row in self._flagged.intersection(rows) if isinstance(rows, list) else self._flagged:
            if summary := totals.finish(row):
                for key in ("r", "dr") if self._roster else ():
                    summary[key] = self._roster.split_rewards(summary[key], cast=False)  # type: ignore[union-attr]
                self._infos[row] = {**(self._infos.get(row) or {}), "episode": summary}
        while self._begun:
            totals.begin(self._begun.pop())

    def _report(self, rows: Sequence[int]) -> Extras | None:
        self._progress.words[ACTIVITY] = IDLE
        infos, invalid, ended = self._infos, self._invalid, self._finals
        if self._totals:
            self._keep_totals(self._totals, rows)
        if self._unreported:
            for row in self._unreported.keys() & rows:
                infos[row] = {**(infos.get(row) or {}), "env_failure": self._unreported.pop(row)}
        observations = self._table.observations
        if not (infos or ended or invalid or observations.vary_in_size):
            return None
        if rows is not self._all_rows and (invalid or ended):
            position_of = {row: position for position, row in enumerate(rows)}
            invalid = [position_of[row] for row in invalid]
            ended = {position_of[row]: final for row, final in ended.items()}
        return (
            packed_infos.pack(list(map(infos.get, rows))) if infos else [],
            observations.read_variable(rows) if observations.vary_in_size else None,
            invalid,
            ended,
        )
