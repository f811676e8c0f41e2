"""`Switch` in C and its twin both keep each state's numbers apart."""

import random
import sys

import pytest

from stepwell._native import fastest
from stepwell._worker.envs import generator_memory


@pytest.fixture(params=["twin", "fastest"])
def kind(request):
    return fastest(generator_memory.Switch) if request.param != "twin" else generator_memory.Switch


def test_each_state_keeps_its_bytes_and_its_spare_number(kind):
    memory, python = bytearray(b"abcde"), random.Random(0)
    first, second = [bytearray(8), None], [bytearray(b"vwxyz..."), 0.5]
    switch = kind(first, python, bool)
    switch.regions.extend([memoryview(memory)[3:], memoryview(memory)[:2]])
    assert switch.call(second, lambda it: (it, bytes(memory), python.gauss()), 1) == (
        *(1, b"xycvw", 0.5),
    )
    memory[0], python.gauss_next = ord("!"), 0.25
    switch.activate(first)
    assert (memory, python.gauss_next, switch.active) == (b"abcde", None, first)
    assert second == [b"vw!yz...", 0.25]


def test_an_awaited_import_is_reported_before_a_switch(kind, monkeypatch):
    calls, states = [], [[bytearray(), None] for _ in range(3)]
    switch = kind(states[0], random.Random(0), lambda: calls.append(switch.active))
    switch.awaited = "not_yet"
    switch.activate(states[1])
    monkeypatch.setitem(sys.modules, "not_yet", sys)
    switch.activate(states[2])
    assert list(map(id, calls)) == [id(states[1])]


def test_switching_leaks_no_reference(kind):
    states = [[bytearray(), float(it)] for it in range(2)]
    switch = kind(states[0], random.Random(0), bool)

    def counts():
        for state in states * 50:
            switch.call(state, bool, state)
        return [sys.getrefcount(it) for state in states for it in (state, state[1])]

    assert counts() == counts()
