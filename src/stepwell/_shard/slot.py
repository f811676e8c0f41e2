"""One index of the pool, served by a succession of instances."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stepwell._errors import log
from stepwell._shard.instance import Instance, bring_up_to_date
from stepwell._shard.journal import Episode
from stepwell._shard.messages import Description, GeneratorState, Parcel, Rules
from stepwell._shard.settings import Setting, Settings
from stepwell._supervisor.deadlines import Stage

_RESET = Stage.RESET  # Looking up a member is slow in Python 3.11.


def episode_seed(root: int, env_id: int, episode: int) -> int:
    return int(np.random.SeedSequence(root, spawn_key=(env_id, episode)).generate_state(1)[0])


@dataclass
class History:
    """What must outlive an environment's instances, and so is kept by the caller as well."""

    root_seed: int | None = None
    """`None` until the first reset."""
    settings: Settings = field(default_factory=Settings)


@dataclass(frozen=True)
class SavedEnv:
    """An environment as a checkpoint holds it."""

    history: History
    episode: Episode | str | None
    """Or the reason why the journal lacked it; `None` if it was waiting for a reset."""
    row: dict[str, Any]
    """Values for the table, by column."""
    last_observation: list[Any]
    """Holds one if a failure has cut the episode short, which leaves nothing to replay."""


class Slot:
    """Builds an instance whenever one is needed and there is none."""

    start: tuple[int | None, GeneratorState]
    """With a journal: the latest reset's seed, or else the generator's state before it."""

    def __init__(
        self,
        env_id: int,
        build: Callable[[int], Instance],
        begin: Callable[[Stage], None],
        rules: Rules,
    ) -> None:
        self.env_id = env_id
        self.history = History()
        self.episode: Any = [0]
        """One shared word, once there is a table."""
        self._build = build
        self._begin = begin
        self._recycle_after = rules.recycle_after
        self._by_episode = rules.seeds_by_episode
        self._journals = rules.journal
        self._copy = 0
        self._instance: Instance | None = None
        self._resets_of_instance = 0

    def describe(self) -> Description:
        return self.live().describe()

    def live(self) -> Instance:
        """The current instance. One that replaces another has been reset, so it can be used."""
        if self._instance is not None:
            return self._instance
        instance = self._construct()
        if self.history.root_seed is not None:
            self._resets_of_instance = 1
            self._begin(Stage.RESET)
            instance.reset(self._fresh_seed(), self.history.settings.reset_options)
        return instance

    def reset(self, seed: int | None, options: Parcel | None) -> tuple[Instance, Any, Any]:
        self.episode[0] = self.episode[0] + 1 if seed is None else 0
        if self._by_episode:
            seed = self._fresh_seed()
        if options is None:
            options = self.history.settings.reset_options
        instance = self._instance
        if instance is None:
            instance = self._construct()
            seed = self._fresh_seed() if seed is None else seed
        elif self._resets_of_instance == self._recycle_after:
            instance = self._recycle(instance)
        self._resets_of_instance += 1
        self._begin(_RESET)
        if self._journals:
            self.start = seed, instance.generator_state() if seed is None else None
        observation, info = instance.reset(seed, options)
        return instance, observation, info

    def seed_for(self, given: int | None) -> int | None:
        """That of the latest reset, if the caller gave it this."""
        return self._fresh_seed() if self._by_episode else given

    def replace_history(self, history: History) -> None:
        if self.history.root_seed is not None or [*self.history.settings, *history.settings]:
            self.discard_all()
        self.history = History(history.root_seed, copy.copy(history.settings))

    def begin_again(self, settings: list[Setting]) -> Instance:
        """An instance that has had these settings and no reset, for a replay."""
        if self._instance is None or self._resets_of_instance or settings:
            self.discard()
            self._construct(settings)
        assert self._instance is not None
        self._resets_of_instance = 1
        return self._instance

    def apply(self, setting: Setting) -> Any:
        result = None
        if setting.method != "reset_options":
            instance = self.live()
            self._begin(Stage.CALL)
            result = instance.apply(setting)
        self.history.settings.add(setting)
        return result

    def distrust(self) -> None:
        """The instance has failed, and the caller will be told. It is kept for the next reset."""

    def discard(self) -> None:
        instance, self._instance = self._instance, None
        self._let_go(instance)

    def discard_all(self) -> None:
        """Spares too."""
        self.discard()

    def close(self) -> None:
        instance, self._instance = self._instance, None
        if instance is not None:
            self._begin(Stage.CLOSE)
            instance.close()

    def _let_go(self, instance: Instance | None) -> None:
        """Of one that may be too broken to close."""
        if instance is not None:
            self._begin(Stage.CLOSE)
            try:
                instance.close()
            except Exception:
                log.debug("environment %d could not be closed", self.env_id, exc_info=True)

    def _construct(self, settings: Iterable[Setting] | None = None) -> Instance:
        self._begin(Stage.CONSTRUCTION)
        self._instance = instance = self._build(self._copy)
        self._resets_of_instance = 0
        try:
            bring_up_to_date(instance, self.history.settings if settings is None else settings)
        except Exception:
            self.discard()
            raise
        return instance

    def _recycle(self, worn: Instance) -> Instance:
        # With the generator handed on, most environments continue as if nothing had happened.
        generator = worn.generator_state()
        self.close()
        instance = self._construct()
        instance.set_generator_state(generator)
        return instance

    def _fresh_seed(self, ahead: int = 0) -> int:
        assert self.history.root_seed is not None
        return episode_seed(self.history.root_seed, self.env_id, self.episode[0] + ahead)
