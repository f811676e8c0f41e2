"""Reads and writes an environment's attributes through its wrappers, of whichever library."""

from collections.abc import Iterator
from typing import Any


def get_attribute(env: Any, name: str) -> Any:
    if hasattr(type(env), "get_wrapper_attr"):
        return env.get_wrapper_attr(name)
    return getattr(next((layer for layer in _layers(env) if hasattr(layer, name)), env), name)


def set_attribute(env: Any, name: str, value: Any) -> None:
    if hasattr(type(env), "set_wrapper_attr"):
        env.set_wrapper_attr(name, value)
    else:
        # PettingZoo's wrappers forward reads, so the innermost that has it is the one to own it.
        owners = [layer for layer in _layers(env) if hasattr(layer, name)]
        setattr(owners[-1] if owners else env, name, value)


def _layers(env: Any) -> Iterator[Any]:
    core = getattr(env, "unwrapped", env)
    while env is not None and env is not core:
        yield env
        inner = getattr(env, "__dict__", {})
        env = next((inner[name] for name in ("env", "aec_env", "par_env") if name in inner), None)
    yield core
