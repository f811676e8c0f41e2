"""Records how each episode of a block began, and what its environment has been given since.

A worker and its pool each keep a journal: the worker's serves to replay after an exception, and
the pool's after a death and for checkpoints. The table holds the start of each episode, its number
of steps and its digest. `ActionLog` holds the actions.
"""

import secrets
import struct
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from stepwell._buffers.actions import ActionCodec, PackedActions
from stepwell._buffers.table import Schema, Table
from stepwell._buffers.tree import Tree
from stepwell._errors import log
from stepwell._protocol.carried import Carried
from stepwell._protocol.payloads import Payload
from stepwell._protocol.settings import Setting, Settings
from stepwell._protocol.state import Episode, FailedCall, GeneratorState, History, Reproducer, Start
from stepwell._recovery.action_log import ActionLog

MAX_STEPS = 250_000
MAX_ACTION_BYTES = 32 << 20

NO_EPISODE = "it has had no reset since it was built or failed"

# A start: a serial number, its kind, whether the caller gave options, and then either a seed or
# the state of a PCG64, which is Gymnasium's generator.
_START = struct.Struct("<QB?16s16sBI")
_ABSENT, _SEEDED, _CONTINUED, _UNKNOWN, _INTERRUPTED = range(5)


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
        action_bytes = sum(
            64 if leaf.shape is None else 8 * int(np.prod(leaf.shape))
            for leaf in Tree(schema.action_space).leaves
        )
        self._max_steps = min(MAX_STEPS, MAX_ACTION_BYTES // max(action_bytes, 1))
        self._serial = secrets.randbits(62)
        self._given_options: dict[int, Payload | None] = {}
        self._written_out: dict[int, tuple[int, Episode]] = {}
        """By row: an episode that settings have changed or that was adopted, with its serial."""
        self._warned_of: dict[int, int] = {}

    def note_step(self, rows: list[int] | None, actions: PackedActions) -> None:
        """Record the actions of a step, once the table shows its results."""
        if self._actions.append(rows, actions):
            self._compact()

    def note_options(self, rows: Iterable[int], options: Iterable[Payload | None]) -> None:
        """Record the options that the caller gave to a reset."""
        self._given_options.update(zip(rows, options, strict=True))

    def note_setting(self, row: int, setting: Setting, before: Settings) -> None:
        """Record a setting that changes a running episode. `before` are the settings until now."""
        serial, kind, *_ = _START.unpack_from(self._starts[row])
        if kind != _ABSENT:
            episode = self._outline(row, before)
            self._written_out[row] = serial, episode
            if setting.method != "reset_options" and len(episode.changes) <= self._max_steps:
                episode.changes.append((int(self._steps[row]), setting))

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
        serial = _START.unpack_from(self._starts[row])[0]
        self._written_out[row] = serial, replace(episode, changes=list(episode.changes))

    def episode(self, row: int, settings: Settings) -> Episode | str:
        """Return a row's running episode, or the reason why there is none."""
        if obstacle := self._obstacle(row):
            return obstacle
        if not self._actions.is_compact:
            self._compact()
        outline = self._outline(row, settings)
        later = self._actions.latest(row, int(self._steps[row]) - len(outline.actions))
        return replace(outline, actions=outline.actions + later, digest=int(self._digests[row]))

    def reproducer(
        self, row: int, history: History, call: FailedCall, latest: Carried | None
    ) -> Reproducer | str:
        """Return how to meet a failure of `call` again, or the reason why that is not known.

        `latest` is the carried state that was taken last, perhaps for the reset that failed.
        """
        reset, settings = call.reset, history.settings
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
        serial, kind, *_ = _START.unpack_from(self._starts[row])
        if kind == _ABSENT:
            return NO_EPISODE
        if kind == _INTERRUPTED:
            return "its episode went on after Ctrl-C had cut a call short"
        known_serial, episode = self._written_out.get(row, (None, None))
        changes = len(episode.changes) if episode and known_serial == serial else 0
        if max(self._steps[row], changes) > self._max_steps:
            return f"its episode has outgrown the journal's limit of {self._max_steps:,} steps"
        return None

    def _outline(self, row: int, settings: Settings) -> Episode:
        """Return a row's episode, less the actions that are in the log."""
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

    def _compact(self) -> None:
        """Drop the actions that no running episode needs."""
        # The worker may be writing the table. If it dies, the backup is what counts.
        needs = np.maximum(self._steps.copy(), self._backed_up_steps)
        for row in np.flatnonzero(needs > self._max_steps).tolist():
            needs[row] = 0
            self._warn_of(row)
        self._actions.compact(needs.tolist())

    def _warn_of(self, row: int) -> None:
        """Log that a row's episode can't be replayed, once for each episode."""
        serial = _START.unpack_from(self._starts[row])[0]
        if self._warns and self._warned_of.get(row) != serial and (reason := self._obstacle(row)):
            self._warned_of[row] = serial
            log.warning("Environment %d can't be replayed: %s.", self._first_id + row, reason)
