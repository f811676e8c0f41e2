"""What a rollout does at every step, besides acting.

They are in C because NumPy's code, though fast, would push the environment's out of the caches.
"""

from collections import OrderedDict
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np

from stepwell._training.kernels.network import Floats

IMMUTABLE = frozenset({type(None), *np.ScalarType} - {memoryview, np.void, np.object_})


def store_step(step: int, /, *columns_and_values: Any) -> None:
    """Write each value to its column's row `step`, in that row's shape. A column may be a dict."""
    for at in range(0, len(columns_and_values), 2):
        column, value = columns_and_values[at : at + 2]
        if isinstance(column, dict):
            for key in column:
                store_step(step, column[key], value[key])
        elif getattr(value, "ndim", None) == column.ndim - 1:
            column[step] = value
        else:
            column[step] = np.asarray(value).reshape(column.shape[1:])


def step_each(dummy: Any, copy: Callable[[Any], Any], /) -> tuple[Any, Any, Any, list[Any]]:
    """Do as `DummyVecEnv.step_wait`, for arrays of numbers or a `Dict`. `copy` is `copy_of`."""
    rewards, infos, observations = dummy.buf_rews, dummy.buf_infos, dummy.buf_obs
    for row in range(len(infos)):
        env = dummy.envs[row]
        obs, rewards[row], terminated, truncated, infos[row] = env.step(dummy.actions[row])
        dummy.buf_dones[row] = done = terminated or truncated
        infos[row]["TimeLimit.truncated"] = truncated and not terminated
        if done:
            infos[row]["terminal_observation"] = obs
            obs, dummy.reset_infos[row] = env.reset()
        for key, array in observations.items():
            array[row] = obs if key is None else obs[key]
    obs = observations[None].copy() if None in observations else copy(observations)
    return obs, rewards.copy(), dummy.buf_dones.copy(), list(map(copy, infos))


def copy_of(value: Any, depth: int = 0) -> Any:
    """Do as `deepcopy`, but quickly for what observations and infos usually hold."""
    if type(value) in (dict, OrderedDict) and depth < 3:  # A deeper one may hold itself.
        copy = value.copy()
        for key, item in value.items():
            if type(item) not in IMMUTABLE:
                copy[key] = copy_of(item, depth + 1)
        return copy
    is_plain_array = type(value) is np.ndarray and not value.dtype.hasobject
    return value.copy("K") if is_plain_array else deepcopy(value)


def has_nan(values: Floats, /) -> bool:
    return bool(np.isnan(values).any())


def clipped(actions: Floats, low: Floats, high: Floats, /) -> Any:
    """Do as `np.clip`, for a batch of actions and the bounds of one."""
    return np.minimum(np.maximum(actions, low), high)
