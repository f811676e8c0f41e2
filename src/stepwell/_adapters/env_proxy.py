"""A stand-in for an environment, and the functions that inspect one in its worker.

Workers import this module to run those, so it imports no trainer.
"""

from collections.abc import Callable
from functools import cached_property, partial
from inspect import isroutine
from typing import Any, NoReturn

import gymnasium

from stepwell import Pool
from stepwell._adapters import direct_calls
from stepwell._adapters.remote_objects import RemoteObject, RemoteRef, copied
from stepwell._util.attributes import UNWRAPPED
from stepwell.adapting import get_attribute


class EnvProxy(RemoteObject):
    """Stands in for one environment of a pool. Attributes and methods reach the live instance.

    Each use waits for the worker, so a proxy is for trainers that expect environment objects:

        env = EnvProxy(pool, 0)
        env.unwrapped.gravity = 3.7
        env.unwrapped.opponents.append("random")
        frame = env.render()

    A list, dict, set or array is as it was when read, and any other mutable object is a stand-in
    too. A change to either is made in the worker. Arguments and assigned values arrive as copies.

    Args:
        pool: The pool that holds the environment.
        env_id: Its id in that pool.
        before_use: Called before each use, to receive any results that are pending.
    """

    _prefix = ""

    def __init__(
        self, pool: Pool, env_id: int, before_use: Callable[[], None] = lambda: None
    ) -> None:
        super().__init__(RemoteRef(pool, env_id, before_use, place=0))

    @cached_property
    def unwrapped(self) -> "EnvProxy":
        """A proxy for the environment within its wrappers."""
        ref, core = self._remote_ref, object.__new__(type(self))
        vars(core).update(
            _remote_ref=RemoteRef(ref.pool, ref.env_id, ref.before_use, 1), _prefix=UNWRAPPED
        )
        return core

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        pool_name, value = self._whole.run(_read, name, self._prefix)
        return partial(self._call, name, pool_name) if pool_name else value

    get_wrapper_attr = __getattr__

    def __setattr__(self, name: str, value: Any) -> None:
        ref = self._remote_ref
        ref.before_use()
        ref.pool.set_attr(self._prefix + name, [copied(value)], env_ids=[ref.env_id])

    def __repr__(self) -> str:
        return f"<environment {self._remote_ref.env_id} of {self._remote_ref.pool}>"

    __eq__, __hash__ = object.__eq__, object.__hash__

    @property
    def _whole(self) -> RemoteRef:
        return RemoteRef(
            self._remote_ref.pool, self._remote_ref.env_id, self._remote_ref.before_use, place=0
        )

    def _call(self, name: str, pool_name: str, /, *args: Any, **kwargs: Any) -> Any:
        ref = self._remote_ref
        if name in direct_calls.METHODS:
            direct_calls.check_unrecorded(name, ref.pool)
            return self._whole.fetch(_call, pool_name, *args, **kwargs)
        if not ref.rebuilds and name != "render":
            return self._whole.run(_call, pool_name, *args, **kwargs)
        ref.before_use()  # The pool keeps a call that changes a setting, for later instances.
        return ref.pool.call(pool_name, [*map(copied, args)], kwargs, env_ids=[ref.env_id])[0]


class OpaqueEnvProxy(EnvProxy):
    """A proxy that hides its environment's class, so that `isinstance` needs no worker.

    RLlib asks that after every episode.
    """

    __class__ = property(type)


class EnvList(list[Any]):
    """A list of a pool's environments, which calls `replace` when one is assigned."""

    def __init__(self, objects: list[Any], replace: Callable[[int, Any], None]) -> None:
        super().__init__(objects)
        self._replace = replace

    def __setitem__(self, where: Any, value: Any) -> None:
        changed = list(self)
        changed[where] = value
        if len(changed) != len(self):
            self._refuse()
        for index, env in enumerate(changed):
            if env is not self[index]:
                self._replace(index, env)
                super().__setitem__(index, env)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("envs has a fixed length and order; assign to an index to replace one")

    append = extend = insert = pop = remove = clear = sort = reverse = _refuse
    __delitem__ = __iadd__ = __imul__ = _refuse


def proxies(pool: Pool) -> list[Any]:
    """Return a proxy for each of a pool's environments."""
    return EnvList([EnvProxy(pool, env_id) for env_id in range(pool.num_envs)], _refuse_to_replace)


def _refuse_to_replace(index: int, env: Any) -> NoReturn:
    raise TypeError(
        f"environment {index} can't be replaced through a proxy; wrap it in its factory, or keep "
        'the environments in this process, with mode "sync" or DummyVecEnv'
    )


def has_attribute(name: str, env: Any) -> bool:
    """Return whether an environment or any of its wrappers has an attribute."""
    try:
        get_attribute(env, name)
    except AttributeError:
        return False
    return True


def is_wrapped(wrapper: type, env: Any) -> bool:
    """Return whether any of an environment's wrappers is an instance of `wrapper`."""
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, wrapper):
            return True
        env = env.env
    return False


def _read(env: Any, name: str, prefix: str) -> tuple[str | None, Any]:
    """Return a method's name for `Pool.call`, or else the attribute's value."""
    value = get_attribute(env, prefix + name)
    if not (isroutine(value) or name in direct_calls.METHODS):
        return None, value
    # The pool knows a setter by its bare name, which will do unless a wrapper has the same.
    return name if get_attribute(env, name) == value else prefix + name, None


def _call(env: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return get_attribute(env, name)(*args, **kwargs)
