"""The journal: for each environment of a block, how its episode began and what it was given since.

A shard and its pool each keep one. The table holds the start of each episode, its number of steps
and its digest. The actions are kept as the requests that carried them, so that noting a step of
a whole block is one `append`, and they are taken apart only when an episode is needed.
"""

import secrets
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from stepwell._errors import log
from stepwell._schema.actions import ActionCodec, PackedActions
from stepwell._schema.table import Schema, Table
from stepwell._schema.tree import Tree
from stepwell._shard.messages import GeneratorState, Parcel
from stepwell._shard.settings import Setting, Settings

MAX_STEPS = 250_000
MAX_ACTION_BYTES = 32 << 20

NO_EPISODE = "it has had no reset since it was built or failed"

_FIRST_TRIM = 512

# A start: a serial number, its kind, whether the caller gave options, and then either a seed or
# the state of a PCG64, which is Gymnasium's generator.
_START = struct.Struct("<QB?16s16sBI")
_ABSENT, _SEEDED, _CONTINUED, _UNKNOWN = range(4)


class Start(NamedTuple):
    """What a reset was given."""

    seed: int | None
    generator: GeneratorState
    """That of `np_random` just before an unseeded reset."""
    options: Parcel | None


@dataclass(frozen=True)
class Episode:
    """All that is needed to run an episode again, up to now."""

    start: Start
    settings: list[Setting]
    """Those in force at the start."""
    changes: list[tuple[int, Setting]] = field(default_factory=list)
    """Later settings, each with the number of steps before it."""
    actions: list[Any] = field(default_factory=list)
    digest: int | None = None
    """`None` if its reset never returned."""


class Journal:
    def __init__(self, table: Table, schema: Schema, first_id: int, warns: bool) -> None:
        self._steps, self._digests = table.columns["steps"], table.columns["digest"]
        self._step_cells: Any = self._steps.data
        self._backed_up_steps = table.backups.get("steps", self._steps)
        self._starts = [row.data for row in table.columns["start"]]
        self._codec = ActionCodec(schema.action_space)
        self._rows = range(len(self._starts))
        self._first_id = first_id
        self._warns = warns
        action_bytes = sum(
            64 if leaf.shape is None else 8 * int(np.prod(leaf.shape))
            for leaf in Tree(schema.action_space).leaves
        )
        self._max_steps = min(MAX_STEPS, MAX_ACTION_BYTES // max(action_bytes, 1))
        self._serial = secrets.randbits(62)
        self._requests: list[tuple[list[int] | None, PackedActions]] = []
        self._trim_at = _FIRST_TRIM
        self._given_options: dict[int, Parcel | None] = {}
        self._written_out: dict[int, tuple[int, Episode]] = {}
        """By row: an episode that settings have changed or that was adopted, with its serial."""
        self._warned_of: dict[int, int] = {}

    def note_step(self, subset: list[int] | None, actions: PackedActions) -> None:
        """Once the table shows its results."""
        self._requests.append((subset, actions))
        if len(self._requests) >= self._trim_at:
            self._trim()

    def note_options(self, rows: Iterable[int], options: Iterable[Parcel | None]) -> None:
        """Those that the caller gave to a reset."""
        self._given_options.update(zip(rows, options, strict=True))

    def note_setting(self, row: int, setting: Setting, before: Settings) -> None:
        serial, kind, *_ = _START.unpack_from(self._starts[row])
        if kind != _ABSENT:
            episode = self._outline(row, before)
            self._written_out[row] = serial, episode
            if setting.method != "reset_options" and len(episode.changes) <= self._max_steps:
                episode.changes.append((int(self._steps[row]), setting))

    def begin(
        self, row: int, seed: int | None, generator: GeneratorState, options_were_given: bool
    ) -> None:
        fields = _UNKNOWN, options_were_given, b"", b"", 0, 0
        if seed is not None:
            if seed.bit_length() <= 256:
                raw = seed.to_bytes(32)
                fields = _SEEDED, options_were_given, raw[:16], raw[16:], 0, 0
        elif generator and generator["bit_generator"] == "PCG64":
            inner = generator["state"]
            state, increment = inner["state"].to_bytes(16), inner["inc"].to_bytes(16)
            spare = generator["has_uint32"], generator["uinteger"]
            fields = _CONTINUED, options_were_given, state, increment, *spare
        self._serial += 1
        _START.pack_into(self._starts[row], 0, self._serial, *fields)
        self._step_cells[row] = 0

    def forget(self, row: int) -> None:
        """Its episode has been cut short."""
        _START.pack_into(self._starts[row], 0, 0, _ABSENT, False, b"", b"", 0, 0)

    def adopt(self, row: int, episode: Episode) -> None:
        """Goes on with an episode that the table shows, and that another journal noted."""
        serial = _START.unpack_from(self._starts[row])[0]
        self._written_out[row] = serial, replace(episode, changes=list(episode.changes))

    def episodes(self, settings: dict[int, Settings]) -> dict[int, Episode | str]:
        """For each of these rows, its episode or the reason why there is none."""
        obstacles = {row: reason for row in settings if (reason := self._obstacle(row))}
        outlines = {r: self._outline(r, own) for r, own in settings.items() if r not in obstacles}
        missing = {row: self._steps[row] - len(each.actions) for row, each in outlines.items()}
        latest_first: dict[int, list[Any]] = {row: [] for row in outlines}
        wanted = {row for row in missing if missing[row] > 0}
        for subset, packed in reversed(self._requests):
            if not wanted:
                break
            for row, action in zip(subset or self._rows, self._codec.unpack(packed), strict=True):
                if row in wanted:
                    latest_first[row].append(action)
                    if len(latest_first[row]) == missing[row]:
                        wanted.remove(row)
        whole = {
            row: replace(
                each, actions=each.actions + latest_first[row][::-1], digest=int(self._digests[row])
            )
            for row, each in outlines.items()
        }
        return {**whole, **obstacles}

    def _obstacle(self, row: int) -> str | None:
        serial, kind, *_ = _START.unpack_from(self._starts[row])
        if kind == _ABSENT:
            return NO_EPISODE
        known_serial, episode = self._written_out.get(row, (None, None))
        changes = len(episode.changes) if episode and known_serial == serial else 0
        if max(self._steps[row], changes) > self._max_steps:
            return f"its episode has outgrown the journal's limit of {self._max_steps:,} steps"
        return None

    def _outline(self, row: int, settings: Settings) -> Episode:
        """Its episode, less the actions that are in the requests."""
        serial, kind, given, first, second, has_spare, spare = _START.unpack_from(self._starts[row])
        if row in self._written_out and self._written_out[row][0] == serial:
            return self._written_out[row][1]
        seed = int.from_bytes(first + second) if kind == _SEEDED else None
        generator = None
        if kind == _CONTINUED:
            state = {"state": int.from_bytes(first), "inc": int.from_bytes(second)}
            generator = {"bit_generator": "PCG64", "state": state}
            generator |= {"has_uint32": has_spare, "uinteger": spare}
        options = self._given_options.get(row) if given else settings.reset_options
        return Episode(Start(seed, generator, options), list(settings))

    def _trim(self) -> None:
        """Drops the requests that no running episode needs."""
        # The shard may be writing the table. If it dies, the backup is what counts.
        needs = np.maximum(self._steps.copy(), self._backed_up_steps)
        for row in np.flatnonzero(needs > self._max_steps).tolist():
            needs[row] = 0
            self._warn_of(row)
        self._requests = _latest(self._requests, needs.tolist())
        self._trim_at = max(_FIRST_TRIM, 2 * len(self._requests))

    def _warn_of(self, row: int) -> None:
        serial = _START.unpack_from(self._starts[row])[0]
        if self._warns and self._warned_of.get(row) != serial and (reason := self._obstacle(row)):
            self._warned_of[row] = serial
            log.warning("Environment %d can't be replayed: %s.", self._first_id + row, reason)


def _latest(requests: Sequence[tuple[Any, Any]], needs: list[int]) -> list[tuple[Any, Any]]:
    """The fewest that hold each row's last `needs[row]` actions."""
    most = max(needs)
    kept, for_everyone = [], 0
    for request in reversed(requests):
        if for_everyone >= most:
            break
        if request[0] is None:
            for_everyone += 1
            kept.append(request)
        elif any([needs[row] > for_everyone for row in request[0]]):
            for row in request[0]:
                needs[row] -= 1
            kept.append(request)
            most = max(needs)
    return kept[::-1]
