"""Finds the memory that holds the state of each global generator, and switches what is in it.

The libraries' own functions take about 100 µs to get and set these states, which is too long for
every step. Each place is confirmed by a known value before it is used.
"""

import ctypes
import os
import random
import struct
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from stepwell._util.generators import RANDOM_FUNCTIONS

_TWISTER_BYTES = 625 * 4  # 624 words, and a position.
_POINTER_BYTES = 6 * struct.calcsize("P")  # To the object, its state and its four functions.
_TORCH_BYTES = 2544  # A twister with its seed, then a spare normal float and a spare double.
_MARK = 0x5EED_5EED_0BAD_CAFE


def of_random() -> list[memoryview]:
    """Return the pointers from the functions of `random` to the generator that they work on.

    So each stream has a generator of its own, whose 2.5 kB need no copying.
    """
    # The module's other functions draw through these.
    vars(random._inst).update({it.__name__: it for it in RANDOM_FUNCTIONS})
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=random.seed)  # As `random` has it for its own generator.
    regions = []
    for function in RANDOM_FUNCTIONS:
        fields = bytes(_at(id(function), type(function).__basicsize__))
        pointer = struct.pack("P", id(function.__self__))
        regions.append(_at(id(function) + fields.index(pointer), len(pointer)))
    return regions


def new_random_pointers() -> bytes:
    """Return the pointers to a new generator. They own references to it, wherever they are."""
    generator = random.Random(0)
    generator.__dict__ = vars(random._inst)  # It holds the spare normal number.
    for _ in RANDOM_FUNCTIONS:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(generator))
    return struct.pack("P", id(generator)) * len(RANDOM_FUNCTIONS)


def of_numpy(generator: Any = np.random.mtrand._rand) -> list[memoryview]:
    """Return a `RandomState`'s pointers to its bit generator, and its spare normal number.

    So each stream has a bit generator of its own, whose 2.5 kB need no copying.
    """
    pointers, spare = _numpy_offsets()
    return [_at(id(generator) + pointers, _POINTER_BYTES), _at(id(generator) + spare, 16)]


@cache
def _numpy_offsets() -> tuple[int, int]:
    probe = np.random.RandomState(twister := np.random.MT19937(0))
    probe.set_state(probe.get_state(legacy=False) | {"has_gauss": 1, "gauss": float(_MARK)})
    fields = bytes(_at(id(probe), np.random.RandomState.__basicsize__))
    pointers = fields.index(struct.pack("PP", id(twister), twister.ctypes.state_address))
    return pointers, fields.index(struct.pack("d", _MARK)) - 8  # A flag comes before the number.


def new_numpy_pointers(kind: Any) -> bytes:
    """Return the pointers to a new bit generator. They own a reference to it, wherever they are."""
    generator = np.random.RandomState(bits := kind(0))
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(bits))
    return bytes(of_numpy(generator)[0])


def of_torch() -> list[memoryview]:
    """Return the state of torch's generator for the CPU, or nothing if it is laid out otherwise."""
    torch = sys.modules["torch"]
    probe = torch.Generator().manual_seed(_MARK)
    spare = torch.empty(2, dtype=torch.float64, device="cpu").normal_(generator=probe)[1].item()
    torch.empty(1, dtype=torch.float64, device="cpu").normal_(generator=probe.manual_seed(_MARK))
    start = bytes(_at(probe._cdata, _TWISTER_BYTES)).find(struct.pack("Q", _MARK))
    if start < 0:
        return []
    (stored,) = struct.unpack("d", _at(probe._cdata + start + _TORCH_BYTES - 16, 8))
    if stored != spare:
        return []
    return [_at(torch.default_generator._cdata + start, _TORCH_BYTES)]


def _at(address: int, nbytes: int) -> memoryview:
    return memoryview((ctypes.c_char * nbytes).from_address(address)).cast("B")


class Switch:
    """Keeps several states for the same generators, of which one at a time is in them.

    A state is a list: the bytes of the regions, and the spare normal number of `python`.
    `_native/switch.c` does the same in C.

    Attributes:
        active: The state that is in the generators. Its list is out of date meanwhile.
        regions: The generators' memory. A state has room for all of it.
        awaited: The name of a module. Once that is imported, `on_import` is called before a switch.
    """

    def __init__(
        self, active: list[Any], python: random.Random, on_import: Callable[[], None]
    ) -> None:
        self.active, self._python, self._on_import = active, python, on_import
        self.regions: list[memoryview] = []
        self.awaited: str | None = None

    def activate(self, state: list[Any], /) -> None:
        """Save the generators' state, and put this one in its place."""
        if state is self.active:
            return
        if self.awaited in sys.modules:
            self._on_import()
        old, new, start = self.active[0], memoryview(state[0]), 0
        for region in self.regions:
            stop = start + len(region)
            old[start:stop], region[:], start = region, new[start:stop], stop
        self.active[1], self._python.gauss_next = self._python.gauss_next, state[1]  # type: ignore[attr-defined]
        self.active = state

    def call(self, state: list[Any], function: Callable[[Any], Any], argument: Any, /) -> Any:
        """Return `function(argument)`, called with this state in the generators."""
        self.activate(state)
        return function(argument)
