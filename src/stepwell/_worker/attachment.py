"""The part of a worker that needs the table: its block, and restoring."""

from stepwell._buffers.actions import ActionCodec
from stepwell._buffers.table import Schema, Table
from stepwell._protocol.commands import Restore
from stepwell._protocol.config import WorkerSpec
from stepwell._protocol.failures import FailureState
from stepwell._protocol.replies import Event, Overflow, Replayed
from stepwell._protocol.starts import Starts
from stepwell._protocol.state import EnvState, Episode
from stepwell._protocol.status import Status
from stepwell._util.episode_totals import EpisodeTotals
from stepwell._worker.blocks.block import Block
from stepwell._worker.blocks.features import Backup, EpisodeStats, JournalColumns, Profiler
from stepwell._worker.blocks.serial import SerialBlock
from stepwell._worker.blocks.writer import BufferWriter
from stepwell._worker.envs.managed import ManagedEnv
from stepwell._worker.recovery.recoverer import Pausable, Recoverer


class Attachment:
    """Joins a worker's environments to their rows of the table.

    Attributes:
        serial: The stepping loop.
        block: That loop with the features that are on, which is what commands run on.
        out: Where the block writes: the table's buffers.
    """

    def __init__(
        self,
        spec: WorkerSpec,
        envs: list[ManagedEnv],
        schema: Schema,
        memory: memoryview,
        status: Status,
        events: list[Event],
    ) -> None:
        # The table has either the whole pool's rows or, on Ray, those of this block alone.
        rows = range(len(envs)) if schema.num_envs == len(envs) else spec.block
        self.table = table = Table(schema, memory, rows)
        self.schema = schema
        self._envs, self._events, config = envs, events, spec.config
        for row, env in enumerate(envs):
            env.episode = table.episodes.data[row : row + 1]
        self.out = out = BufferWriter(table.buffers)
        self._starts = starts = Starts(table.columns) if config.journal else None
        self._recoverer = Recoverer(envs, table, schema, status, events, starts)
        codec = ActionCodec(schema.action_space, packed_is_kept=config.journal)
        self.serial = SerialBlock(envs, out, codec, config, status, events, self._recoverer)

        afterwards = [self.serial.note_progress] if config.failure_policy.restarts else []
        if starts:
            afterwards.append(JournalColumns(envs, out, table, starts).write)
        if config.record_episodes:
            totals = EpisodeTotals(table.columns, config.discount)
            afterwards.append(EpisodeStats(out, totals, schema.agent_spaces).add)
        backup = Backup(table, out, status, starts) if schema.with_backup else None
        self.profiler = Profiler(self.serial, out, table)
        self.block = Block(self.serial, out, self.profiler, backup, afterwards)

    def is_lost(self, row: int) -> bool:
        """Return whether a failure has cost a row its episode, and no result has shown that yet."""
        return row in self._recoverer.unreported

    def restore(self, command: Restore) -> Pausable[Overflow]:
        """Bring each environment to its state, by replaying its episode."""
        observations = self.table.buffers.observations
        rows = command.rows or self.out.all_rows
        for row, state in zip(rows, command.states, strict=True):
            env, reuses = self._envs[row], False
            if command.keeps_histories:
                assert isinstance(state.episode, Episode)
                env.history.root_seed = state.history.root_seed
                reuses = env.prepare_to_borrow(state.episode)
            else:
                env.replace_history(state.history)
            for name, value in state.columns.items():
                self.table.columns[name][row] = value
            for observation in state.last_observation:
                observations.write(row, observation)
            if command.cause is None:
                yield from self._restore_saved(row, state, reuses)
            elif state.steppable:
                yield from self._restore_lost(row, state, command.cause)
        return Overflow([], observations.read_variable(rows), {})

    def _restore_lost(self, row: int, state: EnvState, cause: str) -> Pausable[None]:
        """Go on from a dead worker's row. An episode that can't be replayed is restarted."""
        if state.episode is None:
            self._recoverer.restart(row, cause)
            replayed = False
        else:
            replayed = yield from self._recoverer.replay_or_restart(row, state.episode, cause)
        self.serial.resume(row, lost=not replayed)

    def _restore_saved(self, row: int, state: EnvState, reuses: bool) -> Pausable[None]:
        """Fill a row from a checkpoint or a snapshot. Report an episode that does not repeat."""
        columns, starts, recoverer = self.table.columns, self._starts, self._recoverer
        assert starts is not None
        columns["reward"][row] = columns["has_final"][row] = columns["info"][row] = 0
        columns["episode_start"][row] = False
        self.out.mark_invalid(row)
        recoverer.states[row] = FailureState()
        recoverer.unreported.pop(row, None)
        recoverer.replayed.discard(row)
        starts.forget(row)
        if not state.steppable:
            return
        if state.episode is None:
            self._envs[row].drop_instance()
            self.serial.resume(row, lost=True)
            return
        if isinstance(state.episode, Episode):
            starts.begin(row, *state.episode.start[:2], options_were_given=True)
            columns["steps"][row] = len(state.episode.actions)
            columns["episode_start"][row] = not state.episode.actions
        obstacle = yield from recoverer.replay(row, state.episode, reuses)
        if obstacle and reuses:  # What the instance has been through may be the cause.
            obstacle = yield from recoverer.replay(row, state.episode)
        if obstacle:
            self._events.append(Replayed(self._envs[row].env_id, obstacle))
            self._envs[row].drop_instance()
            starts.forget(row)
            return
        replayed = recoverer.replayer.table
        self.out.buffers.observations.write(row, replayed.buffers.observations.read_one(0))
        for name in ("terminated", "truncated", "digest"):
            columns[name][row] = replayed.columns[name][0]
        self.serial.resume(row, lost=False)
