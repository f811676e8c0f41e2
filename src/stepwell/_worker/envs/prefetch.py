"""Resets an environment's next episodes ahead of need, on spare instances.

Of `n` copies, episode `e` always runs on copy `e % n`, and its seed depends on `e` alone. So timing
decides how long a reset is waited for, and nothing else. An environment whose resets depend on its
carried state gets no spares.
"""

import copy as copying
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from stepwell._errors import log
from stepwell._protocol.config import WorkerConfig
from stepwell._protocol.deadlines import Stage
from stepwell._protocol.payloads import Payload
from stepwell._protocol.replies import Description
from stepwell._protocol.settings import Setting, Settings
from stepwell._protocol.state import Episode
from stepwell._worker.envs.carry.carrier import Carrier
from stepwell._worker.envs.carry.files import Outputs
from stepwell._worker.envs.instance import Instance
from stepwell._worker.envs.managed import ManagedEnv
from stepwell._worker.envs.remote import RemoteInstance


class _ResetInputs(NamedTuple):
    """Records what a reset was started for. Its result is used only if all of this still holds."""

    root_seed: int | None
    episode: int
    settings_version: int


@dataclass
class _Spare:
    """Holds a copy of the environment that is not running the current episode."""

    remote: RemoteInstance | None = None
    resets: int = 0
    inputs: _ResetInputs | None = None
    """The inputs of the reset that was started on it, until that reset's result is taken."""
    unapplied: Settings = field(default_factory=Settings)
    """Settings to apply before its next reset."""
    counts: dict[str, int] = field(default_factory=dict)
    """How many entries of each carried log it has."""


class PrefetchingEnv(ManagedEnv):
    """Runs each episode on the next of several instances, while the others reset.

    It keeps itself in `behind`, a set that its worker owns, for as long as it needs a `top_up`.
    """

    def __init__(
        self,
        env_id: int,
        build: Callable[[int, Outputs], Instance],
        begin: Callable[[Stage], None],
        config: WorkerConfig,
        carrier: Carrier,
        behind: set["PrefetchingEnv"],
    ) -> None:
        super().__init__(env_id, build, begin, config, carrier)
        self._prefetch = config.prefetch
        self._spares: dict[int, _Spare] = defaultdict(_Spare)
        self._settings_version = 0
        self._behind = behind

    @property
    def _copies(self) -> int:
        return self._prefetch + 1 if self.carrier.allows_spares else 1

    def describe(self) -> Description:
        """Describe one copy, and then build the others, so that a bad factory fails at once.

        The first shows whether there can be spares, and which files they must append to.
        """
        for spare in self._spares.values():
            self._drop(spare)
        description = super().describe()
        remotes = [self._remote(copy) for copy in range(1, self._copies)]
        for remote in remotes:
            remote.start_building()
        for remote in remotes:
            self._begin(Stage.CONSTRUCTION)
            own: Description = remote.result()
            if own.action_space != description.action_space:
                raise ValueError(
                    f"a spare has the action space {own.action_space}, "
                    f"where {description.action_space} was expected"
                )
        return description

    def reset(self, seed: int | None, options: Payload | None) -> tuple[Instance, Any, Any]:
        """Switch to the next episode's copy, wait for its reset, and make the old copy a spare."""
        if not self.carrier.allows_spares:
            return super().reset(seed, options)
        self.episode[0] = self.episode[0] + 1 if seed is None else 0
        if self._is_borrowed:
            self._end_borrowing()
        if self._instance is not None and self.carrier.has_state:
            self.has_left_episode = False
            self._begin(Stage.RESET)
            self.carrier.take(self._instance)
            self.carrier.keep()
        self.has_left_episode = True
        outgoing = cast(RemoteInstance, self._instance)
        counts = self.carrier.counts()
        self._spares[self._copy] = _Spare(outgoing, self._resets_of_instance, counts=counts)
        self._instance, self._copy = None, self.episode[0] % self._copies
        incoming = self._spares[self._copy]
        if options is not None or incoming.inputs != self._inputs_for(0):
            self._prepare(0, options)
        del self._spares[self._copy]
        assert incoming.remote is not None
        self._instance, self._resets_of_instance = incoming.remote, incoming.resets
        self.top_up()
        if self._journals:
            self.start = self._fresh_seed(), None
        self._begin(Stage.RESET)
        observation, info = incoming.remote.result()
        self.carrier.hand_over(incoming.remote, incoming.counts)
        return incoming.remote, observation, info

    def drop_all_instances(self) -> None:
        self._behind.discard(self)
        for spare in self._spares.values():
            self._drop(spare)
        self.drop_instance()

    def instance_for_replay(self, episode: Episode, reuses: bool = False) -> Instance:
        self.drop_instance()
        self._copy = self.episode[0] % self._copies
        self._drop(self._spares.pop(self._copy, _Spare()))
        self._behind.add(self)
        return super().instance_for_replay(episode)

    def _keep(self, setting: Setting) -> None:
        """Keep a setting for later instances, and mark the spares' resets as out of date."""
        super()._keep(setting)
        self._settings_version += 1
        for spare in self._spares.values():
            spare.unapplied.add(setting)
        if self.history.root_seed is not None:
            self._behind.add(self)

    def top_up(self) -> None:
        """Start the reset of every spare that lacks an up-to-date one.

        A spare that is busy with an outdated reset is left for later, so that settings that change
        on every step pile no work up.
        """
        self._behind.discard(self)
        for ahead in range(1, self._copies):
            spare = self._spares[(self._copy + ahead) % self._copies]
            if spare.inputs == self._inputs_for(ahead):
                continue
            if spare.inputs and spare.remote and not spare.remote.ready():
                self._behind.add(self)
                continue
            # If no spare can be had now, the reset that needs it will try again, or raise.
            with suppress(OSError, RuntimeError):
                self._prepare(ahead, None)

    def after_raised_failure(self) -> None:
        """Drop the instance, as the next reset is on another copy and can't test this one."""
        if self.carrier.allows_spares:
            self.drop_instance()

    def close(self) -> None:
        self._behind.discard(self)
        with ExitStack() as each_in_any_case:
            while self._spares:
                _, spare = self._spares.popitem()
                if spare.remote is not None:
                    each_in_any_case.callback(spare.remote.close)
                    each_in_any_case.callback(self._begin, Stage.CLOSE)
            super().close()

    def _inputs_for(self, ahead: int) -> _ResetInputs:
        """Return the inputs of the reset of the episode that is `ahead` after the current one."""
        return _ResetInputs(self.history.root_seed, self.episode[0] + ahead, self._settings_version)

    def _prepare(self, ahead: int, options: Payload | None) -> None:
        """Start the reset of the episode that is `ahead`, after any that its spare is running."""
        copy = (self._copy + ahead) % self._copies
        spare = self._spares[copy]
        if spare.inputs and spare.remote:
            self._begin(Stage.RESET)
            try:
                spare.remote.result()
            except Exception as error:
                log.warning("A spare of environment %d failed unused: %r", self.env_id, error)
                self._drop(spare)
        spare.inputs = None
        if spare.resets == self._recycle_after:
            self._drop(spare)
        remote = self._remote(copy)
        options = options or self.history.settings.reset_options
        remote.start_reset(list(spare.unapplied), self._fresh_seed(ahead), options)
        spare.inputs, spare.unapplied = self._inputs_for(ahead), Settings()
        spare.resets += 1

    def _remote(self, copy: int) -> RemoteInstance:
        """Return a spare's instance, which is created if it has none."""
        spare = self._spares[copy]
        if spare.remote is None:
            self._begin(Stage.CONSTRUCTION)
            spare.remote = cast(RemoteInstance, self._build(copy))
            spare.resets, spare.counts = 0, {}
            spare.unapplied = copying.copy(self.history.settings)
        return spare.remote

    def _drop(self, spare: _Spare) -> None:
        remote, spare.remote, spare.inputs = spare.remote, None, None
        self._close_quietly(remote)
