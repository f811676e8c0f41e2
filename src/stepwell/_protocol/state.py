"""The values that say where an environment stands, and how to bring a new instance there."""

import copy
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from stepwell._protocol.carried import Borrowed, Carried, Values
from stepwell._protocol.payloads import Payload
from stepwell._protocol.settings import Setting, Settings

GeneratorState: TypeAlias = dict[str, Any] | None
"""The state of an environment's `np_random`, if it has one that can be restored."""


class Start(NamedTuple):
    """What a reset was given."""

    seed: int | None
    generator: GeneratorState
    """The state just before an unseeded reset."""
    options: Payload | None


@dataclass(frozen=True)
class Episode:
    """All that is needed to run an episode again, up to now."""

    start: Start
    settings: list[Setting]
    """The settings in force at the start."""
    changes: list[tuple[int, Setting]] = field(default_factory=list)
    """Later settings, each with the number of steps before it."""
    actions: list[Any] = field(default_factory=list)
    digest: int | None = None
    """`None` if its reset never returned."""
    borrowed: Borrowed | None = None
    """`None` unless it came from a snapshot."""


@dataclass
class History:
    """What outlives an environment's instances. The pool keeps it, and gives workers a copy."""

    root_seed: int | None = None
    """`None` until the first reset."""
    settings: Settings = field(default_factory=Settings)
    carried: Carried | None = None
    """As the running episode began. `None` if there is nothing to carry."""

    def copy(self) -> "History":
        return History(self.root_seed, copy.copy(self.settings), self.carried)

    def update_carried(self, update: Carried) -> None:
        self.carried = self.carried.followed_by(update) if self.carried else update
        if update.values is not None:
            self.settings.mark()

    def values_for(self, episode: Episode) -> Values:
        """Return the carried values with which this environment's running episode began."""
        if episode.borrowed:
            return episode.borrowed.values
        return (self.carried and self.carried.values) or {}


@dataclass(frozen=True)
class EnvState:
    """One environment, as a checkpoint holds it and as a replacement worker is given it."""

    history: History
    steppable: bool = False
    """If not, it waits for a reset, and only `history` and `columns` count."""
    episode: Episode | str | None = None
    """The episode to replay, or why the journal lacks it. `None` if a failure has ended it."""
    columns: dict[str, Any] = field(default_factory=dict)
    """Values for its row of the table, where the table does not have them already."""
    last_observation: list[Any] = field(default_factory=list)
    """Holds one if neither the table nor a replay supplies it."""


class FailedCall(NamedTuple):
    """The calls that an environment was in the middle of. In same-step mode there can be both."""

    actions: list[Any]
    """Holds the action of a step, if there was one."""
    reset: Start | None
    carried: Carried | None = None
    """The state that was taken for that reset, if the pool's history may lack it."""


@dataclass(frozen=True)
class Reproducer:
    """How to meet a failure again: run `episode`, step with each of `actions`, and maybe reset."""

    episode: Episode
    actions: list[Any]
    resets: bool = False
    reset_options: Payload | None = None
    carried: Values = field(default_factory=dict)
    """The carried values with which `episode` began."""
