"""Stores what the wrappers of single environments keep between episodes, with no journal."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from stepwell._pool.pool import Pool
from stepwell._pool.storage import carried
from stepwell._protocol.carried import Carried
from stepwell._util.attributes import own_attribute
from stepwell._worker.envs.carry.known import library_of
from stepwell._worker.envs.carry.layers import put_into, take_from

_METHOD = "stepwell_method"


def store(base: Any, pool: Pool | None) -> list[Any]:
    """Return each environment's carried state as plain data. `base` is the innermost vector env."""
    return [carried.store(it) for it in _take(base, pool)]


def prepare(base: Any, pool: Pool | None, stored: Any) -> Callable[[], None]:
    """Check what `store` returned, and return the function that loads it."""
    present = _take(base, pool) if stored else []
    if present and len(present) != len(stored):
        raise ValueError(f"it is of {len(stored)} environments, and these are {len(present)}")
    each = [carried.load(*pair) for pair in zip(stored, present, strict=False)]

    def load() -> None:
        for index, state in enumerate(each):
            assert state is not None
            _map(base, pool, partial(put_into, state), index)

    return load


def _take(base: Any, pool: Pool | None) -> list[Carried]:
    names = tuple(pool.options["carry"] or ()) if pool else ()
    return _map(base, pool, partial(take_from, names))


def _map(
    base: Any, pool: Pool | None, function: Callable[[Any], Any], index: int | None = None
) -> list[Any]:
    """Call a function with one environment or with each, or with none if they can't be reached."""
    indices = None if index is None else [index]
    if pool:
        return list(pool.map(function, env_ids=indices))
    if isinstance(envs := own_attribute(base, "envs"), list):
        return [function(env) for env in (envs if index is None else [envs[index]])]
    is_sb3 = any(it.__name__ == "SubprocVecEnv" and library_of(it) for it in type(base).__mro__)
    if not is_sb3 or base.closed or base.waiting:
        return []
    base.set_attr(_METHOD, _Method(function), indices)
    results: list[Any] = base.env_method(_METHOD, indices=indices)
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results


class _Method:
    """Serves once as a method of an environment in a process of SB3's `SubprocVecEnv`."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def __call__(self) -> Any:
        try:
            # An attribute of an instance is not bound to it, but SB3's loop holds the instance.
            held = sys._getframe(1).f_locals.values()
            env = next(it for it in held if own_attribute(it, _METHOD) is self)
            delattr(env, _METHOD)
            return self._function(env)
        except Exception as error:
            return error  # To raise it would end the process.
