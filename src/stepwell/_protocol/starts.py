"""Keeps in the table how each running episode began, for the journal to read."""

import secrets
import struct
from collections.abc import Mapping
from typing import Any

from stepwell._protocol.state import GeneratorState

NO_EPISODE = "it has had no reset since it was built or failed"

# A start: a serial number, its kind, whether the caller gave options, and then either a seed or
# the state of a PCG64, which is Gymnasium's generator.
_START = struct.Struct("<QB?16s16sBI")
_ABSENT, _SEEDED, _CONTINUED, _UNKNOWN, _INTERRUPTED = range(5)
_OBSTACLES = {
    _ABSENT: NO_EPISODE,
    _INTERRUPTED: "its episode went on after Ctrl-C had cut a call short",
}


class Starts:
    """Reads and writes the column `start` of a table."""

    def __init__(self, columns: Mapping[str, Any]) -> None:
        self._starts = [row.data for row in columns["start"]]
        self._steps = columns["steps"].data
        self._serial = secrets.randbits(62)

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
        self._steps[row] = 0

    def forget(self, row: int) -> None:
        """Record that a row's episode has been cut short."""
        _START.pack_into(self._starts[row], 0, 0, _ABSENT, False, b"", b"", 0, 0)

    def note_interrupted(self, row: int) -> None:
        """Record that a row's episode goes on after a call that the journal lacks."""
        _START.pack_into(self._starts[row], 0, 0, _INTERRUPTED, False, b"", b"", 0, 0)

    def serial(self, row: int) -> int:
        """Return a number that changes whenever the row begins an episode."""
        return int(_START.unpack_from(self._starts[row])[0])

    def obstacle(self, row: int) -> str | None:
        """Return why a row has no episode that could be replayed, or `None` if it has one."""
        return _OBSTACLES.get(_START.unpack_from(self._starts[row])[1])

    def read(self, row: int) -> tuple[int | None, GeneratorState, bool]:
        """Return what `begin` was given. A seed or state that did not fit is `None`."""
        _, kind, given, first, second, has_spare, spare = _START.unpack_from(self._starts[row])
        seed = int.from_bytes(first + second) if kind == _SEEDED else None
        generator = None
        if kind == _CONTINUED:
            state = {"state": int.from_bytes(first), "inc": int.from_bytes(second)}
            generator = {"bit_generator": "PCG64", "state": state}
            generator |= {"has_uint32": has_spare, "uinteger": spare}
        return seed, generator, given
