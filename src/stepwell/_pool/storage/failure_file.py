"""Writes and reads the file that holds one failing episode."""

import math
import secrets
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stepwell._pool.options import PoolOptions
from stepwell._pool.storage import archive, carried, episodes
from stepwell._pool.storage.plain_data import NotPlainError, typed
from stepwell._pool.storage.replay_command import NamedCall, command_for, named_call
from stepwell._protocol.deadlines import Deadlines
from stepwell._protocol.payloads import ByReference
from stepwell._protocol.replies import Description, Failure
from stepwell._protocol.state import Reproducer
from stepwell._worker.envs.exits import ended_its_process


@dataclass(frozen=True)
class Recipe:
    """Says how to make the environment from its Gymnasium id. The wrappers are only named."""

    env_id: str
    kwargs: dict[str, Any]
    wrappers: list[str]
    checked: bool = False
    """Whether the failing call went through Gymnasium's passive checker."""


@dataclass(frozen=True)
class FailureFile:
    """The contents of a failure file: what went wrong, and how to make it happen again."""

    path: archive.FilePath
    reproducer: Reproducer
    cause: str
    raised: bool
    """Whether the failure was an exception, and not a death or a hang."""
    vector_rewards: bool
    recipe: Recipe | None
    factory: NamedCall | None = None
    """The factory's arguments. The name is never imported: it says which `--env` they are for."""
    wrappers: Sequence[NamedCall] = ()
    """In older files, the wrappers' arguments, each for the `--wrapper` of the same name."""
    deadlines: Deadlines = field(default_factory=Deadlines)


def write(
    options: PoolOptions,
    factories: list[Callable[[], Any]],
    descriptions: list[Description],
    failure: Failure,
) -> str:
    """Write the failing episode to `failure_dir`, and return the command that runs it again.

    Where no command can build the same environment, a comment after it says what to supply.
    """
    folder, vector_rewards = options["failure_dir"], options["vector_rewards"]
    assert folder is not None
    assert failure.env_id is not None
    reproducer = failure.reproducer
    assert isinstance(reproducer, Reproducer)
    when = time.strftime("%Y%m%d-%H%M%S")
    path = Path(folder, f"env{failure.env_id}-{when}-{secrets.token_hex(3)}.stepwell")
    description = descriptions[failure.env_id]
    recipe = _recipe(description, failure.error)
    factory = named_call(factories[failure.env_id])
    content = {
        "env_index": failure.env_id,
        "cause": failure.cause,
        "raised": not ended_its_process(failure.error),
        "vector_rewards": vector_rewards,
        "recipe": recipe,
        "factory": factory and vars(factory),
        "step_timeout": options["step_timeout"],
        "reset_timeout": options["reset_timeout"],
        "episode": episodes.store_episode(reproducer.episode),
        "actions": reproducer.actions,
        "resets": reproducer.resets,
        "reset_options": episodes.store_value(reproducer.reset_options, "reset_options"),
        "carried": reproducer.carried,
    }
    archive.write(path, "failure", content)
    return command_for(path, factory, description, has_recipe=recipe is not None)


def read(path: archive.FilePath) -> FailureFile:
    """Read a failure file, and raise `ValueError` if it is damaged or of another kind."""
    content = archive.read(path, "failure")
    with archive.blaming(path):
        reproducer = Reproducer(
            episodes.load_episode(content["episode"], ByReference),
            typed(content["actions"], list),
            typed(content["resets"], bool),
            episodes.load_options(content["reset_options"], ByReference),
            carried.load_values(content.get("carried", {})),
        )
        recipe = typed(content["recipe"], dict, None)
        return FailureFile(
            path,
            reproducer,
            typed(content["cause"], str),
            typed(content["raised"], bool),
            typed(content["vector_rewards"], bool),
            None if recipe is None else _load_recipe(recipe),
            _load_call(content["factory"]) if content.get("factory") else None,
            [_load_call(wrapper) for wrapper in content.get("wrappers", ())],
            Deadlines(
                _seconds(content.get("step_timeout")), _seconds(content.get("reset_timeout"))
            ),
        )


def _load_recipe(stored: Any) -> Recipe:
    kwargs, wrappers = typed(stored["kwargs"], dict), typed(stored["wrappers"], list)
    return Recipe(typed(stored["id"], str), kwargs, wrappers, bool(stored.get("checked")))


def _load_call(stored: Any) -> NamedCall:
    args, kwargs = typed(stored["args"], list), typed(stored["kwargs"], dict)
    return NamedCall(typed(stored["name"], str), args, kwargs)


def _seconds(stored: Any) -> float | None:
    if stored is not None and not 0 < stored < math.inf:
        raise ValueError(f"{stored!r} is no timeout")
    return None if stored is None else float(stored)


def _recipe(description: Description, error: BaseException) -> dict[str, Any] | None:
    """Return the stored form of a `Recipe`, or `None` without a spec whose arguments are plain."""
    if (spec := description.spec) is not None:
        kwargs = {**spec.kwargs, "max_episode_steps": description.max_episode_steps or -1}
        with suppress(NotPlainError):
            episodes.store_value(ByReference(kwargs), "an argument")
            files = [
                frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)
            ]
            return {
                "id": spec.id,
                "kwargs": kwargs,
                "wrappers": list(description.wrappers),
                "checked": any(file.endswith("passive_env_checker.py") for file in files),
            }
    return None
