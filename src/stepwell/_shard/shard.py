"""Serves a pool's requests for one block of environments."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from stepwell._errors import EnvTimeoutError, WorkerDiedError
from stepwell._schema.actions import PackedActions
from stepwell._schema.table import Schema, Table
from stepwell._shard.instance import Instance
from stepwell._shard.journal import Episode, Journal
from stepwell._shard.messages import (
    Description,
    Event,
    Extras,
    Failure,
    Parcel,
    Replay,
    Reply,
    Request,
    ShardSpec,
)
from stepwell._shard.packing_watch import PackingWatch
from stepwell._shard.prefetch import PrefetchingSlot
from stepwell._shard.progress import Progress
from stepwell._shard.settings import Setting
from stepwell._shard.slot import History, SavedEnv, Slot
from stepwell._shard.stepper import Stepper
from stepwell._supervisor.deadlines import Stage
from stepwell._supervisor.restarts import Verdict


class Interrupted(BaseException):
    """Raised in a worker to get it out of a call that holds up closing."""


@dataclass(frozen=True)
class Host:
    """What a transport provides to the shard it runs."""

    progress: Progress
    build: Callable[[int, Parcel, int], Instance]
    """From an index, a factory and the number of the copy. With prefetch it gives a `Proxy`."""
    open_buffer: Callable[[Any], memoryview]
    packing_watch: PackingWatch | None = None


class Shard:
    """In requests, `subset` lists rows of the block, and `None` means all of them."""

    _stepper: Stepper
    _table: Table
    _journal: Journal | None = None

    def __init__(self, spec: ShardSpec, host: Host) -> None:
        self._spec = spec
        self._host = host
        self._events: list[Event] = []
        self._behind: set[PrefetchingSlot] = set()
        new_slot = partial(PrefetchingSlot, behind=self._behind) if spec.rules.prefetch else Slot
        self._slots: list[Slot] = [
            new_slot(
                env_id,
                partial(host.build, env_id, factory),
                partial(host.progress.begin, row),
                spec.rules,
            )
            for row, (env_id, factory) in enumerate(zip(spec.block, spec.factories, strict=True))
        ]
        self._steps_until_sample = 1 if host.packing_watch else -1

    def handle(self, request: Request) -> Reply:
        if request[0] != "step":
            result = getattr(self, request[0])(*request[1:])
        else:
            self._steps_until_sample -= 1
            step = self._stepper.step if self._steps_until_sample else self._sampled_step
            result = step(request[1], request[2])
        if self._behind:
            for slot in list(self._behind):
                slot.top_up()
        if self._events:
            events = self._events.copy()
            self._events.clear()
            return result, events
        return None if result is None else (result, [])

    def build(self) -> list[Description]:
        """Stops at the first failure, as the rest would usually repeat it."""
        descriptions: list[Description] = []
        for slot in self._slots:
            description = self._first_build(slot)
            if description is None:
                break
            # Repeats of one object are pickled once, which counts with thousands of environments.
            alike = descriptions and _alike(descriptions[0], description)
            descriptions.append(descriptions[0] if alike else description)
        return descriptions

    def attach(self, schema: Schema, buffer_handle: Any) -> None:
        """The table has either the whole pool's rows, or those of this block alone."""
        block = self._spec.block
        rows = range(len(block)) if schema.num_envs == len(block) else block
        self._table = Table(schema, self._host.open_buffer(buffer_handle), rows)
        for row, slot in enumerate(self._slots):
            slot.episode = self._table.episodes.data[row : row + 1]
        if schema.with_journal:
            self._journal = Journal(self._table, schema, self._spec.block.start, warns=False)
        self._stepper = Stepper(
            self._slots,
            self._table,
            schema,
            self._spec.rules,
            self._host.progress,
            self._events,
            self._journal,
        )

    def take_over(
        self,
        histories: list[History],
        variable: list[list[Any]],
        lost: dict[int, Episode | str | None],
        cause: str,
    ) -> None:
        """Continues for a dead worker. `lost` has the rows that were in use, each with its episode
        or the reason why there is none; or with `None` if it is to be restarted."""
        for slot, history in zip(self._slots, histories, strict=True):
            slot.history = history
        self._table.observations.write_variable(self._rows(None), variable)
        recovery = self._stepper.recovery
        for row, episode in lost.items():
            if episode is None:
                recovery.restart(row, cause)
            replayed = episode is not None and recovery.replay(row, episode, cause)
            self._stepper.resume(row, lost=not replayed)

    def restore(self, subset: None, saved: list[SavedEnv]) -> Extras:
        for row, own in enumerate(saved):
            self._restore(row, own)
        rows, observations = self._rows(subset), self._table.observations
        return [], observations.read_variable(rows), list(rows), {}

    def reset(
        self,
        subset: list[int] | None,
        root_seeds: list[int],
        seeds: list[int | None],
        options: list[Parcel | None],
    ) -> Extras | None:
        for row, root_seed in zip(self._rows(subset), root_seeds, strict=True):
            self._slots[row].history.root_seed = root_seed
        return self._stepper.reset(subset, seeds, options)

    def call(self, subset: list[int] | None, name: str, arguments: Parcel) -> list[Any]:
        stage = Stage.RENDER if name == "render" else Stage.CALL
        return self._ask(subset, stage, lambda instance: instance.call(name, arguments))

    def map(self, subset: list[int] | None, function: Parcel) -> list[Any]:
        return self._ask(subset, Stage.CALL, lambda instance: instance.run(function))

    def get_attr(self, subset: list[int] | None, name: str) -> list[Any]:
        return self._ask(subset, Stage.CALL, lambda instance: instance.get_attr(name))

    def apply(self, subset: list[int] | None, settings: list[Setting]) -> list[Any]:
        def apply(row: int, setting: Setting) -> Any:
            slot = self._slots[row]
            before = copy.copy(slot.history.settings)
            result = slot.apply(setting)
            if self._journal:
                self._journal.note_setting(row, setting, before)
            return result

        return [
            self._guarded(row, partial(apply, row, setting))
            for row, setting in zip(self._rows(subset), settings, strict=True)
        ]

    def discard(self, subset: list[int] | None) -> list[None]:
        return [self._guarded(row, self._slots[row].discard_all) for row in self._rows(subset)]

    def take_back(self, subset: list[int] | None) -> None:
        """After an interrupt, so that a checkpoint holds the state from before the request."""
        if self._journal:
            self._stepper.take_back(subset)

    def close(self) -> None:
        for row, slot in enumerate(self._slots):
            try:
                self._guarded(row, slot.close)
            except Interrupted:
                continue  # Its block-mates must be closed all the same.

    def _first_build(self, slot: Slot) -> Description | None:
        streak = 0
        while True:
            try:
                return slot.describe()
            except Exception as error:
                streak += 1
                verdict = self._spec.rules.restart_policy.decide(streak, retried=True)
                self._events.append(
                    Failure(slot.env_id, Stage.CONSTRUCTION, error, streak, verdict)
                )
                if verdict is Verdict.RAISE:
                    return None
                slot.discard()

    def _restore(self, row: int, saved: SavedEnv) -> None:
        table, journal, recovery = self._table, self._journal, self._stepper.recovery
        assert journal is not None
        self._slots[row].replace_history(saved.history)
        recovery.unreported.pop(row, None)
        for name, value in {
            **saved.row,
            "reward": 0,
            "has_final": 0,
            "info": 0,
            "failure_streak": 0,
        }.items():
            table.columns[name][row] = value
        journal.forget(row)
        for observation in saved.last_observation:
            table.observations.write(row, observation)
            self._slots[row].discard()
            self._stepper.resume(row, lost=True)
        if saved.episode is None:
            return
        if isinstance(saved.episode, Episode):
            journal.begin(row, *saved.episode.start[:2], options_were_given=True)
            table.columns["steps"][row] = len(saved.episode.actions)
        if obstacle := recovery.rehearse(row, saved.episode):
            self._events.append(Replay(self._slots[row].env_id, obstacle))
            self._slots[row].discard()
            journal.forget(row)
            return
        table.observations.write(row, recovery.rehearsal.table.observations.read_one(0))
        for name in ("terminated", "truncated", "digest"):
            table.columns[name][row] = recovery.rehearsal.table.columns[name][0]
        self._stepper.resume(row, lost=False)

    def _rows(self, subset: list[int] | None) -> Sequence[int]:
        return subset or range(len(self._slots))

    def _ask(
        self, subset: list[int] | None, stage: Stage, question: Callable[[Instance], Any]
    ) -> list[Any]:
        def ask(row: int) -> Any:
            instance = self._slots[row].live()
            self._host.progress.begin(row, stage)
            return question(instance)

        return [self._guarded(row, partial(ask, row)) for row in self._rows(subset)]

    def _guarded(self, row: int, action: Callable[[], Any]) -> Any:
        slot = self._slots[row]
        while True:
            try:
                return action()
            except Exception as error:
                activity = self._host.progress.activity()
                stage = activity.stage if activity else None
                # An instance's own process is gone, and with it a running episode.
                lost = isinstance(error, WorkerDiedError | EnvTimeoutError)
                if not lost or stage is Stage.CLOSE:
                    self._events.append(Failure(slot.env_id, stage, error))
                    return None
                if not self._stepper.survives(row, error):
                    return None

    def _sampled_step(self, subset: list[int] | None, actions: PackedActions) -> Extras | None:
        watch = self._host.packing_watch
        assert watch is not None
        with watch.sampling(len(self._rows(subset))):
            extras = self._stepper.step(subset, actions)
        if harm := watch.harm():
            self._events.append(harm)
        else:
            self._steps_until_sample = watch.gap
        return extras


def _alike(one: Description, other: Description) -> bool:
    return bool(
        one.observation_space == other.observation_space
        and one.action_space == other.action_space
        and one.reward_space == other.reward_space
        and one.roster == other.roster
        and (one.max_episode_steps, one.wrappers) == (other.max_episode_steps, other.wrappers)
        and repr(one.spec) == repr(other.spec)
    )
