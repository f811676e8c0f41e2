"""Builds an environment so that the pool can call it as SB3's workers would.

Workers import this module, so it imports SB3 only for an environment that needs it.
"""

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium


@dataclass(frozen=True, repr=False)
class Sb3Factory:
    """A factory that converts old Gym environments, and keeps `options=None` from their `reset`."""

    env_fn: Callable[[], Any]

    def __call__(self) -> Any:
        env = self.env_fn()
        if isinstance(env, getattr(sys.modules.get("gym"), "Env", ())):
            from stable_baselines3.common.vec_env.patch_gym import _patch_env

            env = _patch_env(env)
        if isinstance(env, gymnasium.Env) and not _options_default_to_none(env.reset):
            # Set on the object, since a wrapper would show in `env_is_wrapped` and `pool.map`.
            with suppress(AttributeError):
                env.reset = partial(_reset, env.reset)  # type: ignore[method-assign]
        return env

    def __repr__(self) -> str:
        return repr(self.env_fn)


def _options_default_to_none(reset: Callable[..., Any]) -> bool:
    try:
        return inspect.signature(reset).parameters["options"].default is None
    except (KeyError, ValueError):
        return False


def _reset(reset: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `reset`, leaving `options` out if it is `None`, as SB3 does."""
    if "options" in kwargs and kwargs["options"] is None:
        del kwargs["options"]
    return reset(*args, **kwargs)
