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
        # PettingZoo's wrappers forward reads, so only the innermost that has it is sure to own it.
        owners = [layer for layer in _layers(env) if hasattr(layer, name)]
        setattr(owners[-1] if owners else env, name, value)


def _layers(env: Any) -> Iterator[Any]:
    yield env
    yield getattr(env, "unwrapped", env)
