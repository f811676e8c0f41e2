"""Gives each environment its own copy of what its factory holds, as a process of its own would.

Large arrays are the exception. Each reaches a worker once, and is read-only if several
environments share it there.
"""

import copyreg
import ctypes
import io
import pickle
import random
import weakref
import zlib
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy as np
from gymnasium.utils import EzPickle
from numpy.typing import NDArray

from stepwell._backends import pickling
from stepwell._protocol.payloads import ByReference, Payload

_MOST_COPIED_BYTES = 4 << 20

# An `EzPickle` forgets all but its constructor's arguments.
_NEVER_COPIED = type, ModuleType, EzPickle, ctypes.Array, ctypes.Structure, ctypes._SimpleCData
_GLOBAL_GENERATORS = {id(random.random.__self__), id(np.random.mtrand._rand)}  # type: ignore[attr-defined]

_opening: ContextVar[list[Any]] = ContextVar("opening")
inherited: "weakref.WeakValueDictionary[int, Inherited]" = weakref.WeakValueDictionary()
"""The factories that forks of this process can be given, by their ids."""


class Inherited(ByReference):
    """A factory that workers inherit. It pickles as a key, which only a later fork can look up."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        inherited[id(self)] = self

    def __reduce__(self) -> Any:
        return _look_up, (id(self),)

    def open(self) -> Any:
        file, shared = io.BytesIO(), _Shared()
        _Copier(file, shared).dump(self.value)
        return shared.load(file.getvalue())


@dataclass(frozen=True)
class _Pickled:
    """A factory for a fresh interpreter, with its large arrays beside its pickle."""

    data: bytes
    arrays: "list[_LargeArray]"

    def open(self) -> Any:
        return _Shared([it.array for it in self.arrays]).load(self.data)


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

    def reduce(self, value: Any, is_guarded: bool = False) -> Any:
        self.values.append(value)
        return _shared_value, (len(self.values) - 1, is_guarded)

    def reduce_if_large(self, value: Any) -> Any:
        if type(value) is np.ndarray and not value.dtype.hasobject:
            if self._copied_bytes + value.nbytes > _MOST_COPIED_BYTES:
                return self.reduce(value, is_guarded=True)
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
    if kind.__module__.startswith("torch") and hasattr(kind, "is_shared"):
        return bool(value.is_shared())
    is_for_sharing = kind.__module__.startswith("multiprocessing")
    return is_for_sharing or issubclass(kind, _NEVER_COPIED) or id(value) in _GLOBAL_GENERATORS


def _look_up(key: int) -> Inherited:
    return inherited[key]


def _shared_value(index: int, is_guarded: bool) -> Any:
    value = _opening.get()[index]
    if is_guarded and not _Shared.is_alone:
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
