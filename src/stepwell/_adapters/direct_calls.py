"""Calls an environment's `step`, `reset` or `close` by name, which `Pool.call` refuses.

Workers import this module, so it imports no trainer.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from stepwell import Pool
from stepwell._util.attributes import call_attribute
from stepwell.adapting import Tree

METHODS = ("step", "reset", "close")


def option_that_records(pool: Pool) -> str | None:
    """Return an option whose records would be wrong after a step or reset that the pool missed."""
    if pool.options["on_failure"] == "replay":
        return 'on_failure="replay"'
    recording = "failure_dir", "journal", "record_episodes"
    return next((name for name in recording if pool.options[name]), None)


def check_unrecorded(name: str, pool: Pool) -> None:
    """Refuse a step or reset that bypasses the pool, if that has an `option_that_records`."""
    if (option := option_that_records(pool)) and name != "close":
        raise ValueError(
            f"this call of {name!r} by name would bypass the pool, and with {option} it must see "
            f"every step and reset; use pool.{name}() with env_ids"
        )


def is_plain_reset(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Return whether a call is a reset whose arguments `Pool.reset` can pass on."""
    return name == "reset" and len(args) <= 2 and kwargs.keys() <= {"seed", "options"}


def reset_through_pool(
    pool: Pool, env_ids: Sequence[int], seed: int | None = None, options: Any = None
) -> list[Any]:
    """Reset environments, all with the same seed, and return an observation and info for each."""
    batch = pool.reset(env_ids, seed=[seed] * len(env_ids), options=options)
    tree = Tree(pool.single_observation_space)
    return [(tree.row(batch.obs, row), info) for row, info in enumerate(batch.info_list)]


def call_on_objects(
    pool: Pool, env_ids: Sequence[int], name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Any, ...]:
    """Call a method of these environments directly, so that the pool sees no step or reset."""
    return pool.map(partial(call_attribute, call=(name, args, kwargs)), env_ids=env_ids)
