"""Passes numbered messages through rings in shared memory. `_native/channel.c` does the same in C.

    a ring:  | parked | slot 0 | ... | slot 15 |      a slot:  | count | time | length | payload |

Message `n` goes in slot `n % WINDOW`, whose count then becomes `n + 1`. Its reader watches that for
a short time, yielding the core between looks. Then it says that it is parked, and sleeps until the
writer wakes it. A small message shares a cache line with its count.

Here, unlike in C, a writer that spins saves the fence between announcing and looking for a parked
reader, so it can, very rarely, miss one. A reader's first sleep must therefore end by itself.
"""

from os import sched_yield
from time import monotonic_ns
from typing import Protocol

from stepwell._backends.process.backoff import LATE_NS
from stepwell._backends.process.libc import WEAKLY_ORDERED, current_core, fence

WINDOW = 16
_RING_HEAD_BYTES, _SLOT_HEAD_BYTES = 128, 24
_SLOT_BYTES = 16 * 1024 + 64  # The odd line keeps the slots off each other's cache sets.
PAYLOAD_BYTES = _SLOT_BYTES - _SLOT_HEAD_BYTES
RING_BYTES = _RING_HEAD_BYTES + WINDOW * _SLOT_BYTES

_COUNT, _TIME, _LENGTH = range(3)
_LONGEST_SPIN_NS = 20_000_000  # Beside a busy process, each yield may last for a time slice.


class Owner(Protocol):
    """Does for a channel all that needs the system."""

    def spill(self, number: int, message: bytes) -> bytes:
        """Store a message that is too large for a slot, and return what stands for it there."""

    def read_spill(self, number: int, stand_in: bytes) -> bytes: ...

    def wake(self, mark: int) -> None:
        """Wake the other end, which has parked with this mark."""

    def sleep(self, number: int) -> None:
        """Park and sleep, for a while or until this message has come."""

    def was_late(self, number: int) -> None:
        """Note that this message had waited for long when the spinning reader saw it."""

    def go_home(self, number: int) -> None:
        """Move to `home_core`, to spin there for this message."""


class Channel:
    """Writes numbered messages to one ring, and reads them from another.

    Attributes:
        looks: How often `read` looks for a message before it sleeps.
        spins_from: The number of the first message for which it may spin.
        home_core: The core on which it spins, or -1 for any.
    """

    def __init__(self, outgoing: memoryview, incoming: memoryview, owner: Owner) -> None:
        self.looks, self.spins_from, self.home_core = 0, 0, -1
        self._owner: Owner | None = owner
        self._other_parked, self._parked = outgoing[:8].cast("q"), incoming[:8].cast("q")
        self._outgoing, self._incoming = _slots(outgoing), _slots(incoming)

    def write(self, number: int, message: bytes, /) -> None:
        """Send a message, unless it has been sent already. At most `WINDOW` may be unread."""
        if self._owner is None:
            return
        words, payload = self._outgoing[number % WINDOW]
        if words[_COUNT] <= number:
            length = len(message)
            if length > PAYLOAD_BYTES:
                message = self._owner.spill(number, message)
                length = -len(message)
            if length:
                payload[: len(message)] = message
            words[_LENGTH] = length
            words[_TIME] = monotonic_ns()
            if WEAKLY_ORDERED:
                fence()
            words[_COUNT] = number + 1
            if not self.looks:
                fence()
        if mark := self._other_parked[0]:
            self._owner.wake(mark)

    def read(self, number: int, waits: bool, /) -> bytes | None:
        """Return a message, or `None` if it has not come. If it `waits`, it spins and sleeps."""
        owner = self._owner
        if owner is None:
            return None
        words, payload = self._incoming[number % WINDOW]
        if words[_COUNT] <= number:
            if not waits:
                return None
            if self.looks and number >= self.spins_from:
                if self.home_core >= 0 and current_core() != self.home_core:
                    owner.go_home(number)
                sched_yield()
                if words[_COUNT] > number or self._spin(words, number):
                    if monotonic_ns() - words[_TIME] > LATE_NS:
                        owner.was_late(number)
                else:
                    owner.sleep(number)
            else:
                owner.sleep(number)
            if words[_COUNT] <= number:
                return None
        if WEAKLY_ORDERED:
            fence()
        length = words[_LENGTH]
        if length < 0:
            return owner.read_spill(number, payload[:-length].tobytes())
        return payload[:length].tobytes() if length else b""

    def park(self, number: int, mark: int, /) -> bool:
        """Ask to be woken, with a mark above zero. Return whether this message is still to come."""
        if self._owner is None:
            return True
        self._parked[0] = mark
        fence()
        return self._incoming[number % WINDOW][0][_COUNT] <= number

    def unpark(self) -> None:
        self._parked[0] = 0

    def close(self) -> None:
        """Let go of the memory. Nothing is written or read from then on."""
        self._owner, self._outgoing, self._incoming = None, [], []
        self._other_parked = self._parked = memoryview(bytearray(8)).cast("q")

    def _spin(self, words: memoryview, number: int) -> bool:
        """Take the looks after the first, and return whether the message has come."""
        give_up_at = monotonic_ns() + _LONGEST_SPIN_NS
        for _ in range(1, self.looks):
            sched_yield()
            if words[_COUNT] > number:
                return True
            if monotonic_ns() > give_up_at:
                break
        return False


def _slots(ring: memoryview) -> list[tuple[memoryview, memoryview]]:
    """Return the words and the payload of each slot."""
    slots = [ring[at : at + _SLOT_BYTES] for at in range(_RING_HEAD_BYTES, RING_BYTES, _SLOT_BYTES)]
    return [(slot[:_SLOT_HEAD_BYTES].cast("q"), slot[_SLOT_HEAD_BYTES:]) for slot in slots]
