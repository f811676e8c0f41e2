"""A slot whose next episodes are reset ahead of need, on spare instances.

Of `n` copies, episode `e` always runs on copy `e % n`, and its seed depends on `e` alone. Timing
so decides how long a reset is waited for, and nothing else.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from stepwell._errors import log
from stepwell._shard.instance import Instance
from stepwell._shard.messages import Description, Parcel, Rules
from stepwell._shard.proxy import Proxy
from stepwell._shard.settings import Setting
from stepwell._shard.slot import Slot
from stepwell._supervisor.deadlines import Stage

_MOST_OWED = 1024


class _Plan(NamedTuple):
    """What a reset was made for. It is served only if all of this still holds."""

    root_seed: int | None
    episode: int
    settings_version: int


@dataclass
class _Spare:
    proxy: Proxy | None = None
    resets: int = 0
    plan: _Plan | None = None
    """Of the reset that it has been given, and whose result has not been taken."""
    owed: list[Setting] = field(default_factory=list)
    """Settings to apply before its next reset."""


class PrefetchingSlot(Slot):
    def __init__(
        self,
        env_id: int,
        build: Callable[[int], Instance],
        begin: Callable[[Stage], None],
        rules: Rules,
        behind: set["PrefetchingSlot"],
    ) -> None:
        """A slot stays in `behind` for as long as it needs another `top_up`."""
        super().__init__(env_id, build, begin, rules)
        self._copies = rules.prefetch + 1
        self._spares: dict[int, _Spare] = defaultdict(_Spare)
        self._settings_version = 0
        self._behind = behind

    def describe(self) -> Description:
        """Builds every copy, side by side, so that a bad factory is an error from the start."""
        for spare in self._spares.values():
            self._drop(spare)
        proxies = [self._proxy(copy) for copy in range(1, self._copies)]
        for proxy in proxies:
            proxy.start_building()
        description = super().describe()
        for proxy in proxies:
            self._begin(Stage.CONSTRUCTION)
            own: Description = proxy.result()
            if own.action_space != description.action_space:
                raise ValueError(
                    f"a spare has the action space {own.action_space}, "
                    f"where {description.action_space} was expected"
                )
        return description

    def reset(self, seed: int | None, options: Parcel | None) -> tuple[Instance, Any, Any]:
        self.episode[0] = self.episode[0] + 1 if seed is None else 0
        self._spares[self._copy] = _Spare(cast(Proxy, self._instance), self._resets_of_instance)
        self._instance, self._copy = None, self.episode[0] % self._copies
        incoming = self._spares[self._copy]
        if options is not None or incoming.plan != self._plan(0):
            self._prepare(0, options)
        del self._spares[self._copy]
        assert incoming.proxy is not None
        self._instance, self._resets_of_instance = incoming.proxy, incoming.resets
        self.top_up()
        if self._journals:
            self.start = self._fresh_seed(), None
        self._begin(Stage.RESET)
        observation, info = incoming.proxy.result()
        return incoming.proxy, observation, info

    def discard_all(self) -> None:
        self._behind.discard(self)
        for spare in self._spares.values():
            self._drop(spare)
        self.discard()

    def begin_again(self, settings: list[Setting]) -> Instance:
        self.discard()
        self._copy = self.episode[0] % self._copies
        self._drop(self._spares.pop(self._copy, _Spare()))
        self._behind.add(self)
        return super().begin_again(settings)

    def apply(self, setting: Setting) -> Any:
        result = super().apply(setting)
        self._settings_version += 1
        for spare in self._spares.values() if setting.method != "reset_options" else ():
            spare.owed.append(setting)
            if len(spare.owed) > _MOST_OWED:
                spare.owed = list(self.history.settings)
        if self.history.root_seed is not None:
            self._behind.add(self)
        return result

    def top_up(self) -> None:
        """Gives every spare its reset. One that is busy with an outdated reset is left for later,
        so that settings that change on every step pile no work up."""
        self._behind.discard(self)
        for ahead in range(1, self._copies):
            spare = self._spares[(self._copy + ahead) % self._copies]
            if spare.plan == self._plan(ahead):
                continue
            if spare.plan and spare.proxy and not spare.proxy.ready():
                self._behind.add(self)
                continue
            with suppress(OSError):  # No process can be had now. Its turn will try again, or raise.
                self._prepare(ahead, None)

    def distrust(self) -> None:
        """The next reset goes to another copy, and so would not find out if this one is broken."""
        self.discard()

    def close(self) -> None:
        self._behind.discard(self)
        with ExitStack() as each_in_any_case:
            while self._spares:
                _, spare = self._spares.popitem()
                if spare.proxy is not None:
                    each_in_any_case.callback(spare.proxy.close)
                    each_in_any_case.callback(self._begin, Stage.CLOSE)
            super().close()

    def _plan(self, ahead: int) -> _Plan:
        return _Plan(self.history.root_seed, self.episode[0] + ahead, self._settings_version)

    def _prepare(self, ahead: int, options: Parcel | None) -> None:
        copy = (self._copy + ahead) % self._copies
        spare = self._spares[copy]
        if spare.plan and spare.proxy:
            self._begin(Stage.RESET)
            try:
                spare.proxy.result()
            except Exception as error:
                log.warning("A spare of environment %d failed unused: %r", self.env_id, error)
                self._drop(spare)
        spare.plan = None
        if spare.resets == self._recycle_after:
            self._drop(spare)
        proxy = self._proxy(copy)
        options = options or self.history.settings.reset_options
        proxy.start_reset(spare.owed, self._fresh_seed(ahead), options)
        spare.plan, spare.owed = self._plan(ahead), []
        spare.resets += 1

    def _proxy(self, copy: int) -> Proxy:
        spare = self._spares[copy]
        if spare.proxy is None:
            self._begin(Stage.CONSTRUCTION)
            spare.proxy = cast(Proxy, self._build(copy))
            spare.resets, spare.owed = 0, list(self.history.settings)
        return spare.proxy

    def _drop(self, spare: _Spare) -> None:
        proxy, spare.proxy, spare.plan = spare.proxy, None, None
        self._let_go(proxy)
