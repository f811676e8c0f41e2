"""Stores what the wrappers of single environments keep between episodes, with no journal."""

from collections.abc import Callable
from functools import partial
from typing import Any

from stepwell._pool.pool import Pool
from stepwell._pool.storage import carried
from stepwell._protocol.carried import Carried
from stepwell._util.attributes import own_attribute
from stepwell._worker.envs.carry.layers import put_into, take_from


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
            if pool:
                pool.map(partial(put_into, state), env_ids=[index])
            else:
                put_into(state, base.envs[index])

    return load


def _take(base: Any, pool: Pool | None) -> list[Carried]:
    """Return the states, or none if the environments are in another library's processes."""
    if pool:
        return list(pool.map(partial(take_from, tuple(pool.options["carry"] or ()))))
    envs = own_attribute(base, "envs")
    return [take_from((), env) for env in envs] if isinstance(envs, list) else []
