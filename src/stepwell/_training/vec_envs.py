"""Steps SB3's `DummyVecEnv` and `VecNormalize` to the same effect, in a tenth of their time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper, VecNormalize

from stepwell._training import kernels
from stepwell._training.kernels.steps import copy_of
from stepwell._training.known import changed_method

NORMALIZING = "step_wait", "normalize_obs", "_normalize_obs", "normalize_reward", "_update_reward"

_LEARNING = "update", "update_from_moments"
_OF_NUMBERS = spaces.Box, spaces.Dict, spaces.Discrete, spaces.MultiBinary, spaces.MultiDiscrete
_ZERO = np.zeros(())


class Replacements:
    """Methods that some objects have in place of their own, between `put_in` and `take_out`.

    They are attributes of the objects, and so also serve beneath wrappers that are unknown.
    """

    def __init__(self) -> None:
        self._each: list[tuple[dict[str, Any], str, _Replacement]] = []

    def __enter__(self) -> None:
        self.put_in()

    def __exit__(self, *error: object) -> None:
        self.take_out()

    def add(self, layer: Any, name: str, function: Callable[..., Any], *arguments: Any) -> None:
        """Have `function(layer, *arguments)` serve as the method `name`."""
        replacement = _Replacement(function, layer, *arguments)
        replacement.name = name
        self._each.append((vars(layer), name, replacement))

    def put_in(self) -> None:
        for namespace, name, replacement in self._each:
            namespace.setdefault(name, replacement)

    def take_out(self) -> None:
        for namespace, name, replacement in self._each:
            if namespace.get(name) is replacement:
                del namespace[name]


class _Replacement(partial[Any]):
    name: str

    def __reduce__(self) -> Any:
        """Pickle as the object's own method, since a signal handler may save a `VecNormalize`."""
        layer = self.args[0]
        return partial, (getattr(type(layer), self.name), layer)


def layers_of(env: Any) -> list[Any]:
    """Return a vec env's layers, from the innermost out."""
    layers = [env]
    while isinstance(env, VecEnvWrapper):
        layers.insert(0, env := env.venv)
    return layers


def our_vec_env() -> Any:
    """Return `stepwell.sb3.SubprocVecEnv`, whose module imports this one."""
    from stepwell.sb3 import SubprocVecEnv

    return SubprocVecEnv


def is_in_workers(base: Any) -> bool:
    return (
        "pool" in vars(base)
        and isinstance(base, our_vec_env())
        and base.pool.options["workers"] != 0
    )


def faster_steps(layers: list[Any], learners: dict[int, Any] | None = None) -> Replacements:
    """Return a faster `step_wait` for each layer that is known.

    `learners` has, by the id of a normaliser, statistics that are to learn in place of its own.
    """
    found = Replacements()
    for layer in layers:
        kinds = type(layer).__mro__  # Unlike `isinstance`, this leaves registered classes out.
        if DummyVecEnv in kinds and isinstance(layer.observation_space, _OF_NUMBERS):
            if not changed_method(layer, DummyVecEnv, ("step_wait", "_save_obs", "_obs_from_buf")):
                found.add(layer, "step_wait", kernels.step_each, copy_of)
        elif VecNormalize in kinds and not changed_method(layer, VecNormalize, NORMALIZING):
            found.add(layer, "step_wait", _step_normalized, (learners or {}).get(id(layer)))
    return found


def by_key(statistics: Any) -> dict[Any, Any]:
    """Return what is either a dict or one object for the whole observation, as a dict."""
    return statistics if isinstance(statistics, dict) else {None: statistics}


def _step_normalized(layer: Any, learner: Any) -> Any:
    obs, rewards, dones, infos = layer.venv.step_wait()
    layer.old_obs, layer.old_reward = obs, rewards
    if layer.training:
        if layer.norm_obs:
            for key, statistics in by_key(learner or layer.obs_rms).items():
                _learn(statistics, obs if key is None else obs[key])
        layer.returns = layer.returns * layer.gamma + rewards
        _learn(layer.ret_rms, layer.returns)
    obs = _normalized(layer, obs)
    if layer.norm_reward:
        variance = layer.ret_rms.var
        rewards = kernels.normalized(rewards, _ZERO, variance, layer.epsilon, layer.clip_reward)
    else:
        rewards = rewards.astype(np.float32)
    if any(dones.tolist()):
        for row in np.flatnonzero(dones).tolist():
            if "terminal_observation" in (info := infos[row]):
                info["terminal_observation"] = _normalized(layer, info["terminal_observation"])
        layer.returns[dones] = 0
    return obs, rewards, dones, infos


def _learn(statistics: Any, batch: Any) -> None:
    is_plain = type(statistics) is RunningMeanStd
    if is_plain and not changed_method(statistics, RunningMeanStd, _LEARNING):
        moments = kernels.merged_moments(batch, statistics.mean, statistics.var, statistics.count)
        statistics.mean, statistics.var = moments
        statistics.count += len(batch)
    else:
        statistics.update(batch)


def _normalized(layer: Any, obs: Any) -> Any:
    if not layer.norm_obs:
        return copy_of(obs)
    held = layer.obs_rms
    if isinstance(held, dict):
        shown = copy_of(obs)
        for key in layer.norm_obs_keys:
            shown[key] = _scaled(layer, obs[key], held[key])
        return shown
    return _scaled(layer, obs, held)


def _scaled(layer: Any, obs: Any, statistics: Any) -> Any:
    return kernels.normalized(obs, statistics.mean, statistics.var, layer.epsilon, layer.clip_obs)
