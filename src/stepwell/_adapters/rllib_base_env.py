"""A `BaseEnv`, for RLlib's old API stack."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Self, Unpack

from gymnasium import Space
from gymnasium.vector import AutoresetMode
from ray.rllib.env.base_env import ASYNC_RESET_RETURN, BaseEnv

from stepwell import Batch, EnvResult, MultiAgentBatch, Pool, PoolOptions
from stepwell._adapters.env_proxy import OpaqueEnvProxy
from stepwell._adapters.fixed_options import for_trainer
from stepwell._adapters.logs import NotHiding
from stepwell.adapting import EnvFactory, Tree, resolve

LONE_AGENT, ALL, COMMON = "agent0", "__all__", "__common__"

_Nested = dict[int, Any]
"""RLlib's form for values: a dict by environment, of dicts by agent."""


class PoolBaseEnv(BaseEnv):  # type: ignore[misc]
    """An RLlib `BaseEnv` on a pool, whose `poll` returns the environments that are ready first.

    The environments may be single-agent or multi-agent:

        register_env("pooled", lambda config: PoolBaseEnv([make_env] * 8))

    Resets don't block either: their observations come from `poll`. Under `on_failure="restart"`,
    an exception takes the place of a failed environment's observations, as RLlib expects.

    Args:
        env_fns: Functions that each build one environment.
        **options: See `PoolOptions`.
    """

    __module__ = "stepwell.rllib"

    def __init__(self, env_fns: Iterable[EnvFactory], **options: Unpack[PoolOptions]) -> None:
        self._env_fns = list(env_fns)
        self._options = resolve(for_trainer(options, "BaseEnv", AutoresetMode.DISABLED))
        self.num_envs = len(self._env_fns)
        self._unstarted = set(range(self.num_envs))
        self._finished: set[int] = set()
        self._held: dict[int, dict[Any, tuple[Any, bool, bool]]] = defaultdict(dict)
        self._received: dict[int, tuple[EnvResult, bool, bool]] = {}
        self._first_reset: dict[str, Any] = {}
        self._last: tuple[_Nested, ...] = ({}, {}, {}, {}, {})

    @cached_property
    def pool(self) -> Pool:
        """The `Pool` underneath. It starts on first use, as RLlib's driver never steps its copy."""
        return Pool(self._env_fns, **self._options)

    @property
    def observation_space(self) -> Space[Any]:
        """The space of one environment's observations: a `Dict` by agent if it is multi-agent."""
        return self.pool.single_observation_space

    @property
    def action_space(self) -> Space[Any]:
        """The space of one environment's actions: a `Dict` by agent if it is multi-agent."""
        return self.pool.single_action_space

    def get_agent_ids(self) -> set[Any]:
        return set(self._by_agent(self.action_space))

    def reset(self, *, seed: int | None = None, options: Any = None) -> None:
        """Make the next `poll` start every environment afresh. RLlib seeds by calling this."""
        self._first_reset = {"seed": seed, "options": options}
        self._unstarted = set(range(self.num_envs))

    def poll(self) -> tuple[_Nested, ...]:
        """Return the results that are ready, waiting for one environment if any has work.

        They are observations, rewards, terminateds, truncateds, infos and off-policy actions
        (always empty), each by environment and then by agent.
        """
        if self._unstarted:
            self._send_reset(sorted(self._unstarted), **self._first_reset)
        results: tuple[_Nested, ...] = ({}, {}, {}, {}, {})
        if not self._received:
            self._receive(min_envs=1)
        received, self._received = self._received, {}
        for env_id, outcome in received.items():
            for nested, own in zip(results, self._translate(env_id, *outcome), strict=True):
                nested[env_id] = own
        self._last = results
        return *results, {}

    def send_actions(self, action_dict: Mapping[int, Mapping[Any, Any]]) -> None:
        """Start a step of these environments, with actions by environment and then by agent."""
        busy = {*self._finished, *self._received, *self.pool.in_flight}
        # RLlib also lists, with no actions, environments that it has only asked to reset.
        given = {key: own for key, own in action_dict.items() if own or key not in busy}
        for env_id in self._finished.intersection(given):
            raise ValueError(f"environment {env_id} has finished its episode; call try_reset")
        for env_id in self._received.keys() & given:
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
        """Start a reset of one environment with `seed`, or of all as `Pool.reset` seeds them."""
        self._send_reset(self._ids(env_id), seed if env_id is None else [seed], options)
        return ASYNC_RESET_RETURN, ASYNC_RESET_RETURN

    def try_restart(self, env_id: int | None = None) -> None:
        """Replace one environment, or all, with a new instance, and start its reset."""
        self.pool.discard(self._ids(env_id))
        self.pool.rebuild(self._ids(env_id))
        self._send_reset(self._ids(env_id))

    def try_render(self, env_id: int | None = None) -> Any:
        """Return a frame from one environment, by default the first."""
        return self.get_sub_environments()[env_id or 0].render()

    def get_sub_environments(self, as_dict: bool = False) -> Any:
        """Return an `EnvProxy` for each environment, which reaches its attributes and methods."""
        proxies = [
            OpaqueEnvProxy(self.pool, env_id, self._receive) for env_id in range(self.num_envs)
        ]
        return dict(enumerate(proxies)) if as_dict else proxies

    def last(self) -> tuple[_Nested, ...]:
        """Return what the latest `poll` did, without the off-policy actions."""
        return self._last

    def stop(self) -> None:
        """Close the pool, if it was ever started."""
        if "pool" in vars(self):
            self.pool.close()

    close = stop

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        with NotHiding(error):
            self.stop()

    def observation_space_contains(self, x: _Nested) -> bool:
        return self._contains(self.observation_space, x)

    def action_space_contains(self, x: _Nested) -> bool:
        return self._contains(self.action_space, x)

    def observation_space_sample(self, agent_id: Iterable[Any] | None = None) -> _Nested:
        """Return random observations for every environment, for these agents or else all."""
        return self._sample(self.observation_space, agent_id)

    def action_space_sample(self, agent_id: Iterable[Any] | None = None) -> _Nested:
        """Return random actions for every environment, for these agents or else all."""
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
        """Start a reset of these environments, dropping their results that were not polled."""
        self.pool.discard(env_ids)
        self.pool.send_reset(env_ids, seed=seed, options=options)
        self._unstarted.difference_update(env_ids)
        self._finished.difference_update(env_ids)
        for env_id in env_ids:
            self._held.pop(env_id, None)
            self._received.pop(env_id, None)

    def _receive(self, min_envs: int | None = None) -> None:
        """Receive pending results, by default all, and keep them for the next `poll`."""
        if self.pool.in_flight:
            self._keep(self.pool.recv(min_envs))

    def _keep(self, batch: Batch) -> None:
        flags = batch.per_env if isinstance(batch, MultiAgentBatch) else batch
        rows = zip(
            self._split(batch), flags.terminated.tolist(), flags.truncated.tolist(), strict=True
        )
        self._received.update(zip(batch.env_ids.tolist(), rows, strict=True))

    def _go_on_from(self, restored: Batch) -> Any:
        """Have the next `poll` return the observations of the episodes that were restored."""
        self._unstarted = set(self.pool.needs_reset)
        self._finished, self._received = set(), {}
        self._held.clear()
        self._keep(restored)
        for env_id in self._unstarted:
            del self._received[env_id]
        return restored.obs

    def _split(self, batch: Batch) -> Iterable[EnvResult]:
        """Return a result by agent for each row of a batch."""
        if isinstance(batch, MultiAgentBatch):
            return batch.by_env()
        tree = Tree(self.observation_space)
        obs = [tree.row(batch.obs, row) for row in range(len(batch))]
        flags = batch.terminated.tolist(), batch.truncated.tolist()
        rows = zip(obs, batch.rewards, *flags, batch.info_list, strict=True)
        return [EnvResult(*[{LONE_AGENT: value} for value in row]) for row in rows]

    def _translate(self, env_id: int, result: EnvResult, terminated: bool, truncated: bool) -> Any:
        """Return one environment's result as `poll` gives it.

        RLlib reads an agent's reward and flags only beside an observation, or at the episode's end.
        So they are held, and rewards added up, until then.
        """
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
