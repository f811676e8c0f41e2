"""The file that holds one failing episode."""

import secrets
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stepwell._errors import EnvTimeoutError, WorkerDiedError
from stepwell._pool.storage import archive, episodes
from stepwell._pool.storage.plain_data import NotPlainError
from stepwell._shard.incident import Incident
from stepwell._shard.messages import Description, Failure, Loose


@dataclass(frozen=True)
class Recipe:
    """How to make the environment from its id. The wrappers are only named."""

    env_id: str
    kwargs: dict[str, Any]
    wrappers: list[str]


@dataclass(frozen=True)
class FailureFile:
    incident: Incident
    cause: str
    raised: bool
    """Whether it was an exception, and not a death or a hang."""
    vector_rewards: bool
    recipe: Recipe | None


def write(
    folder: archive.FilePath,
    descriptions: list[Description],
    vector_rewards: bool,
    failure: Failure,
) -> Path:
    assert failure.env_id is not None
    incident: Incident = failure.incident
    when = time.strftime("%Y%m%d-%H%M%S")
    path = Path(folder, f"env{failure.env_id}-{when}-{secrets.token_hex(3)}.stepwell")
    content = {
        "env_index": failure.env_id,
        "cause": failure.cause,
        "raised": not isinstance(failure.error, WorkerDiedError | EnvTimeoutError),
        "vector_rewards": vector_rewards,
        "recipe": _recipe(descriptions[failure.env_id]),
        "episode": episodes.store_episode(incident.episode),
        "actions": incident.actions,
        "resets": incident.resets,
        "reset_options": episodes.store_value(incident.reset_options, "reset_options"),
    }
    archive.write(path, "failure", content)
    return path


def read(path: archive.FilePath) -> FailureFile:
    content = archive.read(path, "failure")
    with archive.blaming(path):
        incident = Incident(
            episodes.load_episode(content["episode"], Loose),
            list(content["actions"]),
            bool(content["resets"]),
            episodes.load_options(content["reset_options"], Loose),
        )
        recipe = content["recipe"]
        return FailureFile(
            incident,
            str(content["cause"]),
            bool(content["raised"]),
            bool(content["vector_rewards"]),
            recipe and Recipe(str(recipe["id"]), dict(recipe["kwargs"]), list(recipe["wrappers"])),
        )


def _recipe(description: Description) -> dict[str, Any] | None:
    if (spec := description.spec) is not None:
        kwargs = {**spec.kwargs, "max_episode_steps": description.max_episode_steps or -1}
        with suppress(NotPlainError):
            episodes.store_value(Loose(kwargs), "an argument")
            return {"id": spec.id, "kwargs": kwargs, "wrappers": list(description.wrappers)}
    return None
