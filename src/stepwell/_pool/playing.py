"""Makes the commands of `Pool.send_play`, and says what each has done."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from stepwell._backends.handle import Future
from stepwell._backends.subworkers.labels import call_policy
from stepwell._buffers.agents import Agents
from stepwell._buffers.tree import Tree
from stepwell._pool.batch import Batch
from stepwell._pool.partition import EnvSubset
from stepwell._pool.rollouts.sources import policy_sources
from stepwell._pool.worker_group import WorkerGroup
from stepwell._protocol.commands import PolicySource, Run
from stepwell._protocol.replies import Played
from stepwell._worker.rollouts.chunks import Chunks
from stepwell._worker.rollouts.outcomes import NEW_LIFE
from stepwell._worker.rollouts.success import success_in


class Progress(NamedTuple):
    """Says what one `Pool.send_play` did to one environment's episode.

    Attributes:
        env_id: The environment.
        success: Whether any step's info had a true `is_success` or `success`. `None` if none said.
        last_info: The episode's last info, or `None` if it goes on. It has the key `env_failure`
            if a failure ended the episode.
        is_at_start: What a policy is next to get as `episode_start`.
    """

    env_id: int
    success: bool | None
    last_info: dict[Any, Any] | None
    is_at_start: bool


class Plays:
    """Keeps a pool's one policy for `send_play`, and which workers have it.

    Attributes:
        has_played: Whether there has been such a run, whose steps the journal lacks unless the
            pool writes failure files.
    """

    def __init__(self, group: WorkerGroup, actions: Tree, agents: Agents | None) -> None:
        self.has_played = False
        self._group, self._actions, self._agents = group, actions, agents
        self._policy: Callable[..., Any] | None = None
        self._source: PolicySource | None = None
        self._has_policy: set[int] = set()

    def futures(self, subset: EnvSubset, source: Any, is_chunked: bool) -> list[Future]:
        """Return the commands that follow a policy, or else take chunks of actions."""
        group, backend = self._group, self._group.backend
        if group.config.failure_policy.on_failure == "replay":
            raise ValueError('on_failure="replay" can\'t repeat such steps; use "restart"')
        group.states.check_steppable(subset.env_ids, group.being_reset)
        if callable(source):
            own, commands = self._source_of(source), []
            for part in subset.parts:
                needs_it = part.worker not in self._has_policy
                given = replace(own, env_ids=part.env_ids) if needs_it else None
                commands.append(Run(part.rows, given, is_chunked=is_chunked))
        else:
            chunks = Chunks.checked(source, self._actions, len(subset.env_ids))
            commands = [Run(it.rows, backend.wrap(chunks.of(it.positions))) for it in subset.parts]
        self.has_played = True
        each = zip(subset.parts, commands, strict=True)
        return [Future(part, command, backend.encode(command)) for part, command in each]

    def progress(self, future: Future) -> list[Progress]:
        """Take in the result of one of those commands."""
        played: Played = future.result
        env_ids, buffers = future.part.env_ids, self._group.states.table.buffers
        buffers.observations.write_variable(env_ids, played.variable_observations)
        note = self._has_policy.add if played.has_policy else self._has_policy.discard
        note(future.part.worker)
        starts = buffers.episode_start[env_ids].tolist()
        return list(map(Progress, env_ids, played.successes, played.last_infos, starts))

    def _source_of(self, policy: Callable[..., Any]) -> PolicySource:
        if self._source is None:
            own = partial(call_policy, policy) if self._group.subworkers else policy
            first = self._group.partition.select([0])
            sources = policy_sources(
                own,
                1,
                first,
                None,
                None,
                self._agents,
                self._group.has_workers,
                bool(self._group.subworkers),
            )
            self._policy, self._source = policy, sources[0]
        elif policy is not self._policy and policy != self._policy:
            raise ValueError("the workers keep the first policy that send_play was given")
        return self._source


def progress_of(batch: Batch) -> list[Progress]:
    """Return what a single step did."""
    infos = getattr(batch, "per_env", batch).info_list
    return [
        Progress(env_id, success_in(info), info if ended else None, NEW_LIFE in info)
        for env_id, info, ended in zip(batch.env_ids.tolist(), infos, batch.ended, strict=True)
    ]
