"""The pool's journal of each worker's block, which outlives the worker."""

from gymnasium.vector import AutoresetMode

from stepwell._backends.handle import Future
from stepwell._buffers.actions import ActionCodec, PackedActions
from stepwell._buffers.table import Schema, Table
from stepwell._pool.partition import Partition
from stepwell._protocol.commands import BlockRows, Reset, Step
from stepwell._protocol.config import WorkerConfig
from stepwell._protocol.deadlines import Stage
from stepwell._protocol.replies import Failure
from stepwell._protocol.settings import Setting
from stepwell._protocol.state import Episode, FailedCall, History, Reproducer, Start
from stepwell._worker.envs.managed import episode_seed
from stepwell._worker.recovery.journal import Journal


class Journals:
    """Offers the methods of `Journal` by environment id."""

    def __init__(
        self, partition: Partition, schema: Schema, memory: memoryview, histories: list[History]
    ) -> None:
        self._partition = partition
        self._histories = histories
        self._codec = ActionCodec(schema.action_space)
        self._journals = [
            Journal(Table(schema, memory, block), schema, block.start, warns=True)
            for block in partition.blocks
        ]

    def note(self, future: Future) -> None:
        """Record a step or reset that its worker has finished."""
        command, journal = future.command, self._journals[future.part.worker]
        if type(command) is Step:
            journal.note_step(command.rows, command.actions)
        elif type(command) is Reset:
            journal.note_options(command.rows or range(len(command.options)), command.options)

    def note_steps(self, worker: int, rows: BlockRows, steps: list[PackedActions]) -> None:
        """Record the steps of a rollout."""
        self._journals[worker].note_steps(rows, steps)

    def note_setting(self, env_id: int, setting: Setting) -> None:
        journal, row = self._place(env_id)
        journal.note_setting(row, setting, self._histories[env_id].settings)

    def adopt(self, env_id: int, episode: Episode) -> None:
        journal, row = self._place(env_id)
        journal.adopt(row, episode)

    def episode(self, env_id: int) -> Episode | str:
        journal, row = self._place(env_id)
        return journal.episode(row, self._histories[env_id].settings)

    def reproducer(
        self, failure: Failure, future: Future, table: Table, config: WorkerConfig
    ) -> Reproducer | str | None:
        """Return how to meet again a death or hang during `future`. Roll the table back first."""
        env_id, command = failure.env_id, future.command
        if (
            env_id is None
            or env_id not in future.part.env_ids
            or not isinstance(command, Step | Reset)
        ):
            return None
        position, history = future.part.env_ids.index(env_id), self._histories[env_id]
        actions, seed, options, root = [], None, None, history.root_seed
        if isinstance(command, Reset):
            seed, options = command.seeds[position], command.options[position]
            root = command.root_seeds[position]
        elif config.autoreset_mode is not AutoresetMode.NEXT_STEP or failure.stage is Stage.STEP:
            actions = [list(self._codec.unpack(command.actions))[position]]
        if config.seeds_by_episode and root is not None:
            episode = int(table.episodes[env_id]) + 1 if seed is None else 0
            seed = episode_seed(root, env_id, episode)
        reset = None if failure.stage is Stage.STEP else Start(seed, None, options)
        journal, row = self._place(env_id)
        return journal.reproducer(row, history, FailedCall(actions, reset), history.carried)

    def _place(self, env_id: int) -> tuple[Journal, int]:
        worker = self._partition.worker_of[env_id]
        return self._journals[worker], env_id - self._partition.blocks[worker].start
