"""Records how each episode of a block began, and what its environment has been given since.

A worker and its pool each keep a journal: the worker's serves to replay after an exception, and
the pool's after a death and for checkpoints. The table holds the start of each episode, its number
of steps and its digest. `ActionLog` holds the actions.
"""

import secrets
import struct
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stepwell._buffers.actions import ActionCodec, PackedActions
from stepwell._buffers.table import Schema, Table
from stepwell._errors import log
from stepwell._protocol.carried import Carried
from stepwell._protocol.payloads import Payload
from stepwell._protocol.settings import Setting, Settings
from stepwell._protocol.sizes import MAX_KEPT_BYTES
from stepwell._protocol.state import Episode, FailedCall, GeneratorState, History, Reproducer, Start
from stepwell._worker.recovery.action_log import ActionLog

MAX_STEPS = 250_000

NO_EPISODE = "it has had no reset since it was built or failed"
_TOO_LARGE = f"its episode has outgrown the journal's limit of {MAX_KEPT_BYTES >> 20} MiB"

# A start: a serial number, its kind, whether the caller gave options, and then either a seed or
# the state of a PCG64, which is Gymnasium's generator.
_START = struct.Struct("<QB?16s16sBI")
_ABSENT, _SEEDED, _CONTINUED, _UNKNOWN, _INTERRUPTED = range(5)


@dataclass
class _WrittenOut:
    """An episode that settings have changed or that was adopted, less the actions in the log."""

    serial: int
    episode: Episode
    size: int = 0
    """The bytes of its settings, which are dropped once they pass the limit."""


class Journal:
    """Records the running episodes of one block, so that they can be replayed.

    If it `warns`, which only the pool's does, it logs each episode that grows too long to keep.
    """

    def __init__(self, table: Table, schema: Schema, first_id: int, warns: bool) -> None:
        self._steps, self._digests = table.columns["steps"], table.columns["digest"]
        self._steps_view: Any = self._steps.data
        self._backed_up_steps = table.backups.get("steps", self._steps)
        self._starts = [row.data for row in table.columns["start"]]
        self._actions = ActionLog(ActionCodec(schema.action_space), len(self._starts))
        self._first_id = first_id
        self._warns = warns
        self._serial = secrets.randbits(62)
        self._given_options: dict[int, Payload | None] = {}
        self._written_out: dict[int, _WrittenOut] = {}
        self._warned_of: dict[int, int] = {}

    def note_step(self, rows: list[int] | None, actions: PackedActions) -> None:
        """Record the actions of a step, once the table shows its results."""
        if self._actions.append(rows, actions):
            self._compact()

    def note_steps(self, rows: list[int] | None, steps: list[PackedActions]) -> None:
        """Record the actions of many steps, once the table shows the last of them."""
        if self._actions.extend(rows, steps):
            self._compact()

    def note_options(self, rows: Iterable[int], options: Iterable[Payload | None]) -> None:
        """Record the options that the caller gave to a reset."""
        self._given_options.update(zip(rows, options, strict=True))

    def note_setting(self, row: int, setting: Setting, before: Settings) -> None:
        """Record a setting that changes a running episode. `before` are the settings until now."""
        serial, kind, *_ = _START.unpack_from(self._starts[row])
        if kind == _ABSENT or before.obstacle:
            return
        own = self._running(row) or _WrittenOut(serial, self._outline(row, before))
        self._written_out[row] = own
        if setting.method != "reset_options":
            own.episode.changes.append((int(self._steps[row]), setting))
            own.size += setting.size
            if own.size > MAX_KEPT_BYTES:
                own.episode.changes.clear()
                self._warn_of(row, _TOO_LARGE)

    def begin(
        self, row: int, seed: int | None, generator: GeneratorState, options_were_given: bool
    ) -> None:
        """Record that a new episode has begun, from a seed or else from a generator's state."""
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
        self._steps_view[row] = 0

    def forget(self, row: int) -> None:
        """Record that a row's episode has been cut short."""
        _START.pack_into(self._starts[row], 0, 0, _ABSENT, False, b"", b"", 0, 0)

    def serial(self, row: int) -> int:
        """Return a number that changes whenever the row begins an episode."""
        return int(_START.unpack_from(self._starts[row])[0])

    def note_interrupted(self, row: int) -> None:
        """Record that a row's episode goes on after a call that the journal lacks."""
        _START.pack_into(self._starts[row], 0, 0, _INTERRUPTED, False, b"", b"", 0, 0)

    def adopt(self, row: int, episode: Episode) -> None:
        """Go on with an episode that the table shows, and that another journal noted."""
        own = replace(episode, changes=list(episode.changes))
        size = sum(setting.size for _, setting in own.changes)
        self._written_out[row] = _WrittenOut(self.serial(row), own, size)

    def episode(self, row: int, settings: Settings) -> Episode | str:
        """Return a row's running episode, or the reason why there is none."""
        if obstacle := settings.obstacle or self._obstacle(row):
            return obstacle
        if not self._actions.is_compact:
            self._compact()
        outline = self._outline(row, settings)
        later = self._actions.latest(row, count := int(self._steps[row]) - len(outline.actions))
        if len(later) < count:
            return _TOO_LARGE
        return replace(outline, actions=outline.actions + later, digest=int(self._digests[row]))

    def reproducer(
        self, row: int, history: History, call: FailedCall, latest: Carried | None
    ) -> Reproducer | str:
        """Return how to meet a failure of `call` again, or the reason why that is not known.

        `latest` is the carried state that was taken last, perhaps for the reset that failed.
        """
        reset, settings = call.reset, history.settings
        if settings.obstacle:
            return settings.obstacle
        if reset is not None and reset.options is None:
            reset = reset._replace(options=settings.reset_options)
        episode = self.episode(row, settings)
        if reset is not None and (reset.seed is not None or isinstance(episode, str)):
            values = (latest and latest.values) or {}
            return Reproducer(Episode(reset, list(settings)), [], carried=values)
        if isinstance(episode, str):
            return episode
        # An unseeded reset depends on where the episode before it left the generator.
        options, values = reset.options if reset else None, history.values_for(episode)
        return Reproducer(episode, call.actions, reset is not None, options, values)

    def _obstacle(self, row: int) -> str | None:
        """Return why a row's episode can't be replayed, or `None` if it can."""
        kind = _START.unpack_from(self._starts[row])[1]
        if kind == _ABSENT:
            return NO_EPISODE
        if kind == _INTERRUPTED:
            return "its episode went on after Ctrl-C had cut a call short"
        if self._steps[row] > MAX_STEPS:
            return f"its episode has outgrown the journal's limit of {MAX_STEPS:,} steps"
        own = self._running(row)
        return _TOO_LARGE if own and own.size > MAX_KEPT_BYTES else None

    def _running(self, row: int) -> _WrittenOut | None:
        own = self._written_out.get(row)
        return own if own and own.serial == self.serial(row) else None

    def _outline(self, row: int, settings: Settings) -> Episode:
        """Return a row's episode, less the actions that are in the log."""
        if own := self._running(row):
            return own.episode
        _, kind, given, first, second, has_spare, spare = _START.unpack_from(self._starts[row])
        seed = int.from_bytes(first + second) if kind == _SEEDED else None
        generator = None
        if kind == _CONTINUED:
            state = {"state": int.from_bytes(first), "inc": int.from_bytes(second)}
            generator = {"bit_generator": "PCG64", "state": state}
            generator |= {"has_uint32": has_spare, "uinteger": spare}
        options = self._given_options.get(row) if given else settings.reset_options
        return Episode(Start(seed, generator, options), list(settings))

    def _compact(self) -> None:
        """Drop the actions that no running episode needs."""
        # The worker may be writing the table. If it dies, the backup is what counts.
        needs = np.maximum(self._steps.copy(), self._backed_up_steps)
        for row in np.flatnonzero(needs > MAX_STEPS).tolist():
            needs[row] = 0
            self._warn_of(row, self._obstacle(row))
        room = [MAX_KEPT_BYTES] * len(needs)
        for row in self._written_out:
            room[row] -= own.size if (own := self._running(row)) else 0
        for row in self._actions.compact(needs.tolist(), room):
            # After its last step, the backup still shows an episode that has been warned of.
            self._warn_of(row, _TOO_LARGE if self._steps[row] == needs[row] else None)

    def _warn_of(self, row: int, reason: str | None) -> None:
        """Log that a row's episode can't be replayed, once for each episode."""
        if self._warns and reason and self._warned_of.get(row) != self.serial(row):
            self._warned_of[row] = self.serial(row)
            log.warning("Environment %d can't be replayed: %s.", self._first_id + row, reason)
