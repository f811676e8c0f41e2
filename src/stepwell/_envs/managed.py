"""Manages one environment of a pool, which may be served by one instance after another."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from stepwell._envs.exits import as_failure
from stepwell._envs.instance import Instance, bring_up_to_date
from stepwell._errors import log
from stepwell._policies.deadlines import Stage
from stepwell._protocol.config import WorkerConfig
from stepwell._protocol.payloads import Payload
from stepwell._protocol.replies import Description
from stepwell._protocol.settings import Setting
from stepwell._protocol.state import GeneratorState, History

_RESET = Stage.RESET  # Looking up a member is slow in Python 3.11.


def episode_seed(root: int, env_id: int, episode: int) -> int:
    """Derive the seed of one episode of one environment from a root seed."""
    return int(np.random.SeedSequence(root, spawn_key=(env_id, episode)).generate_state(1)[0])


class ManagedEnv:
    """Keeps an environment's seeds and settings, and builds an instance whenever it lacks one."""

    start: tuple[int | None, GeneratorState]
    """With a journal: the latest reset's seed, or else the generator's state before it."""

    def __init__(
        self,
        env_id: int,
        build: Callable[[int], Instance],
        begin: Callable[[Stage], None],
        config: WorkerConfig,
    ) -> None:
        self.env_id = env_id
        self.history = History()
        self.episode: Any = [0]
        """Item 0 counts resets since the last seeded one. It is in the table, once there is one."""
        self._build = build
        self._begin = begin
        self._recycle_after = config.recycle_after
        self._by_episode = config.seeds_by_episode
        self._journals = config.journal
        self._copy = 0
        self._instance: Instance | None = None
        self._resets_of_instance = 0

    def describe(self) -> Description:
        return self.live().describe()

    def live(self) -> Instance:
        """Return the current instance, or build one.

        One that replaces another is also reset, so that it can be used.
        """
        if self._instance is not None:
            return self._instance
        instance = self._construct()
        if self.history.root_seed is not None:
            self._resets_of_instance = 1
            self._begin(Stage.RESET)
            instance.reset(self._fresh_seed(), self.history.settings.reset_options)
        return instance

    def reset(self, seed: int | None, options: Payload | None) -> tuple[Instance, Any, Any]:
        """Start the next episode, and return its instance, first observation and info."""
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
        """Return the latest reset's seed: the derived one under episode seeding, else `given`."""
        return self._fresh_seed() if self._by_episode else given

    def adopt(self, instance: Instance) -> None:
        """Go on with `instance`, without closing the one that it replaces."""
        self._instance = instance

    def replace_history(self, history: History) -> None:
        """Take on another history. Instances are dropped after any reset, or with any settings."""
        if self.history.root_seed is not None or [*self.history.settings, *history.settings]:
            self.drop_all_instances()
        self.history = history.copy()

    def instance_for_replay(self, settings: list[Setting]) -> Instance:
        """Return an instance that has had these settings and no reset."""
        if self._instance is None or self._resets_of_instance or settings:
            self.drop_instance()
            self._construct(settings)
        assert self._instance is not None
        self._resets_of_instance = 1
        return self._instance

    def apply(self, setting: Setting) -> Any:
        """Apply a setting to the live instance, and keep it for later ones."""
        result = None
        if setting.method != "reset_options":
            instance = self.live()
            self._begin(Stage.CALL)
            result = instance.apply(setting)
        self.history.settings.add(setting)
        return result

    def after_raised_failure(self) -> None:
        """React to a failure that the caller will get. By default, the instance is kept."""

    def drop_instance(self) -> None:
        """Close the current instance, ignoring errors, so that the next use builds a new one."""
        instance, self._instance = self._instance, None
        self._close_quietly(instance)

    def drop_all_instances(self) -> None:
        """Drop the current instance and any spares."""
        self.drop_instance()

    def close(self) -> None:
        instance, self._instance = self._instance, None
        if instance is not None:
            self._begin(Stage.CLOSE)
            instance.close()

    def _close_quietly(self, instance: Instance | None) -> None:
        """Close an instance that may be too broken to close, and only log its error."""
        if instance is not None:
            self._begin(Stage.CLOSE)
            try:
                instance.close()
            except BaseException as raised:
                error = as_failure(raised)
                log.debug("environment %d could not be closed", self.env_id, exc_info=error)

    def _construct(self, settings: Iterable[Setting] | None = None) -> Instance:
        """Build the current instance, and give it `settings`, or by default the history's."""
        self._begin(Stage.CONSTRUCTION)
        self._instance = instance = self._build(self._copy)
        self._resets_of_instance = 0
        try:
            bring_up_to_date(instance, self.history.settings if settings is None else settings)
        except (Exception, SystemExit):
            self.drop_instance()
            raise
        return instance

    def _recycle(self, used: Instance) -> Instance:
        """Replace an instance that has had `recycle_after` resets, and return the new one."""
        # With the generator handed on, most environments continue as if nothing had happened.
        generator = used.generator_state()
        self.close()
        instance = self._construct()
        instance.set_generator_state(generator)
        return instance

    def _fresh_seed(self, ahead: int = 0) -> int:
        """Return the derived seed of the current episode, or of the one `ahead` after it."""
        assert self.history.root_seed is not None
        return episode_seed(self.history.root_seed, self.env_id, self.episode[0] + ahead)
