"""A pool that plays given episodes to their ends, without waiting for any one command."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any, NamedTuple, Unpack

from stepwell._backends.handle import Future
from stepwell._backends.subworkers.labels import call_policy
from stepwell._buffers.tree import Tree
from stepwell._envs.whole_games import NEW_LIFE
from stepwell._pool.batch import PlacedOverflow
from stepwell._pool.failure_log import FailureLog
from stepwell._pool.options import PoolOptions
from stepwell._pool.pool import EnvFactory, Pool
from stepwell._pool.rollouts.sources import policy_sources
from stepwell._protocol.commands import Play, PolicySource, Reset
from stepwell._protocol.replies import Played
from stepwell._rollouts.chunks import Chunks
from stepwell._rollouts.success import success_in


class Progress(NamedTuple):
    """What one command did to one environment's episode."""

    env_id: int
    success: bool | None = None
    last_info: dict[Any, Any] | None = None
    """If the episode has ended, its last info, with its totals under `"episode"`."""
    is_lost: bool = False
    is_at_start: bool = True
    """Whether its observation is the first of the episode, or of a life."""


class EpisodePool(Pool):
    """Starts commands without waiting, and says what each has done once it is over.

    Each `start_` method returns a future for each worker. The pool needs `record_episodes`, and
    no autoreset.
    """

    def __init__(self, env_fns: Iterable[EnvFactory], **options: Unpack[PoolOptions]) -> None:
        super().__init__(env_fns, **options)
        self._actions = Tree(self._schema.action_space)
        self._source: PolicySource | None = None
        self._has_policy: set[int] = set()
        """The workers that have been given the policy, as far as is known."""

    @property
    def blocks(self) -> list[range]:
        """The environments that are ready together: those of each worker or subworker."""
        return self._partition.blocks

    @property
    def failures(self) -> FailureLog:
        return self._group.failures

    def awaiting_reset(self, env_ids: Iterable[int]) -> list[int]:
        """Return those of these environments that can't be stepped."""
        return [env_id for env_id in env_ids if env_id in self._states.need_reset]

    def start_resets(
        self, env_ids: list[int], seeds: list[int], options: list[Any]
    ) -> list[Future]:
        with self._guard:
            return self._start(self._commands.reset(self._select(env_ids), seeds, options))

    def start_step(self, env_ids: list[int], actions: Any) -> list[Future]:
        with self._guard:
            return self._start(self._step_futures(self._select(env_ids), actions))

    def start_chunks(self, env_ids: list[int], actions: Any) -> list[Future]:
        """Have each environment take its chunk of actions, or as many as its episode lasts."""
        with self._guard:
            chunks, wrap = (
                Chunks.checked(actions, self._actions, len(env_ids)),
                self._group.backend.wrap,
            )
            parts = self._select(env_ids).parts
            return self._start_each(
                parts, [Play(it.rows, wrap(chunks.of(it.positions))) for it in parts]
            )

    def start_policy(
        self, env_ids: list[int], policy: Callable[..., Any], is_chunked: bool
    ) -> list[Future]:
        """Have each worker follow its own copy of the policy, until one of its episodes ends."""
        with self._guard:
            if self._source is None:
                policy = partial(call_policy, policy) if self._group.subworkers else policy
                travels, first = self.options["workers"] != 0, self._select([0])
                (self._source,) = policy_sources(
                    policy, 1, first, None, None, self._agents, travels
                )
            parts, commands = self._select(env_ids).parts, []
            for part in parts:
                source = replace(self._source, env_ids=part.env_ids)
                needs_it = part.worker not in self._has_policy
                commands.append(Play(part.rows, None, source if needs_it else None, is_chunked))
            return self._start_each(parts, commands)

    def wait_until(self, satisfied: Callable[[], bool], seconds: float = math.inf) -> None:
        """Take replies until `satisfied()`, or for at most this long."""
        deadline = monotonic() + seconds
        with self._guard:
            # Ends just before the group's timeout, since a signal handler may raise that error too.
            self._group.wait_until(lambda: satisfied() or monotonic() >= deadline, seconds)

    def progress(self, future: Future) -> list[Progress]:
        """Return what a command that succeeded did for each of its environments."""
        env_ids, result = future.part.env_ids, future.result
        if isinstance(future.command, Reset):
            # After failures, the policy goes on with another seed, which is another episode.
            unseeded = self._states.table.episodes
            return [Progress(it, is_lost=bool(unseeded[it])) for it in env_ids]
        if isinstance(result, Played):
            buffers = self._states.table.buffers
            buffers.observations.write_variable(env_ids, result.variable_observations)
            starts = buffers.episode_start[env_ids].tolist()
            (self._has_policy.add if result.has_policy else self._has_policy.discard)(
                future.part.worker
            )
            successes, last_infos = result.successes, result.last_infos
        else:
            overflows: list[PlacedOverflow] = [(range(len(env_ids)), result)] if result else []
            batch = self._batch(self._partition.select(env_ids), overflows)
            infos = getattr(batch, "per_env", batch).info_list
            successes, starts = list(map(success_in, infos)), [NEW_LIFE in it for it in infos]
            last_infos = [
                info if ended else None for info, ended in zip(infos, batch.ended, strict=True)
            ]
        return [
            Progress(env_id, success, info, info is not None and "env_failure" in info, start)
            for env_id, success, info, start in zip(
                env_ids, successes, last_infos, starts, strict=True
            )
        ]

    def _start_each(self, parts: Sequence[Any], commands: list[Play]) -> list[Future]:
        encode, each = self._group.backend.encode, zip(parts, commands, strict=True)
        return self._start([Future(part, command, encode(command)) for part, command in each])

    def _start(self, futures: list[Future]) -> list[Future]:
        self._group.submit(futures)
        return futures
