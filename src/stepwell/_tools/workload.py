"""Describes what every contender steps: the same environments with the same actions."""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import gymnasium
import numpy as np
from gymnasium.vector.utils import batch_space, iterate

import stepwell
from stepwell._worker.envs.agents import (
    find_agent_spaces,
    is_multi_agent,
    is_pettingzoo,
    is_turn_based,
)
from stepwell._worker.envs.blocking import blocking, has_own_event_loop
from stepwell._worker.envs.parallel_agents import ALL

# Enough to look random, yet few enough that fetching an action does not miss the cache.
SAMPLED_ACTIONS = 8192
MIN_BATCHES = 16
RESET_RESULTS = "obs", "info"
STEP_RESULTS = "obs", "reward", "terminated", "truncated", "info"


class UnsuitableError(TypeError):
    """What a factory returned is nothing that the tools can step."""


@dataclass(frozen=True)
class Workload:
    """`num_envs` copies of one environment, and batches of random actions to cycle through.

    `env_id` and `env_kwargs` serve the peers that bring their own code for a registered id.
    """

    make_env: Callable[[], gymnasium.Env[Any, Any]]
    num_envs: int
    observation_space: gymnasium.Space[Any]
    single_action_space: gymnasium.Space[Any]
    batched_action_space: gymnasium.Space[Any]
    action_batches: list[Any]
    vector_rewards: bool
    multi_agent: bool = False
    is_async: bool = False
    env_id: str | None = None
    env_kwargs: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def probe(
        cls,
        make_env: Callable[[], gymnasium.Env[Any, Any]],
        num_envs: int,
        *,
        env_id: str | None = None,
        env_kwargs: Mapping[str, Any] | None = None,
    ) -> Self:
        """Build and step one environment, to learn its spaces and the kind of its rewards."""
        env = blocking(make_env)
        if not (hasattr(env, "step") and hasattr(env, "close")):
            kind = type(env).__name__
            raise UnsuitableError(f"the factory returned a {kind}, not a gymnasium.Env")
        with closing(env):
            if isinstance(env, gymnasium.vector.VectorEnv):
                raise UnsuitableError("the factory returned a vector env; name a single one")
            if is_turn_based(env):
                raise UnsuitableError("it is turn-based, and random actions are no legal moves")
            multi_agent = is_multi_agent(env)
            owner: Any = find_agent_spaces(env, vector_rewards=False) if multi_agent else env
            if owner is None:
                raise UnsuitableError("random actions can't be drawn without possible_agents")
            for name in ("observation_space", "action_space"):
                if not isinstance(getattr(owner, name, None), gymnasium.Space):
                    raise UnsuitableError(f"its {name} is missing, or is not of gymnasium.spaces")
            observation_space = owner.observation_space
            action_space, batches = _sample(owner.action_space, num_envs)
            obs, _ = _results(env.reset(), "reset", RESET_RESULTS)
            action = next(iterate(action_space, batches[0]))
            stepped = env.step({a: action[a] for a in obs} if multi_agent else action)
            _, reward, *_ = _results(stepped, "step", STEP_RESULTS)
            if multi_agent:
                reward = next(iter(reward.values()), 0)
        return cls(
            make_env=make_env,
            num_envs=num_envs,
            observation_space=observation_space,
            single_action_space=owner.action_space,
            batched_action_space=action_space,
            action_batches=batches,
            vector_rewards=np.size(reward) > 1,
            multi_agent=multi_agent,
            is_async=has_own_event_loop(env),
            env_id=env_id,
            env_kwargs=env_kwargs or {},
        )

    def wrapped(self, build: Callable[..., Any], *arguments: Any) -> Self:
        """Return a copy whose environments are built by `build(make_env, *arguments)`."""
        return replace(self, make_env=partial(build, self.make_env, *arguments))

    def resized(self, num_envs: int) -> Self:
        """Return a copy with another number of environments, and actions for them."""
        space, batches = _sample(self.single_action_space, num_envs)
        return replace(self, num_envs=num_envs, batched_action_space=space, action_batches=batches)

    @property
    def adapter(self) -> Any:
        """The class of Stepwell's vector environments that can step this workload."""
        return stepwell.MultiAgentVectorEnv if self.multi_agent else stepwell.AsyncVectorEnv

    @property
    def env_fns(self) -> list[Callable[[], gymnasium.Env[Any, Any]]]:
        """A factory for each environment, which gives an async one plain, blocking methods."""
        return [partial(blocking, self.make_env)] * self.num_envs

    def action_lists(self, block: slice = slice(None)) -> list[list[Any]]:
        """Return the batches split as a vector env splits them, keeping NumPy scalars."""
        space = self.batched_action_space
        return [list(iterate(space, batch))[block] for batch in self.action_batches]

    def make_plain(self) -> Any:
        """Build an environment for a bare loop, whose `step` returns flags for the whole of it."""
        env = blocking(self.make_env)
        return AsOne(env) if self.multi_agent else env


def _results(returned: Any, call: str, names: tuple[str, ...]) -> Any:
    """Return what a call returned, or raise `UnsuitableError` if it lacks these parts."""
    if not (isinstance(returned, tuple | list) and len(returned) == len(names)):
        raise UnsuitableError(f"its {call} must return ({', '.join(names)}), as in Gymnasium")
    return returned


def _sample(single: gymnasium.Space[Any], num_envs: int) -> tuple[gymnasium.Space[Any], list[Any]]:
    space = batch_space(single, num_envs)
    space.seed(0)
    return space, [space.sample() for _ in range(max(MIN_BATCHES, SAMPLED_ACTIONS // num_envs))]


class AsOne:
    """Steps a multi-agent environment like a single-agent one, with the least work possible."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self._pettingzoo = is_pettingzoo(env)
        self.close = env.close

    def reset(self, seed: int | None = None) -> tuple[Any, Any]:
        self._acting, infos = self._env.reset(seed=seed)
        return self._acting, infos

    def step(self, actions: dict[Any, Any]) -> tuple[Any, Any, bool, bool, Any]:
        obs, rewards, terminated, truncated, infos = self._env.step(
            {agent: actions[agent] for agent in self._acting}
        )
        if self._pettingzoo:
            self._acting = self._env.agents
            return obs, rewards, not self._acting, False, infos
        self._acting = [a for a in obs if not (terminated.get(a) or truncated.get(a))]
        return obs, rewards, terminated[ALL], truncated.get(ALL), infos
