"""Manages one environment of a pool, which may be served by one instance after another."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from stepwell._errors import log
from stepwell._protocol.carried import Carried
from stepwell._protocol.config import WorkerConfig
from stepwell._protocol.deadlines import Stage
from stepwell._protocol.payloads import Payload
from stepwell._protocol.replies import Description
from stepwell._protocol.settings import Setting, are_alike
from stepwell._protocol.state import Episode, GeneratorState, History
from stepwell._worker.envs.calls import CallWatcher
from stepwell._worker.envs.carry.carrier import Carrier
from stepwell._worker.envs.carry.files import Outputs
from stepwell._worker.envs.carry.layers import Put, outputs_of
from stepwell._worker.envs.exits import as_failure
from stepwell._worker.envs.instance import Instance, bring_up_to_date

_RESET = Stage.RESET  # Looking up a member is slow in Python 3.11.


def episode_seed(root: int, env_id: int, episode: int) -> int:
    """Derive the seed of one episode of one environment from a root seed."""
    return int(np.random.SeedSequence(root, spawn_key=(env_id, episode)).generate_state(1)[0])


class ManagedEnv:
    """Keeps an environment's seeds, settings and state, and builds an instance if it lacks one."""

    start: tuple[int | None, GeneratorState]
    """With a journal: the latest reset's seed, or else the generator's state before it."""
    has_left_episode = False
    """Whether the latest reset had got all that it needs of the episode before."""

    def __init__(
        self,
        env_id: int,
        build: Callable[[int, Outputs], Instance],
        begin: Callable[[Stage], None],
        config: WorkerConfig,
        carrier: Carrier,
    ) -> None:
        self.env_id = env_id
        self.history = History()
        self.carrier = carrier
        self.episode: Any = [0]
        """Item 0 counts resets since the last seeded one. It is in the table, once there is one."""
        self._build_copy = build
        self._begin = begin
        self._recycle_after = config.recycle_after
        self._by_episode = config.seeds_by_episode
        self._journals = config.journal
        self._calls = CallWatcher(compares=config.replaces_instances)
        self._copy = 0
        self._instance: Instance | None = None
        self._resets_of_instance = 0
        self._was_handed_over = False
        """Whether the last instance was closed on purpose, with its state taken just before."""
        self._is_borrowed = False
        """Whether the instance is running an episode from a snapshot."""
        self._has_foreign_settings = False

    def describe(self) -> Description:
        instance = self.live()
        description = instance.describe()
        self.carrier.inspect_first(instance, self.history)
        return description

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
        if self._is_borrowed:
            self._end_borrowing()
            seed = self._fresh_seed() if seed is None else seed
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
        if not self.carrier.is_on:
            return instance, *instance.reset(seed, options)
        self.carrier.take(instance)
        observation, info = instance.reset(seed, options)
        self.carrier.keep()
        return instance, observation, info

    def seed_for(self, given: int | None) -> int | None:
        """Return the latest reset's seed: the derived one under episode seeding, else `given`."""
        return self._fresh_seed() if self._by_episode else given

    def adopt(self, instance: Instance) -> None:
        """Go on with `instance`, without closing the one that it replaces."""
        self._instance = instance
        self.carrier.follow(self.history)

    def replace_history(self, history: History) -> None:
        """Take on another history. Instances are dropped after any reset, or with any settings."""
        if self.history.root_seed is not None or self.history.settings or history.settings:
            self.drop_all_instances()
        self.adopt_history(history)
        if self._instance is not None and history.carried and history.root_seed is not None:
            try:
                self.carrier.give(self._instance, Put(history.carried))
            except Exception:
                self.drop_instance()  # Its process may be gone. Any other error comes again.

    def adopt_history(self, history: History) -> None:
        """Take on the history of the present instance."""
        self.history = history.copy()
        self.carrier.follow(self.history)

    def instance_for_replay(self, episode: Episode, reuses: bool = False) -> Instance:
        """Return an instance with the settings and state that the episode began with.

        It has had no reset, unless the caller `reuses` the present one.
        """
        self.carrier.discard()
        is_unused = not (self._resets_of_instance or episode.settings)
        carried = self.history.carried or Carried()
        instance = self._instance
        if instance is None or not (reuses or is_unused):
            self.drop_instance()
            instance = self._construct_bare(episode.settings)
        elif reuses:
            carried = Carried()  # Its recorders go on as they are.
        self._resets_of_instance += 1
        borrowed = episode.borrowed
        if borrowed:
            carried = replace(carried, values=borrowed.values)
            self._is_borrowed = True
            self._has_foreign_settings = bool(episode.changes) or not (
                reuses or are_alike(episode.settings, self.history.settings)
            )
        ended = bool(borrowed and borrowed.had_ended)
        self.carrier.give(instance, Put(carried, replays=True, repeats_an_ending=ended))
        return instance

    def prepare_to_borrow(self, episode: Episode) -> bool:
        """Put this environment's own state aside. Return whether its instance can run `episode`."""
        self._take_last_state()
        return (
            self._instance is not None
            and not self._has_foreign_settings
            and self._resets_of_instance != self._recycle_after
            and are_alike(episode.settings, self.history.settings)
        )

    def rebuild(self) -> None:
        """Close every instance, and keep the state of the live one for the next."""
        self._take_last_state()
        self.drop_all_instances()
        self._was_handed_over = True

    def apply(self, setting: Setting) -> tuple[Any, bool]:
        """Apply a setting to the live instance. Return its result, and whether it is kept."""
        result, is_kept = None, True
        if setting.method != "reset_options":
            instance = self.live()
            self._begin(Stage.CALL)
            if setting.is_tentative:
                result, is_kept = self._calls.make(instance, setting)
            else:
                result = instance.apply(setting)
            self._has_foreign_settings |= self._is_borrowed and is_kept
        if is_kept:
            self._keep(setting)
        return result, is_kept

    def after_raised_failure(self) -> None:
        """React to a failure that the caller will get. By default, the instance is kept."""

    def drop_instance(self) -> None:
        """Close the current instance, ignoring errors, so that the next use builds a new one."""
        instance, self._instance = self._instance, None
        self._is_borrowed = self._has_foreign_settings = False
        self._close_quietly(instance)

    def drop_all_instances(self) -> None:
        """Drop the current instance and any spares."""
        self.drop_instance()

    def close(self) -> None:
        instance, self._instance = self._instance, None
        if instance is not None:
            self._begin(Stage.CLOSE)
            instance.close()

    def _keep(self, setting: Setting) -> None:
        self.history.settings.add(setting)

    def _close_quietly(self, instance: Instance | None) -> None:
        """Close an instance that may be too broken to close, and only log its error."""
        if instance is not None:
            self._begin(Stage.CLOSE)
            try:
                instance.close()
            except BaseException as raised:
                error = as_failure(raised)
                log.debug("environment %d could not be closed", self.env_id, exc_info=error)

    def _build(self, copy: int) -> Instance:
        return self._build_copy(copy, outputs_of(self.history.carried))

    def _construct(self) -> Instance:
        """Build the current instance, with the history's settings and state in their order."""
        older, newer = self.carrier.settings_around_latest()
        follows_a_loss = not self._was_handed_over and self.history.root_seed is not None
        instance = self._construct_bare(older)
        try:
            if carried := self.carrier.latest:
                self.carrier.give(instance, Put(carried, follows_a_loss=follows_a_loss))
            bring_up_to_date(instance, newer)
        except (Exception, SystemExit):
            self.drop_instance()
            raise
        return instance

    def _construct_bare(self, settings: list[Setting]) -> Instance:
        """Build the current instance, and give it nothing but these settings."""
        self._begin(Stage.CONSTRUCTION)
        self._instance = instance = self._build(self._copy)
        self._resets_of_instance, self._was_handed_over = 0, False
        try:
            self.carrier.note_built(instance)
            bring_up_to_date(instance, settings)
        except (Exception, SystemExit):
            self.drop_instance()
            raise
        return instance

    def _take_last_state(self) -> None:
        """Keep the state of an instance that is leaving its episode, unless it is too broken."""
        if self._instance is not None and self.carrier.has_state:
            self._begin(Stage.CALL)
            with suppress(Exception):
                self.carrier.take(self._instance, only_records=self._is_borrowed)
            self.carrier.keep()

    def _end_borrowing(self) -> None:
        """Go back to this environment's own settings and state, after a snapshot's episode."""
        if self._has_foreign_settings:
            self._take_last_state()
            self.drop_instance()
            self._was_handed_over = True
        elif self._instance is not None and self.history.carried:
            self.carrier.give(self._instance, Put(Carried(self.history.carried.values)))
        self._is_borrowed = False

    def _recycle(self, used: Instance) -> Instance:
        """Replace an instance that has had `recycle_after` resets, and return the new one."""
        # With the generator handed on, most environments continue as if nothing had happened.
        generator = used.generator_state()
        if self.carrier.has_state:
            self.carrier.take(used)
        self.close()
        self._was_handed_over = True
        instance = self._construct()
        instance.set_generator_state(generator, self._fresh_seed())
        return instance

    def _fresh_seed(self, ahead: int = 0) -> int:
        """Return the derived seed of the current episode, or of the one `ahead` after it."""
        assert self.history.root_seed is not None
        return episode_seed(self.history.root_seed, self.env_id, self.episode[0] + ahead)
