"""Lets the caller use, replace and copy the environment objects of a pool with `workers=0`."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from stepwell._backends.inline import InlineWorker
from stepwell._pool.pool import Pool
from stepwell._protocol.payloads import ByReference
from stepwell._protocol.state import History
from stepwell._worker.envs.builder import Builder
from stepwell._worker.worker import Worker


@dataclass
class Position:
    """Records where a pool's episodes stand, apart from what the environment objects hold."""

    columns: dict[str, NDArray[Any]]
    variable_observations: list[list[Any]]
    histories: list[History]
    need_reset: dict[int, str]


class InProcess:
    """Treats the environments of a pool with `workers=0` as a plain loop treats its objects.

    From then on the pool passes arguments and attribute values by reference. A journal and spares
    need the values as they were given, so with either they are still copied. A pool whose
    environments run elsewhere is closed, and a `ValueError` raised.
    """

    __module__ = "stepwell.adapting"

    def __init__(self, pool: Pool) -> None:
        self._pool, self._states, config = pool, pool._states, pool._group.config
        if config.subworkers or pool.options["workers"] != 0:
            pool.close()
            raise ValueError(
                "this class steps its environments one after another, so it can't take workers, "
                "threads=True or async environments; use AsyncVectorEnv, with workers=0 to keep "
                "them in this process"
            )
        self._stateful_option = (
            "journal" if config.journal else "prefetch" if config.prefetch else None
        )
        if not self._stateful_option:
            pool._commands.pass_by_reference()

    def replace(self, env_id: int, env: Any) -> None:
        """Use `env` as this environment's object from now on. The old one is not closed."""
        self._refuse_if_stateful("an environment can't be replaced")
        self._pool._select([env_id])
        build = Builder(self._pool._group.config.vector_rewards)
        self._worker.envs[env_id].adopt(build(env_id, ByReference(lambda: env), 0))
        self._resume([env_id])

    def position(self) -> Position:
        """Return where the episodes stand, as a value for `go_on_from` that can be pickled."""
        self._refuse_if_stateful("the environments can't be copied")
        everyone, states = self._pool._select(None).env_ids, self._states
        return Position(
            {name: states.table.columns[name].copy() for name in self._pool._schema.state_types()},
            states.table.buffers.observations.read_variable(everyone),
            [history.copy() for history in states.histories],
            dict(states.need_reset),
        )

    def go_on_from(self, position: Position) -> None:
        """Continue another pool's episodes. This one must hold copies of its environments."""
        everyone, states, worker = (
            self._pool._partition.everyone.env_ids,
            self._states,
            self._worker,
        )
        for name, column in position.columns.items():
            states.table.columns[name][:] = column
        for buffers in (states.table.buffers, worker.attachment.out.buffers):
            buffers.observations.write_variable(everyone, position.variable_observations)
        states.histories[:] = position.histories
        for env, history in zip(worker.envs, position.histories, strict=True):
            env.adopt_history(history)
        states.need_reset = dict(position.need_reset)
        self._resume(everyone)

    @property
    def _worker(self) -> Worker:
        inline = self._pool._group.handles[0].worker
        assert isinstance(inline, InlineWorker)
        assert inline.worker is not None
        return inline.worker

    def _resume(self, env_ids: list[int]) -> None:
        """Let these environments step on from their rows, unless they must be reset."""
        attachment = self._worker.attachment
        for env_id in env_ids:
            if env_id not in self._states.need_reset:
                attachment.serial.resume(env_id, lost=False)

    def _refuse_if_stateful(self, refusal: str) -> None:
        """Raise if a journal or spares hold state that the environment objects do not."""
        if self._stateful_option:
            raise TypeError(
                f"{refusal} with the option {self._stateful_option}, which keeps state of its own; "
                "use pool.save and pool.restore, or build without it"
            )
