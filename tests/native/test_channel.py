"""A channel in C and its twin behave alike, and each reads what the other writes."""

import itertools
import mmap
import os
import sys
import threading
import time
import weakref

import pytest

from stepwell._backends.process import channel
from stepwell._backends.process.channel import PAYLOAD_BYTES, RING_BYTES, WINDOW
from stepwell._native import _extension

KINDS = {"C": _extension.Channel, "twin": channel.Channel}


class Owner:
    """Notes what it is asked, and keeps large messages in a dict."""

    def __init__(self):
        self.calls, self.spilled = [], {}

    def spill(self, number, message):
        self.spilled[b"%d" % number] = message
        return b"%d" % number

    def read_spill(self, number, stand_in):
        return self.spilled[stand_in]

    def __getattr__(self, name):
        return lambda number: self.calls.append((name, number))


def pair(writer, reader, owner):
    there, back = (memoryview(bytearray(RING_BYTES)) for _ in range(2))
    return KINDS[writer](there, back, owner), KINDS[reader](back, there, owner)


@pytest.fixture(params=list(itertools.product(KINDS, KINDS)), ids=" to ".join)
def ends(request):
    owner = Owner()
    return *pair(*request.param, owner), owner


def test_messages_of_every_size_arrive_in_order_round_the_ring(ends):
    writer, reader, owner = ends
    sizes = [0, 1, 40, 41, PAYLOAD_BYTES - 1, PAYLOAD_BYTES, PAYLOAD_BYTES + 1]
    messages = [os.urandom(sizes[number % 7]) for number in range(3 * WINDOW)]
    for first in range(0, len(messages), WINDOW):
        numbers = range(first, first + WINDOW)
        assert [reader.read(number, False) for number in numbers] == [None] * WINDOW
        for number in numbers:
            writer.write(number, messages[number])
        assert [reader.read(it, False) for it in numbers] == messages[first : first + WINDOW]
    assert list(owner.spilled.values()) == messages[6::7]
    assert owner.calls == []


def test_writing_and_reading_again_change_nothing(ends):
    writer, reader, _ = ends
    writer.write(0, b"first")
    writer.write(0, b"again")
    assert [reader.read(0, True), reader.read(0, False)] == [b"first"] * 2


def test_only_a_parked_reader_is_woken(ends):
    writer, reader, owner = ends
    assert reader.park(0, 5)
    writer.write(0, b"")
    assert not reader.park(0, 5)
    reader.unpark()
    writer.write(1, b"")
    assert owner.calls == [("wake", 5)]


@pytest.mark.parametrize(
    ("looks", "spins_from", "calls"),
    [(0, 0, ["sleep"]), (3, 1, ["sleep"]), (3, 0, ["go_home", "sleep"])],
)
def test_a_reader_spins_at_home_if_it_may_and_then_sleeps(ends, looks, spins_from, calls):
    _, reader, owner = ends
    reader.looks, reader.spins_from, reader.home_core = looks, spins_from, 10**6
    assert reader.read(0, True) is None
    assert owner.calls == [(name, 0) for name in calls]


def test_a_message_that_a_spinning_reader_sees_late_is_reported(ends):
    writer, reader, owner = ends
    reader.looks, reader.home_core = 3, 10**6
    owner.go_home = lambda number: (writer.write(0, b"late"), time.sleep(0.003))
    assert reader.read(0, True) == b"late"
    assert owner.calls == [("was_late", 0)]


def test_a_spin_ends_however_many_looks_are_left(ends):
    _, reader, owner = ends
    reader.looks = 10**15
    assert reader.read(0, True) is None
    assert owner.calls == [("sleep", 0)]


def test_a_spinning_reader_in_c_lets_other_threads_run():
    writer, reader = pair("C", "C", Owner())
    reader.looks, asked = 10**15, threading.Lock()
    asked.acquire()
    thread = threading.Thread(target=lambda: (asked.acquire(), writer.write(0, b"here")))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # So that the thread runs only if the spin lets it.
    try:
        thread.start()
        asked.release()
        found = any(reader.read(0, True) for _ in range(500))
    finally:
        sys.setswitchinterval(interval)
        thread.join()
    assert found


@pytest.mark.parametrize("hook", ["spill", "wake", "sleep", "go_home", "read_spill"])
def test_the_owners_error_reaches_the_caller(ends, hook):
    writer, reader, owner = ends
    setattr(owner, hook, lambda *arguments: 1 / 0)
    reader.looks, reader.home_core = 1, 10**6
    reader.park(0, 1)

    def use_every_hook():
        reader.read(0, True)
        writer.write(0, bytes(PAYLOAD_BYTES + 1))
        reader.read(0, True)

    with pytest.raises(ZeroDivisionError):
        use_every_hook()


@pytest.mark.parametrize("kind", KINDS)
def test_closing_frees_the_memory_even_in_the_middle_of_a_read(kind):
    memory, owner = mmap.mmap(-1, RING_BYTES), Owner()
    end = KINDS[kind](memoryview(memory), memoryview(memory), owner)
    memory = weakref.ref(memory)
    owner.sleep = lambda number: end.close()
    assert end.read(0, True) is None
    assert memory() is None
    end.write(0, b"lost")
    end.unpark()
    assert (end.read(0, True), end.park(0, 1)) == (None, True)


def test_c_refuses_what_would_take_it_outside_its_memory():
    ring = memoryview(bytearray(RING_BYTES))
    for wrong in ring[:-8], ring.toreadonly(), memoryview(bytearray(RING_BYTES + 1))[1:]:
        with pytest.raises(ValueError, match="aligned, writable"):
            _extension.Channel(ring, wrong, Owner())
    end = _extension.Channel(ring, ring, Owner())
    with pytest.raises(ValueError, match="numbered from 0"):
        end.read(-1, False)
    with pytest.raises(TypeError, match="must be bytes"):
        end.write(0, "text")


def test_c_gains_and_loses_no_reference():
    owner, small, large = Owner(), os.urandom(9), os.urandom(PAYLOAD_BYTES + 1)
    before = list(map(sys.getrefcount, [owner, small, large]))
    writer, reader = pair("C", "C", owner)
    reader.looks, reader.home_core = 1, 10**6
    for number, message in enumerate([small, large] * 100):
        reader.read(number, True)
        reader.park(number, 1)
        writer.write(number, message)
        copy = reader.read(number, True)
        assert copy is large or sys.getrefcount(copy) <= 2
    owner.spilled.clear()
    del writer, reader, message, copy
    assert list(map(sys.getrefcount, [owner, small, large])) == before
