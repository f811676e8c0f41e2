"""Builds a vector environment from a registered id."""

import dataclasses
import importlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, VectorizeMode, find_highest_version, parse_env_id
from gymnasium.vector import VectorEnv

from stepwell._adapters.gymnasium import AsyncVectorEnv

_Wrapper = Callable[[gymnasium.Env[Any, Any]], gymnasium.Env[Any, Any]]


def make_vec(
    id: str | EnvSpec,
    num_envs: int = 1,
    vectorization_mode: VectorizeMode | str | None = None,
    vector_kwargs: dict[str, Any] | None = None,
    wrappers: Sequence[_Wrapper] | None = None,
    **kwargs: Any,
) -> VectorEnv[Any, Any, Any]:
    """Like `gymnasium.make_vec`, but parallel unless asked otherwise.

    Args:
        id: A registered id, perhaps as `module:id`, or a spec.
        num_envs: How many environments to build.
        vectorization_mode: `"async"`, the default; `"sync"`, which means `workers=0`; or
            `"vector_entry_point"`, the id's own vector environment, left to Gymnasium.
        vector_kwargs: Arguments of `AsyncVectorEnv`, which include the options of `Pool`.
        wrappers: Applied to each environment, in order.
        **kwargs: Passed to `gymnasium.make`.
    """
    spec = id if isinstance(id, EnvSpec) else find_spec(id)
    # The spec of a vector environment records the arguments that built it.
    recorded = dict(spec.kwargs)
    num_envs = recorded.pop("num_envs", num_envs)
    mode = recorded.pop("vectorization_mode", vectorization_mode)
    vector_kwargs = recorded.pop("vector_kwargs", vector_kwargs) or {}
    wrappers = recorded.pop("wrappers", wrappers) or []
    kwargs = recorded | kwargs
    spec = dataclasses.replace(spec, kwargs={})

    mode = VectorizeMode(mode or "async")
    if mode is VectorizeMode.VECTOR_ENTRY_POINT:
        return gymnasium.make_vec(spec, num_envs, mode, vector_kwargs, wrappers, **kwargs)
    options = dict(vector_kwargs)
    if mode is VectorizeMode.SYNC and options.setdefault("workers", 0) != 0:
        raise ValueError(f'mode "sync" means workers=0, but workers={options["workers"]!r}')
    envs = AsyncVectorEnv([partial(_make, spec, wrappers, kwargs)] * num_envs, **options)

    arguments = {"num_envs": num_envs, "vector_kwargs": vector_kwargs, "wrappers": wrappers}
    given = {name: value for name, value in arguments.items() if value and value != 1}
    envs.spec = dataclasses.replace(
        spec, kwargs=kwargs | given | {"vectorization_mode": mode.value}
    )
    return envs


def find_spec(env_id: str) -> EnvSpec:
    """Resolves an id as `gymnasium.make` does."""
    module, _, env_id = env_id.rpartition(":")
    if module:
        importlib.import_module(module)
    namespace, name, version = parse_env_id(env_id)
    if version is None and (latest := find_highest_version(namespace, name)) is not None:
        env_id = f"{env_id}-v{latest}"
    return gymnasium.spec(env_id)


def _make(spec: EnvSpec, wrappers: Sequence[_Wrapper], kwargs: dict[str, Any]) -> Any:
    env = gymnasium.make(spec, **kwargs)
    for wrapper in wrappers:
        env = wrapper(env)
    return env
