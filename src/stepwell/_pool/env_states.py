"""What a pool knows of each environment, kept up to date from its workers' replies."""

from collections.abc import Callable, Iterable

import numpy as np
from gymnasium.error import ClosedEnvironmentError, ResetNeeded

from stepwell._backends.handle import Future
from stepwell._buffers.actions import ActionCodec
from stepwell._buffers.info_records import RecordReader
from stepwell._buffers.table import Schema, Table
from stepwell._errors import name_environments
from stepwell._pool.partition import Partition
from stepwell._pool.recovery.journal import Journal
from stepwell._protocol.commands import Apply, Reset, Restore, Run, Step
from stepwell._protocol.replies import Overflow, cause_of
from stepwell._protocol.state import EnvState, Episode, History


class EnvStates:
    """Holds all that a replacement worker or a checkpoint needs.

    Attributes:
        need_reset: The environments that can't be stepped, each with the cause if it is a failure.
        resets: How often each environment has been reset or restored by the caller.
        unrestored: The environments that the latest `restore` could not replay, with the reasons.
        records: Reads the table's records of infos.
        journal: `None` without `journal=True`.
    """

    def __init__(self, num_envs: int) -> None:
        self.histories = [History() for _ in range(num_envs)]
        self.need_reset: dict[int, str] = dict.fromkeys(range(num_envs), "")
        self.resets = np.zeros(num_envs, np.int64)
        self.unrestored: dict[int, str] = {}
        self.records = RecordReader()
        self.journal: Journal | None = None
        self._table: Table | None = None
        self._restored_at, self._restores_a_run = b"", False

    @property
    def table(self) -> Table:
        if self._table is None:
            raise ClosedEnvironmentError("the pool is closed")
        return self._table

    def attach(self, partition: Partition, schema: Schema, memory: memoryview) -> None:
        self._table = Table(schema, memory, range(schema.num_envs))
        if schema.with_journal:
            self.journal = Journal(self._table, ActionCodec(schema.action_space), partition)

    def release_table(self) -> None:
        """Drop every view of the table, so that its memory can go."""
        self._table = self.journal = None

    def require_reset(self, env_ids: Iterable[int], error: BaseException | None = None) -> None:
        """Record that these episodes can't go on, because of `error` if there is one."""
        self.need_reset.update(dict.fromkeys(env_ids, cause_of(error) if error else ""))

    def check_steppable(
        self, env_ids: list[int], being_reset: Callable[[], set[int]] = set, before: str = "a step"
    ) -> None:
        """Raise if any needs a reset and has none queued. Only then is `being_reset` asked."""
        if self.need_reset.keys().isdisjoint(env_ids):
            return
        queued = being_reset()
        if blocked := [it for it in env_ids if it in self.need_reset and it not in queued]:
            cause = self.need_reset[blocked[0]]
            reason = f", after a failure ({cause})" if cause else ""
            raise ResetNeeded(f"{name_environments(blocked)} must be reset before {before}{reason}")

    def begin_restoring(
        self, env_ids: list[int], saved: list[EnvState], keeps_histories: bool
    ) -> None:
        """Record that these environments' episodes are being replaced by saved ones."""
        self.require_reset(env_ids)
        self.unrestored, self._restores_a_run = {}, not keeps_histories
        for env_id, state in zip(env_ids, saved, strict=True):
            if keeps_histories:
                self.histories[env_id].root_seed = state.history.root_seed
            else:
                self.histories[env_id] = state.history.copy()

    def end_restoring(self) -> None:
        self._restored_at = self._position() if self._restores_a_run else b""

    def claim_restored(self) -> bool:
        """Return, only once, whether a run was restored and has not been stepped or reset since."""
        restored_at, self._restored_at = self._restored_at, b""
        return bool(restored_at and not self.need_reset and restored_at == self._position())

    def episode(self, env_id: int) -> Episode | str:
        """Return an environment's running episode, or why the journal lacks it."""
        assert self.journal is not None
        return self.journal.episode(env_id, self.histories[env_id].settings)

    def state_of(self, env_id: int, steppable: bool, replays: bool) -> EnvState:
        """Return an environment's state for a worker that has its row of the table already."""
        observations = self.table.buffers.observations
        episode = self.episode(env_id) if self.journal and steppable and replays else None
        last = [observations.read_one(env_id)] if observations.vary_in_size else []
        return EnvState(self.histories[env_id], steppable, episode, {}, last)

    def update(self, future: Future) -> None:
        """Take in the effects of a command that a worker has answered."""
        command, env_ids, result = future.command, future.part.env_ids, future.result
        kind = type(command)
        if kind is Step or kind is Reset or kind is Restore:
            if type(result) is Overflow and result.variable_observations:
                self.table.buffers.observations.write_variable(
                    env_ids, result.variable_observations
                )
            if kind is Reset or (kind is Restore and command.is_saved):
                self.resets[env_ids] += 1
            if kind is Reset:
                for env_id, root in zip(env_ids, command.root_seeds, strict=True):
                    self.histories[env_id].root_seed = root
                if self.journal:
                    self.journal.note_options(env_ids, command.options)
            if future.error:
                self.require_reset(env_ids, future.error)
            elif result and kind is Reset:
                for env_id in env_ids:
                    self.need_reset.pop(env_id, None)
            elif result and kind is Restore and command.is_saved:
                self._note_restored(env_ids, command.states)
        elif kind is Run and future.error:
            self.require_reset(env_ids, future.error)
        elif isinstance(command, Apply) and result:
            self._note_settings(future, command)

    def _position(self) -> bytes:
        return self.table.columns["start"].tobytes() + self.table.columns["steps"].tobytes()

    def _note_restored(self, env_ids: list[int], states: list[EnvState]) -> None:
        assert self.journal is not None
        for env_id, state in zip(env_ids, states, strict=True):
            if state.steppable and env_id not in self.unrestored:
                self.need_reset.pop(env_id, None)
                if isinstance(state.episode, Episode):
                    self.journal.adopt(env_id, state.episode)

    def _note_settings(self, future: Future, command: Apply) -> None:
        """Keep the settings that the worker has kept, and leave the future only their results."""
        answers = [answer or (None, False) for answer in future.result]
        future.result = [result for result, _ in answers]
        each = zip(future.part.env_ids, command.settings, answers, strict=True)
        for env_id, setting, (_, is_kept) in each:
            if is_kept:
                settings = self.histories[env_id].settings
                if self.journal:
                    self.journal.note_setting(env_id, setting, settings)
                settings.add(setting)
