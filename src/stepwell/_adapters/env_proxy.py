"""Questions about an environment's object, asked where it lives.

Workers import this module to answer them, so it imports no trainer.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium

from stepwell._pool.pool import Pool
from stepwell._shard.attributes import get_attribute


class EnvProxy:
    """Stands in for one environment of a pool. Attributes and methods reach the live instance."""

    _pool: Pool
    _env_ids: list[int]
    _settle: Callable[[], None]

    def __init__(self, pool: Pool, env_id: int, settle: Callable[[], None] = lambda: None) -> None:
        """`settle` is called before each use, to land any work that is in flight."""
        vars(self).update(_pool=pool, _env_ids=[env_id], _settle=settle)

    @property
    def unwrapped(self) -> "EnvProxy":
        """Attributes are found through wrappers anyway."""
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self._settle()
        ((is_method, value),) = self._pool.map(partial(_fetch, name), env_ids=self._env_ids)
        return partial(self._call, name) if is_method else value

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        self._settle()
        return self._pool.call(name, args, kwargs, env_ids=self._env_ids)[0]

    def __setattr__(self, name: str, value: Any) -> None:
        self._settle()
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
    value = get_attribute(env, name)
    return (True, None) if callable(value) else (False, value)
