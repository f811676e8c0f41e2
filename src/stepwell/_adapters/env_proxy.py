"""A stand-in for an environment, and the functions that inspect one in its worker.

Workers import this module to run those, so it imports no trainer.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium

from stepwell._envs.attributes import get_attribute
from stepwell._pool.pool import Pool


class EnvProxy:
    """Stands in for one environment of a pool. Attributes and methods reach the live instance.

    Each use waits for the worker, so a proxy is for trainers that expect environment objects:

        env = EnvProxy(pool, 0)
        env.gravity = 3.7
        frame = env.render()

    Args:
        pool: The pool that holds the environment.
        env_id: Its id in that pool.
        before_use: Called before each use, to receive any results that are pending.
    """

    _pool: Pool
    _env_ids: list[int]
    _before_use: Callable[[], None]

    def __init__(
        self, pool: Pool, env_id: int, before_use: Callable[[], None] = lambda: None
    ) -> None:
        vars(self).update(_pool=pool, _env_ids=[env_id], _before_use=before_use)

    @property
    def unwrapped(self) -> "EnvProxy":
        """This same proxy, since it finds attributes through wrappers anyway."""
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self._before_use()
        ((is_method, value),) = self._pool.map(partial(_fetch, name), env_ids=self._env_ids)
        return partial(self._call, name) if is_method else value

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        self._before_use()
        return self._pool.call(name, args, kwargs, env_ids=self._env_ids)[0]

    def __setattr__(self, name: str, value: Any) -> None:
        self._before_use()
        self._pool.set_attr(name, [value], env_ids=self._env_ids)

    def __repr__(self) -> str:
        return f"<environment {self._env_ids[0]} of {self._pool}>"


def has_attribute(name: str, env: Any) -> bool:
    try:
        get_attribute(env, name)
    except AttributeError:
        return False
    return True


def is_wrapped(wrapper: type, env: Any) -> bool:
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, wrapper):
            return True
        env = env.env
    return False


def _fetch(name: str, env: Any) -> tuple[bool, Any]:
    """Return whether an attribute is callable and, if it is not, its value."""
    value = get_attribute(env, name)
    return (True, None) if callable(value) else (False, value)
