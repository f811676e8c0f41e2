"""Computes digests of values that are equal wherever the values are, in any process."""

import copyreg
import functools
import gc
import hashlib
import io
import itertools
import marshal
import mmap
import pickle
import random
import sys
from collections.abc import Collection
from contextlib import suppress
from types import FunctionType, GeneratorType, ModuleType
from typing import Any

import numpy as np
from gymnasium.utils import EzPickle

from stepwell._util.generators import RANDOM_FUNCTIONS

_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_BUFFERS = bytearray, pickle.PickleBuffer
_READERS = io.BufferedReader, io.FileIO, io.TextIOWrapper
_CACHE = type(functools.cache(len))
_NO_SHARING = 2  # The last version of `marshal` that ignores which objects are the same.
_DEEPEST = 40  # Well within the recursion limit, which would make a digest depend on the stack.
_MANY_ITEMS, _ROW = 256, 1024
_CHUNK = 1 << 16
_MUJOCO = "mujoco._structs"
_TOOLS = "IPython", "ipykernel", "matplotlib", "_pytest", "hypothesis"
"""Their objects count by type. They are large, and change by themselves or when pickled."""


class Digester:
    """Digests the parts that a pickle of a value would have, and copies no large array.

    A pickle itself would differ with the order of a set, and with which objects are shared.
    This goes by `type(value)` throughout, since `isinstance` can run a lazy object's code.
    The global generators count by their type, and a file that is being read by its offset.

    With `watched`, the names of some modules, what a pickle leaves out counts too: the closures,
    defaults and caches of their functions, how far a generator has come, and an `EzPickle`'s state.

    Attributes:
        modules: The names of the modules that define the functions and classes met so far.
    """

    def __init__(self, watched: Collection[str] = (), reads_arrays: bool = True) -> None:
        self.modules: set[Any] = set()
        self._watched, self._reads_arrays = watched, reads_arrays
        of_torch = getattr(sys.modules.get("torch"), "default_generator", None)
        generators = random._inst, np.random.mtrand._rand, of_torch
        self._known = {id(it): (_name(type(it)), it) for it in generators if it is not None}
        """By id. The object is kept so that no other takes its id."""
        self._known |= {id(it): (it.__name__.encode(), it) for it in RANDOM_FUNCTIONS}
        self._open: set[int] = set()
        """The ids of the objects that are being digested."""
        self._in_cycles: dict[int, tuple[bytes, Any]] = {}
        self._cycles = 0
        self._too_deep: list[Any] = []

    def __call__(self, value: Any) -> bytes:
        """Return the digest of a value, or of its type if it can't be pickled."""
        kind, key = type(value), id(value)
        if kind in _SCALARS and kind is not bytes:
            return _hash(marshal.dumps(value, _NO_SHARING))
        if issubclass(kind, ModuleType):
            return self(object.__getattribute__(value, "__dict__").get("__name__"))
        if kind is FunctionType or issubclass(kind, type):
            self.modules.add(str(getattr(value, "__module__", None)))
            if not (kind is FunctionType and self._is_watched(value) and any(_state_of(value))):
                return _name(value)
        if known := self._known.get(key):
            return known[0]
        if key in self._open or key in self._in_cycles:
            self._cycles += 1
            return self._in_cycles[key][0] if key in self._in_cycles else b"cycle"
        if len(self._open) >= _DEEPEST:
            self._cycles += 1
            self._too_deep.append(value)
            return b"later"
        self._open.add(key)
        cycles = self._cycles
        try:
            digest = self._digest(kind, value)
        except Exception:
            digest = _name(kind)
        while self._too_deep and len(self._open) == 1:
            digest = _hash(digest, self(self._too_deep.pop()))
        self._open.remove(key)
        # The digest of a part of a cycle depends on where the cycle was entered.
        (self._known if cycles == self._cycles else self._in_cycles)[key] = digest, value
        if not self._open:
            self._in_cycles.clear()
        return digest

    def _digest(self, kind: type, value: Any) -> bytes:
        if kind is bytes or kind in _BUFFERS:
            return _hash(b"bytes", value)
        if self._watched and kind in (list, tuple, dict, set) and len(value) > _MANY_ITEMS:
            # Within one process, these are good enough, and a hundred times as fast.
            with suppress(ValueError):
                return _hash(marshal.dumps(value, _NO_SHARING))
            with suppress(Exception):
                return _hash(pickle.dumps(value))
        if kind is list or kind is tuple:
            return _hash(_name(kind), self._in_order(value))
        if kind is set or kind is frozenset:
            return _hash(b"set", *sorted(map(self, list(value))))
        if kind is dict:
            return _hash(b"dict", *sorted([self._in_order(it) for it in value.copy().items()]))
        if kind is np.ndarray or kind is np.memmap:
            return self._array(value)
        if issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
            # Its pickle holds an address, and a copy of its data.
            flat = value.detach().cpu().reshape(-1).view(sys.modules["torch"].uint8)
            return self((str(value.dtype), tuple(value.shape), flat.numpy()))
        if kind is FunctionType:
            cells, *others = _state_of(value)
            return self([_name(value), gc.get_referents(*cells or ()), *others])
        is_cache = kind is _CACHE and self._is_watched(value.__wrapped__)
        if is_cache or (kind is GeneratorType and self._watched):
            return self(gc.get_referents(value))
        if self._watched and issubclass(kind, EzPickle):
            return self(vars(value))
        if self._watched and kind.__module__ == _MUJOCO and kind.__name__ in ("MjModel", "MjData"):
            return self._mujoco_struct(value)
        if str(kind.__module__).partition(".")[0] in _TOOLS:
            return _name(kind)
        if kind in _READERS and not value.writable():
            return self((value.name, value.tell()))
        if kind is itertools.count:
            return self(repr(value))  # Python has stopped pickling these.
        if type(kind.__getattribute__) is FunctionType:
            return _name(kind)  # It may load itself at the first touch.
        reduce: Any = copyreg.dispatch_table.get(kind)
        parts = reduce(value) if reduce else kind.__reduce_ex__(value, 5)
        if type(parts) is str:
            return self(parts)
        return self([*parts[:3], *[list(items or ()) for items in parts[3:5]]])

    def _is_watched(self, function: Any) -> bool:
        """Go by its globals, as a library's decorator takes the name of what it wraps."""
        return getattr(function, "__globals__", {}).get("__name__") in self._watched

    def _in_order(self, items: list[Any] | tuple[Any, ...]) -> bytes:
        if _SCALARS.issuperset(map(type, items)):
            return _hash(marshal.dumps(items, _NO_SHARING))
        return _hash(*map(self, list(items)))

    def _mujoco_struct(self, struct: Any) -> bytes:
        """Read the fields in place, as a pickle copies all meshes and textures several times."""
        parts = []
        for field in vars(type(struct)).values():
            value = field.__get__(struct) if type(field) is property else None
            if type(value) is np.ndarray and value.flags.owndata:
                continue  # It stands in for a field that MuJoCo has not allocated.
            if type(value) is np.ndarray and value.nbytes <= _CHUNK:
                parts.append(value.tobytes())  # There are hundreds.
            elif type(value).__module__ == _MUJOCO and type(value).__name__ != "MjModel":
                parts.append(self._mujoco_struct(value))
            elif value is not None:
                parts.append(self(value))
        return _hash(*parts)

    def _array(self, array: Any) -> bytes:
        digest = hashlib.sha1(f"{array.dtype}{array.shape}".encode(), usedforsecurity=False)
        root = array
        while issubclass(type(root), np.ndarray):
            root = root.base
        if type(getattr(root, "obj", root)) is mmap.mmap and getattr(array, "mode", "") != "c":
            # All processes share such memory anyway. It may be huge, or have been closed.
            digest.update(str([getattr(array, it, "") for it in ("filename", "offset")]).encode())
        elif array.dtype.hasobject:
            digest.update(self(array.tolist()))
        elif self._watched and self._reads_arrays and array.nbytes > _CHUNK and array.flags.forc:
            # The sums of rows and of columns show nearly any change, five times as fast as a hash.
            data = array.ravel("K").view(np.uint8)
            rows = data[: data.size - data.size % (8 * _ROW)].view(np.uint64).reshape(-1, _ROW)
            for part in rows.sum(0), rows.sum(1), data[rows.nbytes :]:
                digest.update(part.data)
        elif self._reads_arrays:
            flags: Any = ["external_loop", "buffered", "zerosize_ok"]
            for chunk in np.nditer(array, flags, order="C", buffersize=_CHUNK):
                digest.update(np.ascontiguousarray(chunk).view(np.uint8).data)
        return digest.digest()


def _state_of(function: FunctionType) -> tuple[Any, ...]:
    return function.__closure__, function.__defaults__, function.__kwdefaults__, vars(function)


def _name(value: Any) -> bytes:
    return f"{getattr(value, '__module__', '')}.{value.__qualname__};".encode(errors="replace")


def _hash(*parts: Any) -> bytes:
    digest = hashlib.sha1(usedforsecurity=False)
    for part in parts:
        digest.update(part)
    return digest.digest()
