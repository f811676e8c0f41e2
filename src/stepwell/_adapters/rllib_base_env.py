"""A `BaseEnv`, for RLlib's old API stack."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Self

from gymnasium import Space
from gymnasium.vector import AutoresetMode
from ray.rllib.env.base_env import ASYNC_RESET_RETURN, BaseEnv

from stepwell._adapters.env_proxy import EnvProxy
from stepwell._adapters.fixed_options import for_trainer
from stepwell._pool.batch import Batch
from stepwell._pool.multi_agent_batch import EnvResult, MultiAgentBatch
from stepwell._pool.options import resolve
from stepwell._pool.pool import EnvFactory, Pool
from stepwell._schema.tree import Tree

LONE_AGENT, ALL, COMMON = "agent0", "__all__", "__common__"

_Nested = dict[int, Any]
"""By environment, then by agent."""


class PoolBaseEnv(BaseEnv):  # type: ignore[misc]
    """Steps single-agent or multi-agent environments, and polls whichever are ready first.

    Resets don't block either: their observations come from `poll`. Under `on_failure="restart"`,
    an exception takes the place of a failed environment's observations, as RLlib expects.

    Args:
        env_fns: Functions that each build one environment.
        **options: See `PoolOptions`.
    """

    __module__ = "stepwell.rllib"

    def __init__(self, env_fns: Iterable[EnvFactory], **options: Any) -> None:
        self._env_fns = list(env_fns)
        self._options = resolve(for_trainer(options, "BaseEnv", AutoresetMode.DISABLED))
        self.num_envs = len(self._env_fns)
        self._unstarted = set(range(self.num_envs))
        self._finished: set[int] = set()
        self._held: dict[int, dict[Any, tuple[Any, bool, bool]]] = defaultdict(dict)
        self._landed: dict[int, tuple[EnvResult, bool, bool]] = {}
        self._first_reset: dict[str, Any] = {}
        self._last: tuple[_Nested, ...] = ({}, {}, {}, {}, {})

    @cached_property
    def pool(self) -> Pool:
        """Starts on first use, since RLlib's driver builds a copy that it never steps."""
        return Pool(self._env_fns, **self._options)

    @property
    def observation_space(self) -> Space[Any]:
        """That of one environment: a `Dict` by agent if it has several."""
        return self.pool.single_observation_space

    @property
    def action_space(self) -> Space[Any]:
        return self.pool.single_action_space

    def get_agent_ids(self) -> set[Any]:
        return set(self._by_agent(self.action_space))

    def reset(self, *, seed: int | None = None, options: Any = None) -> None:
        """Makes the next `poll` start every environment afresh. RLlib seeds by calling this."""
        self._first_reset = {"seed": seed, "options": options}
        self._unstarted = set(range(self.num_envs))

    def poll(self) -> tuple[_Nested, ...]:
        """Waits for at least one environment, unless none has been given work."""
        if self._unstarted:
            self._send_reset(sorted(self._unstarted), **self._first_reset)
        results: tuple[_Nested, ...] = ({}, {}, {}, {}, {})
        if not self._landed:
            self._land(min_envs=1)
        landed, self._landed = self._landed, {}
        for env_id, outcome in landed.items():
            for nested, own in zip(results, self._release(env_id, *outcome), strict=True):
                nested[env_id] = own
        self._last = results
        return *results, {}

    def send_actions(self, action_dict: Mapping[int, Mapping[Any, Any]]) -> None:
        busy = {*self._finished, *self._landed, *self.pool.in_flight}
        # RLlib also lists, with no actions, environments that it has only asked to reset.
        given = {key: own for key, own in action_dict.items() if own or key not in busy}
        for env_id in self._finished.intersection(given):
            raise ValueError(f"environment {env_id} has finished its episode; call try_reset")
        for env_id in self._landed.keys() & given:
            raise ValueError(f"environment {env_id} has results that have not been polled")
        if not given:
            return
        if self.pool.possible_agents is not None:
            self.pool.send(list(given.values()), list(given))
            return
        for env_id, own in given.items():
            if list(own) != [LONE_AGENT]:
                raise ValueError(f"environment {env_id} needs an action for {LONE_AGENT!r}: {own}")
        actions = Tree(self.action_space).stack([own[LONE_AGENT] for own in given.values()])
        self.pool.send(actions, list(given))

    def try_reset(
        self, env_id: int | None = None, *, seed: int | None = None, options: Any = None
    ) -> tuple[str, str]:
        """Resets one environment with `seed`, or all of them as `Pool.reset` would."""
        self._send_reset(self._ids(env_id), seed if env_id is None else [seed], options)
        return ASYNC_RESET_RETURN, ASYNC_RESET_RETURN

    def try_restart(self, env_id: int | None = None) -> None:
        self.pool.discard(self._ids(env_id))
        self.pool.rebuild(self._ids(env_id))
        self._send_reset(self._ids(env_id))

    def try_render(self, env_id: int | None = None) -> Any:
        """Renders one environment, by default the first."""
        return self.get_sub_environments()[env_id or 0].render()

    def get_sub_environments(self, as_dict: bool = False) -> Any:
        """Stand-ins, through which the environments' attributes and methods can be used."""
        proxies = [EnvProxy(self.pool, env_id, self._land) for env_id in range(self.num_envs)]
        return dict(enumerate(proxies)) if as_dict else proxies

    def last(self) -> tuple[_Nested, ...]:
        return self._last

    def stop(self) -> None:
        if "pool" in vars(self):
            self.pool.close()

    close = stop

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def observation_space_contains(self, x: _Nested) -> bool:
        return self._contains(self.observation_space, x)

    def action_space_contains(self, x: _Nested) -> bool:
        return self._contains(self.action_space, x)

    def observation_space_sample(self, agent_id: Iterable[Any] | None = None) -> _Nested:
        """For every environment, and for these agents or else all."""
        return self._sample(self.observation_space, agent_id)

    def action_space_sample(self, agent_id: Iterable[Any] | None = None) -> _Nested:
        """For every environment, and for these agents or else all."""
        return self._sample(self.action_space, agent_id)

    def _ids(self, env_id: int | None) -> list[int]:
        return list(range(self.num_envs)) if env_id is None else [env_id]

    def _by_agent(self, space: Any) -> Mapping[Any, Space[Any]]:
        agents = self.pool.possible_agents
        return {LONE_AGENT: space} if agents is None else {agent: space[agent] for agent in agents}

    def _contains(self, space: Space[Any], nested: Any) -> bool:
        spaces = self._by_agent(space)
        return isinstance(nested, Mapping) and all(
            env_id in range(self.num_envs)
            and isinstance(own, Mapping)
            and all(agent in spaces and value in spaces[agent] for agent, value in own.items())
            for env_id, own in nested.items()
        )

    def _sample(self, space: Space[Any], agents: Iterable[Any] | None) -> _Nested:
        spaces = self._by_agent(space)
        wanted = list(spaces if agents is None else [agents] if isinstance(agents, str) else agents)
        return {key: {agent: spaces[agent].sample() for agent in wanted} for key in self._ids(None)}

    def _send_reset(self, env_ids: list[int], seed: Any = None, options: Any = None) -> None:
        self.pool.discard(env_ids)
        self.pool.send_reset(env_ids, seed=seed, options=options)
        self._unstarted.difference_update(env_ids)
        self._finished.difference_update(env_ids)
        for env_id in env_ids:
            self._held.pop(env_id, None)
            self._landed.pop(env_id, None)

    def _land(self, min_envs: int | None = None) -> None:
        if self.pool.in_flight:
            batch = self.pool.recv(min_envs)
            flags = batch.per_env if isinstance(batch, MultiAgentBatch) else batch
            rows = zip(
                self._split(batch), flags.terminated.tolist(), flags.truncated.tolist(), strict=True
            )
            self._landed.update(zip(batch.env_ids.tolist(), rows, strict=True))

    def _split(self, batch: Batch) -> Iterable[EnvResult]:
        if isinstance(batch, MultiAgentBatch):
            return batch.by_env()
        tree = Tree(self.observation_space)
        obs = [tree.row(batch.obs, row) for row in range(len(batch))]
        flags = batch.terminated.tolist(), batch.truncated.tolist()
        rows = zip(obs, batch.rewards, *flags, batch.info_list, strict=True)
        return [EnvResult(*[{LONE_AGENT: value} for value in row]) for row in rows]

    def _release(self, env_id: int, result: EnvResult, terminated: bool, truncated: bool) -> Any:
        """RLlib reads an agent's reward and flags only beside an observation, or at the end."""
        held = self._held[env_id]
        for agent, reward in result.rewards.items():
            earlier = held.get(agent, (0, False, False))
            flags = earlier[1] or result.terminated[agent], earlier[2] or result.truncated[agent]
            held[agent] = earlier[0] + reward, *flags
        due = {a: held.pop(a) for a in list(held) if a in result.obs or terminated or truncated}
        infos = {agent: result.infos[agent] for agent in result.obs}
        if common := {key: own for key, own in result.infos.items() if key not in result.rewards}:
            infos[COMMON] = common.pop(COMMON, {}) | common
        obs: Any = result.obs
        if terminated or truncated:
            self._finished.add(env_id)
            if cause := (infos.get(COMMON) or infos.get(LONE_AGENT) or {}).get("env_failure"):
                obs, terminated = RuntimeError(f"environment {env_id} failed: {cause}"), True
        rewards, ends, cuts = ({agent: own[at] for agent, own in due.items()} for at in range(3))
        return obs, rewards, {**ends, ALL: terminated}, {**cuts, ALL: truncated}, infos
