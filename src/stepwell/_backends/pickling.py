"""Pickles users' values between a caller and its workers. `pickle.loads` reads all of it.

A class that workers can't import, as in a script or notebook, travels by value. It must come back
as the caller's own class, or `except` and `isinstance` would fail; and cloudpickle's way of
arranging that overwrites the class's methods. So it comes back as its `id` in the caller.
"""

import io
import os
import pickle
import random
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from types import BuiltinMethodType, CodeType, MethodType
from typing import Any

import cloudpickle
import numpy as np

from stepwell._backends.error_pickling import add_remedy, reduce_error
from stepwell._util.module_values import all_classes

_NO_FILE = "<dynamic-code>"

_ids_in_caller: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()
_classes_by_id: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
_definitions: weakref.WeakKeyDictionary[type, bytes | None] = weakref.WeakKeyDictionary()
_parent_lacks_classes = False


@dataclass(frozen=True)
class Pickled:
    """A payload that holds a pickle, so that each opening gives a new copy."""

    data: bytes

    @classmethod
    def of(cls, value: Any) -> "Pickled":
        """Return a payload for a worker, with the value as it is now."""
        return cls(for_worker(value))

    def open(self) -> Any:
        return pickle.loads(self.data)


def for_worker(
    value: Any, visit: Callable[[Any], Any] | None = None, on_buffer: Any = None
) -> bytes:
    """Pickle a value for a worker, with the caller's id of each class that travels by value.

    `visit` is shown each object within it that is of no basic type, and may return its reduction.
    With `on_buffer`, which is pickle's `buffer_callback`, the result is for `load_with`.
    """
    file = io.BytesIO()
    pickler = _Outbound(file, visit, on_buffer)
    pickler.dump(value)
    pickler.dump([(kind, _ids_in_caller.get(kind, id(kind))) for kind in pickler.by_value])
    if on_buffer:
        return file.getvalue()
    return pickle.dumps(Deferred(load_with, file.getvalue()), pickle.HIGHEST_PROTOCOL)


def for_caller(value: Any) -> bytes:
    """Pickle a value for the caller, so that its classes arrive as the caller's own."""
    file = io.BytesIO()
    _Inbound(file).dump(value)
    return file.getvalue()


def send_class_definitions() -> None:
    """Make `for_caller` send the definition of every class that travels by value.

    An instance's own process needs this, as its results go through a worker that has never opened a
    factory.
    """
    global _parent_lacks_classes
    _parent_lacks_classes = True


class Deferred:
    """Unpickles as `function(*arguments)`."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> Any:
        return self._call


class _Outbound(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles for a worker, and lists the classes that it sends by value."""

    def __init__(
        self, file: io.BytesIO, visit: Callable[[Any], Any] | None, on_buffer: Any
    ) -> None:
        super().__init__(file, buffer_callback=on_buffer)
        self.by_value: list[type] = []
        self._visit = visit

    def reducer_override(self, value: Any) -> Any:
        if self._visit and type(reduced := self._visit(value)) is tuple:
            return reduced
        if type(value) is CodeType:  # cloudpickle drops the file's name, which tracebacks need.
            build, parts = self.dispatch_table[CodeType](value)
            return build, tuple(
                value.co_filename if type(it) is str and it == _NO_FILE else it for it in parts
            )
        if isinstance(value, MethodType | BuiltinMethodType):
            # By value, `from random import randint` would draw from a copy that nothing seeds.
            name = value.__name__
            for module in (random, np.random):
                if vars(module).get(name) is value:
                    return getattr, (module, name)
        reduced = super().reducer_override(value)
        if isinstance(value, type) and _is_by_value(value, reduced):
            self.by_value.append(value)
            key = _ids_in_caller.get(value, id(value)), _lineage(value)
            return _inherited_or_made, (*key, *reduced[:2]), *reduced[2:]
        return reduced


class _Inbound(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles for the caller: exceptions with their frames, and by-value classes by their id."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, BaseException):
            add_remedy(value)
            return reduce_error(value, for_caller)
        reduced = super().reducer_override(value)
        if not (isinstance(value, type) and _is_by_value(value, reduced)):
            return reduced
        known = value in _ids_in_caller
        # A fork's classes have their caller's ids, unless they were made since.
        identity = _ids_in_caller[value] if known else id(value)
        definition = None if known and not _parent_lacks_classes else _definition(value)
        return _callers_class, (identity, value.__name__, definition)


def _definition(kind: type) -> bytes | None:
    """Return a class pickled by value, or `None` if it can't be pickled."""
    if kind not in _definitions:
        _definitions[kind] = None
        with suppress(Exception):
            _definitions[kind] = cloudpickle.dumps(kind)
    return _definitions[kind]


def _is_by_value(kind: type, reduced: Any) -> bool:
    return reduced is not NotImplemented and kind.__module__ != "builtins"


def load_with(data: bytes, buffers: Iterable[Any] = ()) -> Any:
    """Unpickle a value of `for_worker`, and remember the caller's ids of its classes."""
    unpickler = pickle.Unpickler(io.BytesIO(data), buffers=buffers)
    value = unpickler.load()
    _ids_in_caller.update(unpickler.load())
    return value


def _inherited_or_made(identity: int, lineage: str, make: Any, arguments: Any) -> Any:
    """Return a fork's own copy of a class that travels by value, or else make the class."""
    found = _first_classes(os.getpid()).get(identity)
    return found if found is not None and _lineage(found) == lineage else make(*arguments)


def _lineage(kind: type) -> str:
    return " ".join(it.__qualname__ for it in kind.__mro__)


@cache
def _first_classes(pid: int) -> Mapping[int, type]:
    return weakref.WeakValueDictionary(all_classes())


def _callers_class(identity: int, name: str, definition: bytes | None) -> Any:
    """Return the class with this id and name, or else build it from its definition."""
    if identity not in _classes_by_id and (kind := all_classes().get(identity)) is not None:
        _classes_by_id[identity] = kind
    found = _classes_by_id.get(identity)
    if found is not None and found.__name__ == name:
        return found
    if definition is None:
        raise pickle.UnpicklingError(f"the class {name} does not exist in this process")
    found = _classes_by_id[identity] = pickle.loads(definition)
    _ids_in_caller[found] = identity
    return found
