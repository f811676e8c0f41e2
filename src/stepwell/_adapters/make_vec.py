"""Builds a vector environment from a registered id."""

import dataclasses
import importlib
import inspect
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, VectorizeMode, find_highest_version, parse_env_id
from gymnasium.vector import VectorEnv

from stepwell import PoolOptions
from stepwell._adapters.gymnasium import AsyncVectorEnv
from stepwell._adapters.shared_objects import must_stay_in_caller, named, parts_of
from stepwell._adapters.sync import SyncVectorEnv
from stepwell.adapting import copy_value, error_of

_Wrapper = Callable[[gymnasium.Env[Any, Any]], gymnasium.Env[Any, Any]]

_VECTOR_KWARGS = {*PoolOptions.__annotations__, *inspect.signature(AsyncVectorEnv).parameters}
_KWARGS_OF_SYNC = {"copy", "observation_mode", "autoreset_mode"}
"""What Gymnasium takes for environments in the caller, and so does not ask for workers."""


def make_vec(
    id: str | EnvSpec,
    num_envs: int = 1,
    vectorization_mode: VectorizeMode | str | None = None,
    vector_kwargs: dict[str, Any] | None = None,
    wrappers: Sequence[_Wrapper] | None = None,
    **kwargs: Any,
) -> VectorEnv[Any, Any, Any]:
    """Build a vector environment as `gymnasium.make_vec` does, but in parallel where that is safe.

    For example, with an option of the pool:

        envs = stepwell.make_vec("CartPole-v1", 16, vector_kwargs={"workers": 4})

    Args:
        id: A registered id, perhaps as `module:id`, or a spec.
        num_envs: How many environments to build.
        vectorization_mode: `"async"`; `"sync"`, for a `SyncVectorEnv`; or `"vector_entry_point"`,
            the id's own vector environment, left to Gymnasium. As there, that is the default for
            an id that has one, unless there are wrappers or `vector_kwargs`. Otherwise it is
            `"async"`, unless workers would get a copy of a mutable argument or of the script's
            code, and no option of the pool asks for them.
        vector_kwargs: Arguments of `AsyncVectorEnv`, which include the options of `Pool`.
        wrappers: Applied to each environment, in order.
        **kwargs: Passed to `gymnasium.make`.
    """
    if not isinstance(id, str | EnvSpec):
        message = f"id must be a string or an EnvSpec, not {id!r}; for a factory use AsyncVectorEnv"
        raise error_of((TypeError, gymnasium.error.Error), message)
    spec = id if isinstance(id, EnvSpec) else find_spec(id)
    # A copy, or an environment that changes its arguments would change the registry's.
    recorded = copy_value(dict(spec.kwargs))
    # The spec of a vector environment records the arguments that built it.
    num_envs = recorded.pop("num_envs", num_envs)
    mode = recorded.pop("vectorization_mode", vectorization_mode)
    vector_kwargs = recorded.pop("vector_kwargs", vector_kwargs) or {}
    wrappers = recorded.pop("wrappers", wrappers) or []
    kwargs = recorded | kwargs
    spec = dataclasses.replace(spec, kwargs={})

    mode = VectorizeMode(mode or _default_mode(spec, vector_kwargs, wrappers, kwargs))
    if mode is VectorizeMode.VECTOR_ENTRY_POINT:
        return gymnasium.make_vec(spec, num_envs, mode, vector_kwargs, wrappers, **kwargs)
    if spec.entry_point is None:
        raise gymnasium.error.Error(
            f"{spec.id} has no entry_point, which mode {mode.value!r} needs; "
            'use the mode "vector_entry_point"'
        )
    kind = SyncVectorEnv if mode is VectorizeMode.SYNC else AsyncVectorEnv
    envs = kind([partial(_make, spec, wrappers, kwargs)] * num_envs, **vector_kwargs)

    arguments = {"num_envs": num_envs, "vector_kwargs": vector_kwargs, "wrappers": wrappers}
    given = {name: value for name, value in arguments.items() if value and value != 1}
    envs.spec = dataclasses.replace(
        spec, kwargs=kwargs | given | {"vectorization_mode": mode.value}
    )
    return envs


def find_spec(env_id: str) -> EnvSpec:
    """Return the spec of an id, resolving `module:` and a missing version like `gymnasium.make`."""
    module, _, env_id = env_id.rpartition(":")
    if module:
        importlib.import_module(module)
    namespace, name, version = parse_env_id(env_id)
    if version is None and (latest := find_highest_version(namespace, name)) is not None:
        env_id = f"{env_id}-v{latest}"
    return gymnasium.spec(env_id)


def _default_mode(
    spec: EnvSpec, options: dict[str, Any], wrappers: Sequence[_Wrapper], kwargs: dict[str, Any]
) -> str:
    """Return the fastest mode that gives the results of `gymnasium.make_vec`."""
    needs_separate_envs = options or wrappers or spec.additional_wrappers
    if spec.vector_entry_point and not (spec.entry_point and needs_separate_envs):
        return "vector_entry_point"
    if options.keys() - _KWARGS_OF_SYNC:
        return "async"
    shared = parts_of(spec) | named("the argument", kwargs) | {"a wrapper": tuple(wrappers)}
    return "sync" if must_stay_in_caller(shared, 'vectorization_mode="async"') else "async"


def _make(spec: EnvSpec, wrappers: Sequence[_Wrapper], kwargs: dict[str, Any]) -> Any:
    """Build and wrap one environment, explaining a keyword that belongs in `vector_kwargs`."""
    try:
        env = gymnasium.make(spec, **kwargs)
    except TypeError as error:
        # Only the environment can tell, as it may have a `discount` or `workers` of its own.
        refused = re.search(r"unexpected keyword argument '(\w+)'", str(error))
        if not (refused and refused[1] in _VECTOR_KWARGS.intersection(kwargs)):
            raise
        given = {refused[1]: kwargs[refused[1]]}
        raise TypeError(
            f"{spec.id} takes no argument {refused[1]!r}. make_vec passes its keywords to each "
            f"environment; for the vector environment's, pass vector_kwargs={given!r}"
        ) from error
    for wrapper in wrappers:
        env = wrapper(env)
    return env
