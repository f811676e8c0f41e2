"""Makes Stepwell's vector environments where a script asks for SB3's or Gymnasium's."""

import inspect
from functools import cache
from typing import Any

import stepwell
from _stepwell_run import hooks

has_moved_any = False

_IN_THE_CALLER = "DummyVecEnv", "SyncVectorEnv"


def new(base: Any, kind: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return Stepwell's vector env in place of a `base`, or `None` to leave the script its own."""
    global has_moved_any
    # A subclass may use the pipes or the objects. A copy is made without arguments.
    if kind is not base or not (args or kwargs):
        return None
    if base.__name__ in _IN_THE_CALLER and not hooks.options.parallel:
        return None
    try:
        _, *given = inspect.signature(base.__init__).bind(None, *args, **kwargs).arguments.items()
    except TypeError:  # The class has the error for that.
        return None
    named = dict(given)
    # One environment gains nothing, and is often an object that the script goes on to use.
    if base.__name__ in _IN_THE_CALLER and not _are_several(named["env_fns"]):
        return None
    if named.get("worker"):  # It speaks Gymnasium's protocol.
        return None
    if hooks.options.on_failure:
        named["on_failure"] = hooks.options.on_failure
    has_moved_any = True
    if base.__module__.startswith("gymnasium."):
        return _passing_for(base)(**named)
    from stepwell.sb3 import SubprocVecEnv

    base.register(SubprocVecEnv)
    return SubprocVecEnv(**named)


def _are_several(factories: Any) -> bool:
    return not hasattr(factories, "__len__") or len(factories) > 1


@cache
def _passing_for(base: type) -> Any:
    """Return our class, with instances that pass the `isinstance` which scripts assert."""
    namespace = {"__class__": property(lambda self: base), "__module__": "stepwell"}
    return type("AsyncVectorEnv", (stepwell.AsyncVectorEnv,), namespace)
