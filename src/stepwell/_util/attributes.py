"""Reads and writes an environment's attributes through its wrappers, of whichever library."""

from collections.abc import Callable, Iterator
from typing import Any

UNWRAPPED = "unwrapped."
"""Begins a name that is meant for the environment within the wrappers."""


def get_attribute(env: Any, name: str) -> Any:
    """Return an attribute of an environment, from the outermost wrapper that has it.

    A name such as `"unwrapped.gravity"` skips the wrappers.
    """
    if name.startswith(UNWRAPPED):
        return get_attribute(core_of(env), name.removeprefix(UNWRAPPED))
    if hasattr(type(env), "get_wrapper_attr"):
        return env.get_wrapper_attr(name)
    return getattr(next((layer for layer in layers_of(env) if hasattr(layer, name)), env), name)


def call_attribute(env: Any, call: tuple[str, Any, Any]) -> Any:
    """Call a method, given as `(name, args, kwargs)`. Any other attribute is returned."""
    name, args, kwargs = call
    attribute = get_attribute(env, name)
    return attribute(*args, **kwargs) if callable(attribute) else attribute


def call_function(env: Any, function: Callable[[Any], Any]) -> Any:
    """Return `function(env)`."""
    return function(env)


def set_attribute(env: Any, name: str, value: Any) -> None:
    """Set an attribute on the layer that owns it."""
    if name.startswith(UNWRAPPED):
        set_attribute(core_of(env), name.removeprefix(UNWRAPPED), value)
    elif hasattr(type(env), "set_wrapper_attr"):
        env.set_wrapper_attr(name, value)
    else:
        # PettingZoo's wrappers forward reads, so the innermost that has it is the one to own it.
        owners = [layer for layer in layers_of(env) if hasattr(layer, name)]
        setattr(owners[-1] if owners else env, name, value)


def core_of(env: Any) -> Any:
    """Return the environment within any wrappers. It need not be a Gymnasium one."""
    return getattr(env, "unwrapped", env)


def layers_of(env: Any) -> Iterator[Any]:
    """Yield the wrappers, outermost first, and then the environment that they wrap."""
    core = core_of(env)
    while env is not None and env is not core:
        yield env
        inner = (own_attribute(env, name) for name in ("env", "aec_env", "par_env"))
        env = next((each for each in inner if each is not None), None)
    yield core


def own_attribute(owner: Any, name: str) -> Any:
    """Return an attribute that no `__getattr__` forwards, or `None`.

    Looking in `vars(owner)` would make CPython slower at each later use of the object's attributes.
    """
    try:
        return object.__getattribute__(owner, name)
    except AttributeError:
        return None
