"""Gives each environment its own copy of what its factory holds, as a process of its own would.

Large arrays are the exception. Each reaches a worker once, and is read-only if several
environments share it there.
"""

import copyreg
import ctypes
import io
import pickle
import random
import sys
import weakref
import zlib
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy as np
from gymnasium.utils import EzPickle
from numpy.typing import NDArray

from stepwell._backends import pickling
from stepwell._protocol.payloads import ByReference, Payload
from stepwell._util.generators import RANDOM_FUNCTIONS
from stepwell._worker.envs.sharing.reach import script_names

_MOST_COPIED_BYTES = 4 << 20

# An `EzPickle` forgets all but its constructor's arguments.
_NEVER_COPIED = type, ModuleType, EzPickle, ctypes.Array, ctypes.Structure, ctypes._SimpleCData

never_copied = set(map(id, [random._inst, np.random.mtrand._rand, *RANDOM_FUNCTIONS]))
"""The ids of further objects that the environments of a fork share."""
inherited: "weakref.WeakValueDictionary[int, Inherited]" = weakref.WeakValueDictionary()
"""The factories that forks of this process can be given, by their ids."""

_opening: ContextVar[list[Any]] = ContextVar("opening")
_first_globals: dict[str, Any] = {}
"""In a fork, the script's globals as they were inherited; `None` for one that is not copied."""


class Inherited(ByReference):
    """A factory that workers inherit. It pickles as a key, which only a later fork can look up.

    Attributes:
        shared: What its latest opening has not copied.
    """

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self.shared: list[Any] = []
        self._unchanged: tuple[bytes, _Shared] | None = None
        inherited[id(self)] = self

    def __reduce__(self) -> Any:
        return _look_up, (id(self),)

    def open(self) -> Any:
        """Return a copy, and give the script's small globals that it uses new copies too."""
        try:
            data, shared = self._unchanged or _dump((self.value, _small_globals(self.value)))
            if _Shared.is_alone and not self._unchanged:
                self._unchanged = data, shared  # Only an instance that is rebuilt needs a copy.
                return self.value
            factory, copies = shared.load(data)
        except Exception:  # It does not survive pickling.
            self.shared[:] = [self.value]
            return self.value
        self.shared[:] = shared.values
        vars(sys.modules["__main__"]).update(copies)
        return factory


@dataclass(frozen=True)
class _Pickled:
    """A factory for a fresh interpreter, with its large arrays beside its pickle."""

    data: bytes
    arrays: "list[_LargeArray]"

    @property
    def shared(self) -> list[Any]:
        return [it.array for it in self.arrays]

    def open(self) -> Any:
        return _Shared(self.shared).load(self.data)


class _LargeArray:
    """An array of the caller's, of which no second copy is kept for workers that start later."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.array = array
        self._checksum = self._present_checksum()

    def __reduce__(self) -> Any:
        if self._present_checksum() != self._checksum:
            raise RuntimeError(
                f"an array of shape {self.array.shape} that a factory holds has changed since the "
                "pool was built, so a new worker would differ; give the factory a copy of it"
            )
        return _LargeArray, (self.array,)

    def _present_checksum(self) -> int:
        return zlib.crc32(self.array.ravel("K").view(np.uint8).data)


class Sender:
    """Pickles one pool's factories for fresh interpreters. `advice` ends the error if one can't."""

    def __init__(self, advice: str) -> None:
        self._advice = advice
        self._arrays: dict[str, _LargeArray] = {}

    def __call__(self, factory: Any) -> Payload:
        shared = _Shared()
        try:
            data = pickling.for_worker(factory, shared.reduce_if_large)
        except Exception as error:
            message = f"the factory {factory!r} can't be sent to a worker: {error}. {self._advice}"
            raise pickle.PicklingError(message) from error
        places = {str(array.__array_interface__): array for array in shared.values}
        self._arrays |= {it: _LargeArray(places[it]) for it in places.keys() - self._arrays.keys()}
        return _Pickled(data, [self._arrays[str(it.__array_interface__)] for it in shared.values])


class _Shared:
    """The objects of one factory that its pickle only refers to."""

    is_alone = False
    """Whether this process holds one environment, which may then write to the arrays."""

    def __init__(self, values: list[Any] | None = None) -> None:
        self.values = values or []
        self._copied_bytes = 0

    def reduce(self, value: Any, is_read_only: bool = False) -> Any:
        self.values.append(value)
        return _shared_value, (len(self.values) - 1, is_read_only)

    def reduce_if_large(self, value: Any) -> Any:
        if type(value) is np.ndarray and not value.dtype.hasobject:
            if self._copied_bytes + value.nbytes > _MOST_COPIED_BYTES:
                return self.reduce(value, is_read_only=True)
            self._copied_bytes += value.nbytes
        return None

    def load(self, data: bytes) -> Any:
        token = _opening.set(self.values)
        try:
            return pickle.loads(data)
        finally:
            _opening.reset(token)


def allow_writing(is_alone: bool) -> None:
    """Let environments write to large arrays, if this process holds only one."""
    _Shared.is_alone = is_alone


class _Copier(pickle.Pickler):
    """Pickles for this process, and so can refer to code and to whatever can't be copied."""

    def __init__(self, file: io.BytesIO, shared: _Shared) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._shared = shared

    def reducer_override(self, value: Any) -> Any:
        """Return how to pickle a value: as a copy, or as a reference to the one that is shared."""
        if value is _shared_value:
            return NotImplemented
        if type(value) is FunctionType and "<" in value.__qualname__:
            parts = value.__closure__, value.__defaults__, value.__kwdefaults__
            return _function, (_Reference(value), *parts)
        if type(value) is _Reference:
            return self._shared.reduce(value.target)
        if type(value) is FunctionType or _stays_shared(value):
            return self._shared.reduce(value)
        try:
            if type(value) is CellType:
                return CellType, (), (value.cell_contents,), None, None, _fill
            special: Any = copyreg.dispatch_table.get(type(value))
            reduced = self._shared.reduce_if_large(value) or (
                special(value) if special else value.__reduce_ex__(4)
            )
        except Exception:  # A lock, a file or the like.
            return self._shared.reduce(value)
        return self._shared.reduce(value) if isinstance(reduced, str) else reduced


@dataclass
class _Reference:
    target: Any


def _stays_shared(value: Any) -> bool:
    """Return whether a copy would lose something, as one of memory that processes share does."""
    kind = type(value)
    if issubclass(kind, np.ndarray):
        while isinstance(value.base, np.ndarray):
            value = value.base
        return type(getattr(value.base, "obj", value.base)).__module__ not in ("builtins", "numpy")
    if kind.__module__.startswith("torch") and hasattr(kind, "requires_grad"):
        return bool(value.is_shared())
    is_for_sharing = kind.__module__.startswith("multiprocessing")
    is_known = kind is object or issubclass(kind, _NEVER_COPIED) or id(value) in never_copied
    return is_for_sharing or is_known


def _dump(value: Any, file: io.BytesIO | None = None) -> tuple[bytes, _Shared]:
    file, shared = file or io.BytesIO(), _Shared()
    _Copier(file, shared).dump(value)
    return file.getvalue(), shared


class _SmallFile(io.BytesIO):
    """A file in memory that raises `OverflowError` once it would pass `_MOST_COPIED_BYTES`."""

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _MOST_COPIED_BYTES:
            raise OverflowError
        return super().write(data)


def _small_globals(factory: Any) -> dict[str, Any]:
    """Return the script's globals that a factory uses, but for those that hold large data."""
    script = vars(sys.modules["__main__"])
    names = sorted(script_names([factory]) & script.keys())
    for name in set(names) - _first_globals.keys():
        # Another thread may judge it meanwhile, or put a copy in its place. The first stands.
        _first_globals.setdefault(name, value if _is_copied(value := script[name]) else None)
    return {name: _first_globals[name] for name in names if _first_globals[name] is not None}


def _is_copied(value: Any) -> bool:
    """Return whether a global can change, and is small enough to copy for each environment."""
    with suppress(Exception):
        _, shared = _dump(value, _SmallFile())
        is_constant = isinstance(value, int | float | str | bytes | FunctionType | type)
        return not (is_constant or any(type(it) is np.ndarray for it in shared.values))
    return False


def _look_up(key: int) -> Inherited:
    return inherited[key]


def _shared_value(index: int, is_read_only: bool) -> Any:
    value = _opening.get()[index]
    if is_read_only and not _Shared.is_alone:
        value = value.view()
        value.flags.writeable = False
    return value


def _function(original: Any, cells: Any, defaults: Any, keywords: Any) -> Callable[..., Any]:
    """Return a function like `original`, with another closure and other defaults."""
    copy = FunctionType(original.__code__, original.__globals__, None, defaults, cells)
    copy.__kwdefaults__, copy.__qualname__ = keywords, original.__qualname__
    vars(copy).update(vars(original))
    return copy


def _fill(cell: CellType, state: tuple[Any]) -> None:
    (cell.cell_contents,) = state
