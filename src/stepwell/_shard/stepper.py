"""The stepping loop: autoreset, and the rows of an episode whose environment fails."""

from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter
from typing import Any, NoReturn

import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode

from stepwell._schema import finals, packed_infos
from stepwell._schema.actions import ActionCodec, PackedActions
from stepwell._schema.columns import MisfitError
from stepwell._schema.info_records import NO_RECORD, RecordWriter
from stepwell._schema.snapshot import snapshot
from stepwell._schema.table import Schema, Table
from stepwell._shard.bookkeeper import Bookkeeper
from stepwell._shard.incident import Attempt
from stepwell._shard.journal import Journal, Start
from stepwell._shard.messages import Event, Extras, Failure, InfoLayout, Parcel, Rules
from stepwell._shard.progress import ACTIVITY, BACKED_UP, IDLE, REQUEST, Progress
from stepwell._shard.recovery import Recovery
from stepwell._shard.slot import Slot
from stepwell._shard.timekeeper import Timekeeper
from stepwell._supervisor.deadlines import Stage
from stepwell._supervisor.restarts import Verdict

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
        journal: Journal | None,
    ) -> None:
        self._slots = slots
        self._table = table
        self._codec = ActionCodec(schema.action_space, packed_is_kept=rules.journal)
        self._same_step = rules.autoreset_mode is AutoresetMode.SAME_STEP
        self._next_step = rules.autoreset_mode is AutoresetMode.NEXT_STEP
        self._backs_up = rules.restart_policy.restarts or rules.journal
        self._progress = progress
        self._events = events
        self._all_rows = range(len(slots))
        self._steps: list[Callable[[Any], _Transition]] = [self._refuse] * len(slots)
        self._times = Timekeeper(table, self._steps)
        self._until_sample = 1
        self._suspects: set[int] = set()
        self.recovery = Recovery(slots, table, schema, rules, progress, events, journal)
        keeps_books = journal or rules.record_episodes
        self._books = Bookkeeper(slots, table, schema, rules, journal) if keeps_books else None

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
        self._record_writer = RecordWriter(lambda fields: events.append(InfoLayout(fields)))
        self._records: list[Any] = [row.data for row in table.columns["info"]]
        self._final_records: list[Any] = [row.data for row in table.columns.get("final_info", ())]
        self._recorded = [True] * len(slots)
        """Whether each row's record may hold anything."""

        # What the current request has to report, by row.
        self._infos: dict[int, Any] = {}
        self._invalid: list[int] = []
        self._finals: dict[int, tuple[Any, Any]] = {}

    def step(self, subset: list[int] | None, actions: PackedActions) -> Extras | None:
        start, rows = perf_counter(), self._prepare(subset)
        self._actions, self._until_sample = (rows, actions), self._until_sample - 1
        steps = self._steps if self._until_sample else self._times.timed_steps
        words, records, recorded = self._progress.words, self._records, self._recorded
        write_record = self._record_writer.write
        cells, rewards, scalar = self._observation_cells, self._rewards, self._scalar_rewards
        for row, action in zip(rows, self._codec.unpack(actions)):  # noqa: B905
            words[ACTIVITY] = row
            try:
                observation, reward, terminated, truncated, info = steps[row](action)
                going_on = not (terminated or truncated)
            except Exception as error:
                observation, reward, terminated, truncated, info = self._step_failed(row, error)
                going_on = not (terminated or truncated)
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
            if info and write_record(records[row], info):
                recorded[row] = True
            elif info or recorded[row]:
                self._leave_to_reply(row, info)
        if not self._until_sample:
            self._until_sample = self._times.next_gap()
        if self._books:
            self._books.after_step(subset, actions)
        return self._report(subset, start)

    def reset(
        self, subset: list[int] | None, seeds: list[int | None], options: list[Parcel | None]
    ) -> Extras | None:
        start, rows = perf_counter(), self._prepare(subset)
        for row, seed, own_options in zip(rows, seeds, options, strict=True):
            observation, info = self._reset(row, seed, own_options)
            self._leave_to_reply(row, info)  # So that it is steps' types that records take.
            self._write(self._table.observations.write, row, observation)
            self._table.rewards.array[row] = 0
        self._invalid += rows
        self._record_writer.announce_again()  # The reset may follow the loss of a reply.
        if self._books:
            self._books.after_reset(subset, options)
        return self._report(subset, start)

    def resume(self, row: int, lost: bool) -> None:
        """Goes on from the row in the table: with an instance that has been brought to it, or, if
        the episode is `lost`, by ending that."""
        self._flagged.add(row)
        if not self._same_step and (self._table.terminated[row] or self._table.truncated[row]):
            self._await_reset(row)
        else:
            self._steps[row] = partial(self._cut_short if lost else self._step_on, row)

    def take_back(self, subset: list[int] | None) -> None:
        """Undoes, in the table, a request that an interrupt has cut short."""
        self._table.roll_back(subset or slice(None))
        self._flagged.update(subset or self._all_rows)

    def survives(self, row: int, error: Exception) -> bool:
        """Deals with the loss of an instance's own process between two steps."""
        verdict = self._judge(row, error, Attempt([], None))
        if verdict is not Verdict.RAISE:
            self.resume(row, lost=verdict is Verdict.RESTART)
        return verdict is not Verdict.RAISE

    def _prepare(self, subset: list[int] | None) -> Sequence[int]:
        if self._backs_up:
            self._table.back_up(subset)
            words = self._progress.words
            words[BACKED_UP] = words[REQUEST]
        if self._flagged:
            for row in self._flagged.intersection(subset or self._flagged):
                self._terminated[row] = self._truncated[row] = self._has_final[row] = False
                self._flagged.remove(row)
                if self._final_records:
                    self._final_records[row][:] = NO_RECORD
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
        if info and self._record_writer.write(self._final_records[row], info):
            info = None
        elif info:
            self._final_records[row][:] = NO_RECORD
        if self._final_cells and not info and type(observation) is np.ndarray:
            try:
                self._final_cells[row][:] = observation.data
                self._has_final[row] = True
            except (ValueError, NotImplementedError):
                self._finals[row] = finals.freeze(observation), None
        else:
            self._finals[row] = finals.freeze(observation), snapshot(info) if info else None
        return self._reset(row, after_step=True)

    def _leave_to_reply(self, row: int, info: Any) -> None:
        self._records[row][:] = NO_RECORD
        self._recorded[row] = False
        if info:
            self._infos[row] = info

    def _await_reset(self, row: int) -> None:
        self._steps[row] = partial(self._autoreset if self._next_step else self._step_on, row)

    def _reset(
        self,
        row: int,
        seed: int | None = None,
        options: Parcel | None = None,
        after_step: bool = False,
    ) -> tuple[Any, Any]:
        slot, start, retried = self._slots[row], perf_counter(), False
        while True:
            try:
                instance, observation, info = slot.reset(seed, options)
            except Exception as error:
                if row in self._suspects:
                    # It failed before and can't be reset either: only a new instance will do.
                    self._suspects.remove(row)
                    slot.discard()
                else:
                    attempt = Attempt(
                        self._action_of(row) if after_step else [], Start(seed, None, options)
                    )
                    verdict = self._judge(row, error, attempt)
                    if verdict is Verdict.RAISE:
                        return self._table.observations.read_one(row), {}
                    if retried:
                        seed = None  # The caller's seed has had its second chance.
                retried = True
            else:
                if self._suspects:
                    self._suspects.discard(row)
                self._steps[row] = instance.step
                self._times.resetting[row] += perf_counter() - start
                if self._books:
                    self._books.begun.append(row)
                return observation, info

    def _step_failed(self, row: int, error: Exception) -> _Transition:
        attempt = Attempt(self._action_of(row), None)
        while (verdict := self._judge(row, error, attempt)) is Verdict.REPLAY:
            try:
                (action,) = self._action_of(row)
                observation, reward, terminated, truncated, info = self._step_on(row, action)
                return observation, reward, bool(terminated), bool(truncated), info
            except Exception as again:
                error = again
        observation = self._table.observations.read_one(row)
        return self._filler(row, observation, {}, truncated=verdict is Verdict.RESTART)

    def _action_of(self, row: int) -> list[Any]:
        """Unpacked afresh, since the environment may have changed the one that it was given."""
        rows, packed = self._actions
        return [list(self._codec.unpack(packed))[rows.index(row)]]

    def _judge(self, row: int, error: Exception, attempt: Attempt) -> Verdict:
        verdict = self.recovery.judge(row, error, attempt)
        if verdict is Verdict.RAISE:
            self._suspects.add(row)
            self._steps[row] = self._refuse
        return verdict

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

    def _report(self, subset: list[int] | None, start: float) -> Extras | None:
        self._progress.words[ACTIVITY] = IDLE
        infos, invalid, ended = self._infos, self._invalid, self._finals
        rows, recovery = subset or self._all_rows, self.recovery
        if self._books:
            self._books.finish(subset, invalid, self._flagged, infos)
        if recovery.retrying:
            recovery.forgive(recovery.retrying.intersection(rows))
        if recovery.unreported:
            for row in recovery.unreported.keys() & rows:
                infos[row] = {**(infos.get(row) or {}), "env_failure": recovery.unreported.pop(row)}
        observations = self._table.observations
        self._times.busy[rows[0]] += perf_counter() - start
        if not (infos or ended or invalid or observations.vary_in_size):
            return None
        if subset and (invalid or ended):
            position_of = {row: position for position, row in enumerate(rows)}
            invalid = [position_of[row] for row in invalid]
            ended = {position_of[row]: final for row, final in ended.items()}
        return (
            packed_infos.pack(list(map(infos.get, rows))) if infos else [],
            observations.read_variable(rows) if observations.vary_in_size else None,
            invalid,
            ended,
        )
