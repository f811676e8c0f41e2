"""A drop-in replacement for RockRL's `VectorizedEnv`."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

from stepwell import Pool
from stepwell.adapting import (
    EnvProxy,
    OnePerEnv,
    ResetOptions,
    Seed,
    Tree,
    for_trainer,
)


class VectorizedEnv:
    """Replaces RockRL's class. It builds each environment with `env_object(**kwargs)`.

    Nothing is reset automatically, so reset each environment when its episode ends:

        env = VectorizedEnv(gymnasium.make, num_envs=4, id="CartPole-v1")
        states, infos = env.reset()
        states, rewards, terminated, truncated, infos = env.step(actions)
        for index in np.flatnonzero(terminated | truncated):
            states[index], _ = env.reset(index)

    Args:
        env_object: Builds an environment, which need not be a `gymnasium.Env`.
        num_envs: How many to build.
        pool_options: See `PoolOptions`.
        **kwargs: Passed to `env_object`.

    Attributes:
        observation_space: The space of one environment's observations. So too `action_space`.
        envs: A stand-in for each environment, through which its attributes can be used.
        pool: The `Pool` underneath.
    """

    __module__ = "stepwell.rockrl"

    def __init__(
        self,
        env_object: Callable[..., Any],
        num_envs: int = 2,
        pool_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        given = {"lenient": True, **(pool_options or {})}
        options = for_trainer(given, "RockRL", AutoresetMode.DISABLED)
        self.pool = pool = Pool([partial(_make, env_object, kwargs)] * num_envs, **options)
        self.num_envs = num_envs
        self.envs = [EnvProxy(pool, env_id) for env_id in range(num_envs)]
        self.env = self.envs[0]
        self.action_space = pool.single_action_space
        self.observation_space = getattr(self.env, "example_state", pool.single_observation_space)
        self._max_episode_steps = getattr(self.env, "_max_episode_steps", None)
        self._observations = Tree(pool.single_observation_space)
        self._actions = Tree(self.action_space)

    def reset(
        self, index: int | None = None, *, seed: Seed = None, options: ResetOptions = None
    ) -> tuple[Any, Any]:
        """Reset all environments and return their states and infos, or only the one at `index`.

        An int seed gives environment `i` the seed `seed + i`, also when it is reset alone.
        """
        batch = self.pool.reset(self._ids(index), seed=seed, options=options)
        if index is None:
            return batch.obs, batch.info_list
        return self._observations.row(batch.obs, 0), batch.info_list[0]

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, list[dict[Any, Any]]]:
        """Step each environment, and return `states, rewards, terminated, truncated, infos`."""
        batch = self.pool.step(actions if self._actions.is_flat else OnePerEnv(actions))
        return batch.obs, batch.rewards, batch.terminated, batch.truncated, batch.info_list

    def render(self, index: int | None = None) -> Any:
        """Return all frames, or the one at `index`. An environment that gives none gives `[]`."""
        frames: list[Any] = [
            [] if frame is None else frame for frame in self.pool.render(self._ids(index))
        ]
        return frames if index is None else frames[0]

    def close(self) -> None:
        self.pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.pool.__exit__(*exception)

    def _ids(self, index: int | None) -> list[int] | None:
        if index is None:
            return None
        return [index + self.num_envs if -self.num_envs <= index < 0 else index]


def _make(env_object: Callable[..., Any], kwargs: dict[str, Any]) -> gymnasium.Env[Any, Any]:
    env = env_object(**kwargs)
    return env if isinstance(env, gymnasium.Env) else _PlainObject(env)


class _PlainObject(gymnasium.Env[Any, Any]):
    """Makes a `gymnasium.Env` of an object like RockRL's `CustomEnv`.

    Its observation space may be an example array, and its `reset` may take no seed.
    """

    def __init__(self, env: Any) -> None:
        self._env = env
        self.action_space = env.action_space
        self.observation_space = space = env.observation_space
        if isinstance(space, np.ndarray):
            self.example_state = space
            self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, space.shape, np.float64)
        parameters = inspect.signature(env.reset).parameters.values()
        self._takes_seed = any(p.name == "seed" or p.kind is p.VAR_KEYWORD for p in parameters)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None and not self._takes_seed:
            inner = getattr(self._env, "env", None)
            if not isinstance(inner, gymnasium.Env):
                raise TypeError(f"{type(self._env).__name__}.reset takes no seed")
            inner.np_random, seed = np.random.default_rng(seed), None
        given = {"seed": seed, "options": options}
        return self._env.reset(**{name: own for name, own in given.items() if own is not None})

    def step(self, action: Any) -> Any:
        return self._env.step(action)

    def render(self) -> Any:
        return self._env.render()

    def close(self) -> None:
        if hasattr(self._env, "close"):
            self._env.close()

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self._env if hasattr(self._env, name) else self, name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        setattr(self._env, name, value)
        return True
