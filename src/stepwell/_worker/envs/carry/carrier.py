"""Decides when one environment's carried state is taken, and hands it to later instances."""

import difflib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from stepwell._protocol.carried import Carried, attribute_of
from stepwell._protocol.config import WorkerConfig
from stepwell._protocol.payloads import ByReference
from stepwell._protocol.replies import CarriedState, CarryEvent, Failure, InitialState, NotCarried
from stepwell._protocol.settings import Setting
from stepwell._protocol.state import History
from stepwell._worker.envs.carry import layers
from stepwell._worker.envs.carry.files import Outputs
from stepwell._worker.envs.carry.known import ESSENTIAL
from stepwell._worker.envs.instance import Instance


class Carrier:
    """Keeps `history.carried` at the state with which the running episode began.

    State is taken before a reset, and kept only once that has worked or the episode is given up:
    a replay after a failed reset needs the state of the episode before.

    Attributes:
        is_on: Whether state is taken at each reset.
        allows_spares: Whether instances take turns. Only records then pass between them, as a
            spare's reset comes too early for any state that it depends on.
        unsent: What the pool has yet to be told. `on_unsent` is called when that grows.
    """

    def __init__(self, env_id: int, config: WorkerConfig, on_unsent: Callable[[], None]) -> None:
        self.is_on = False
        self.allows_spares = bool(config.prefetch)
        self.unsent: list[CarryEvent | Failure] = []
        self._env_id = env_id
        self._config = config
        self._on_unsent = on_unsent
        self._history = History()
        self._taken: Carried | None = None
        self._logs_match = False
        """Whether the instance's lists are known to begin with the history's logs."""
        self._reported: set[str] = set()

    @property
    def has_state(self) -> bool:
        carried = self._history.carried
        return bool(carried and (carried.values or carried.records))

    @property
    def latest(self) -> Carried | None:
        """The state that was taken last, whether or not it has been kept."""
        carried = self._history.carried
        return carried.followed_by(self._taken) if carried and self._taken else carried

    def settings_around_latest(self) -> tuple[list[Setting], list[Setting]]:
        """Return the settings from before `latest` was taken, and those from after."""
        settings = self._history.settings
        return (list(settings), []) if self._taken else settings.around_mark()

    def follow(self, history: History) -> None:
        """Work on this history from now on."""
        config, self._history = self._config, history
        self._taken, self._logs_match = None, False
        self.unsent.clear()
        is_essential = bool(essential(history.carried, config.carry))
        self.is_on = self.has_state and (config.replaces_instances or is_essential)
        self.allows_spares = bool(config.prefetch) and not is_essential

    def inspect_first(self, instance: Instance, history: History) -> None:
        """Find out what a newly built environment carries. Raise if a name in `carry` can't be."""
        names = self._config.carry
        carried, problems = instance.carry(layers.take, layers.Take(names, {}))
        for label, problem in problems.items():
            if attribute_of(label) in names:
                raise layers.refusal(label, problem)
        if self._config.prefetch and not essential(carried, names):
            carried = replace(carried, values={})
        history.carried = carried if carried.values or carried.records else None
        self.follow(history)
        if history.carried or names:
            found = {attribute_of(it) for it in [*carried.values, *carried.records, *carried.logs]}
            missing = [name for name in names if name not in found]
            present = _run(instance, layers.all_names, None) if missing else []
            close = {name: difflib.get_close_matches(name, present, 1) for name in missing}
            self._report(InitialState(self._env_id, history.carried, close))

    def note_built(self, instance: Instance) -> None:
        if self._config.carry:
            instance.carry(layers.note_built, self._config.carry)

    def take(self, instance: Instance, only_records: bool = False) -> None:
        """Read an instance's state, to be kept or discarded."""
        carried = self._history.carried
        assert carried is not None
        request = layers.Take(self._config.carry, self.counts() if self._logs_match else {})
        taken, problems = instance.carry(layers.take, request)
        if request.have and _paths(taken) != _paths(carried):  # Each spare has a file of its own.
            taken, problems = instance.carry(layers.take, request._replace(have={}))
        for label, problem in problems.items():
            if attribute_of(label) in self._config.carry:
                # A restart would not mend it, so the caller gets it under any failure policy.
                self._report(Failure(self._env_id, None, layers.refusal(label, problem)))
            elif label not in self._reported:
                self._reported.add(label)
                self._report(NotCarried(self._env_id, label, problem))
        self._taken = replace(taken, values=None) if only_records or self.allows_spares else taken

    def counts(self) -> dict[str, int]:
        """Return, by label, how many entries each of the history's logs has had."""
        carried = self._history.carried
        return {label: log.stop for label, log in carried.logs.items()} if carried else {}

    def keep(self) -> None:
        """Make the state that was taken last the history's."""
        if self._taken:
            taken, self._taken, self._logs_match = self._taken, None, True
            self._history.update_carried(taken)
            self._report(CarriedState(self._env_id, taken))

    def discard(self) -> None:
        self._taken = None

    def give(self, instance: Instance, request: layers.Put) -> None:
        """Fill an instance that is about to be reset."""
        if request.carried.logs:
            self._logs_match = False
        if self.has_state:
            instance.carry(layers.put, request)

    def hand_over(self, spare: Instance, counts: dict[str, int]) -> None:
        """Give a spare, whose lists have had `counts` entries, what the others have recorded."""
        if carried := self._history.carried:
            logs = {
                label: log.since(counts.get(label, 0))
                for label, log in carried.logs.items()
                if attribute_of(label) != "file"
            }
            update = Carried(None, carried.records, logs)
            spare.carry(layers.put, layers.Put(update, adds_to_logs=True))

    def confirm_replay(self, instance: Instance) -> None:
        if self.has_state and Outputs.MONITOR in layers.outputs_of(self._history.carried):
            _run(instance, layers.confirm_replay, None)

    def _report(self, event: CarryEvent | Failure) -> None:
        self.unsent.append(event)
        self._on_unsent()


def essential(carried: Carried | None, names: tuple[str, ...]) -> list[str]:
    """Return the labels that the user has named, or whose loss would spoil a run or its files."""
    labels = [*(carried.values or ()), *(carried.records or ())] if carried else []
    return [label for label in labels if attribute_of(label) in {*ESSENTIAL, *names}]


def _paths(carried: Carried) -> list[str | None]:
    return [it for label, it in (carried.records or {}).items() if attribute_of(label) == "path"]


def _run(instance: Instance, function: Callable[[Any, Any], Any], argument: Any) -> Any:
    return instance.run(function, ByReference(argument))
