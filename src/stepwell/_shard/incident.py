"""What is needed to meet a failure again."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from stepwell._shard.journal import Episode, Journal, Start
from stepwell._shard.messages import Parcel
from stepwell._shard.settings import Settings


class Attempt(NamedTuple):
    """The calls that an environment was in the middle of. In same-step mode there can be both."""

    actions: list[Any]
    """That of a step, if there was one."""
    reset: Start | None


@dataclass(frozen=True)
class Incident:
    """Run the episode, then make a step with each of `actions`, then reset if `resets`."""

    episode: Episode
    actions: list[Any]
    resets: bool = False
    reset_options: Parcel | None = None


def reconstruct(journal: Journal, row: int, settings: Settings, attempt: Attempt) -> Incident | str:
    """The incident, or why the journal lacks it."""
    reset = attempt.reset
    if reset is not None and reset.options is None:
        reset = reset._replace(options=settings.reset_options)
    episode = journal.episodes({row: settings})[row]
    if reset is None:
        return episode if isinstance(episode, str) else Incident(episode, attempt.actions)
    if reset.seed is not None or isinstance(episode, str):
        return Incident(Episode(reset, list(settings)), [])
    # An unseeded reset depends on where the episode before it left the generator.
    return Incident(episode, attempt.actions, True, reset.options)
