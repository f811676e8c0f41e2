"""Copies an attribute's value as plain data, and fills such a copy into another instance's value.

A copy holds scalars, arrays, lists and dicts as themselves. Anything else is a pair of a tag and
its content. The tag `part`, which `originals.py` explains, holds `[key, module, class, copy]`.
Without it no class is named, so an object can only be filled into one that exists already.
"""

import copy
import enum
import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from stepwell._util.generators import bit_generator_named

_IMMUTABLE_TYPE = 1 << 8  # CPython's flag for a class that is not written in Python.
_SCALARS = frozenset([type(None), bool, int, float, str, bytes])
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_GENERATORS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    "Generator": (
        np.random.Generator,
        lambda it: it.bit_generator.state,
        lambda it, state: setattr(it.bit_generator, "state", state),
    ),
    "RandomState": (
        np.random.RandomState,
        lambda it: it.get_state(legacy=False),
        np.random.RandomState.set_state,
    ),
    "Random": (random.Random, random.Random.getstate, random.Random.setstate),
}
_DICTS: dict[str, Any] = {"Counter": Counter, "OrderedDict": OrderedDict}
_DICTS |= {
    f"defaultdict({it.__name__})": partial(defaultdict, it) for it in (int, float, list, set, dict)
}
_CONTENTS: dict[str, Any] = dict.fromkeys(["object", "deque", "mapping", *_DICTS], dict)
_CONTENTS |= dict.fromkeys(["part", "new", "enum", "namedtuple", *_COLLECTIONS], list)
_NEED_A_COUNTERPART = frozenset(["object", "mapping", "namedtuple", "enum", *_GENERATORS])
_PARTS = np.ndarray, list, dict, set, deque, enum.Enum, *(it[0] for it in _GENERATORS.values())


class CannotCarryError(TypeError):
    """Reports a value that can't be copied or filled in. The message follows the value's name."""


def flatten(value: Any, tag: Callable[[Any, Any], Any] | None = None) -> Any:
    """Return a copy of a value as plain data and arrays.

    What `tag(part, copy)` returns takes the place of each part's copy.
    """

    def flat(it: Any) -> Any:
        if type(it) in _SCALARS:
            return it
        return tag(it, _content(it, flat)) if tag and is_part(it) else _content(it, flat)

    try:
        return flat(value)
    except RecursionError:
        raise CannotCarryError("refers to itself") from None


def fill(
    current: Any, flat: Any, in_place: bool, fill_part: Callable[..., Any] | None = None
) -> Any:
    """Return the value that `flat` is a copy of, made from `current` as far as possible.

    Objects are always filled in place. Arrays and collections are if `in_place`, which reaches
    whatever else refers to them. `fill_part(current, *content)` makes what is tagged as a part.
    """

    def inner(own: Any, item: Any, reuses: bool = in_place) -> Any:
        if type(item) is tuple and item[0] == "part" and fill_part:
            return fill_part(own, *item[1])
        if type(item) is tuple and item[0] == "new":  # Format 2 marks what had been replaced.
            return inner(own, item[1][0], False)
        return _fill(own, item, reuses, inner)

    return inner(current, flat)


def blank(flat: Any, current: Any, find_class: Callable[[], Any]) -> Any:
    """Return a new value that `flat` can be filled into, or `None` if it needs none."""
    tag, content = flat if type(flat) is tuple else (None, None)
    if tag not in _NEED_A_COUNTERPART:
        return None
    if tag == "Generator":
        return np.random.Generator(bit_generator_named(content["bit_generator"])())
    if tag in _GENERATORS:
        return _GENERATORS[tag][0]()
    kind = find_class()
    if tag == "mapping":
        return copy.copy(current) if type(current) is kind else None
    if tag == "enum":
        return enum.EnumType.__call__(kind, fill(None, content[0], in_place=False))
    return object.__new__(kind) if tag == "object" else tuple.__new__(kind, content)


def same(one: Any, other: Any) -> bool:
    """Return whether two copies are of equal values."""
    kind = type(one)
    if kind is not type(other):
        return False
    if kind is dict:
        return list(one) == list(other) and same([*one.values()], [*other.values()])
    if kind is tuple and one[:1] == other[:1] and one[:1] in [("set",), ("frozenset",)]:
        return sorted(map(repr, one[1])) == sorted(map(repr, other[1]))
    if kind in (list, tuple):
        return len(one) == len(other) and all(map(same, one, other))
    if kind is np.ndarray:
        return bool((one.shape, one.tobytes()) == (other.shape, other.tobytes()))
    return repr(one) == repr(other)


def check(flat: Any) -> None:
    """Raise `ValueError` unless a value that was read from a file is such a copy."""
    if type(flat) is tuple:
        tag, content = flat
        if tag in _GENERATORS:
            return
        if type(content) is not _CONTENTS.get(tag):
            raise ValueError(f"no carried value is a {tag!r} of a {type(content).__name__}")
        if tag == "object" and any(name.startswith("__") for name in content):
            raise ValueError("no carried object has a special attribute")
        if tag == "part" and [*map(type, content[:-1])] not in ([str] * 3, [int, str, str]):
            raise ValueError("no carried part lacks its key or class")
        check(content)
    elif type(flat) in (dict, list):
        for item in flat.values() if type(flat) is dict else flat:
            check(item)


def is_part(value: Any) -> bool:
    """Return whether it matters which object a value is, or of which class."""
    kind = type(value)
    is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_make")
    return is_named_tuple or issubclass(kind, _PARTS) or is_plain_object(value)


def is_plain_object(value: Any) -> bool:
    """Return whether all that an object holds is in its attributes, as no native class's is."""
    kind: Any = type(value)
    is_native = kind.__flags__ & _IMMUTABLE_TYPE or kind.__new__ is not object.__new__
    return not is_native or kind is SimpleNamespace


def attributes(value: Any) -> dict[str, Any]:
    """Return the attributes of an object, with those in slots."""
    state: Any = object.__getstate__(value)
    own, slots = state if type(state) is tuple else (state, None)
    return {**(own or {}), **slots} if slots else own or {}


def _content(value: Any, flat: Callable[[Any], Any]) -> Any:
    """Return the copy of a value that is no scalar of Python's. `flat` makes those of its parts."""
    kind = type(value)
    if kind is np.ndarray or isinstance(value, np.generic):
        if value.dtype.kind not in "biufcSU":
            raise CannotCarryError(f"holds an array of the dtype {value.dtype}")
        return value.copy() if kind is np.ndarray else value
    if isinstance(value, enum.Enum):
        return "enum", [flatten(value.value)]
    if is_plain_object(value):
        named = attributes(value).items()
        return "object", {name: flat(it) for name, it in named if not name.startswith("__")}
    if kind is list:
        return list(map(flat, value))
    if isinstance(value, dict):
        items = {_key(key): flat(item) for key, item in value.items()}
        return items if kind is dict else (_tag_of_dict(value), items)
    if kind in (tuple, set, frozenset):
        return kind.__name__, list(map(flat, value))
    if isinstance(value, tuple) and hasattr(kind, "_make"):
        return "namedtuple", list(map(flat, value))
    if kind is deque:
        return "deque", {"items": list(map(flat, value)), "maxlen": value.maxlen}
    for tag, (generator, get_state, _) in _GENERATORS.items():
        if kind is generator:
            return tag, get_state(value)
    raise CannotCarryError(
        f"holds a {kind.__qualname__}, which is not plain data, an array or an object of such"
    )


def _tag_of_dict(value: dict[Any, Any]) -> str:
    """Return the tag in `_DICTS` that makes such a dict, or else that of any other subclass."""
    form = type(value), getattr(value, "default_factory", None)
    for tag, make in _DICTS.items():
        if form == (type(empty := make()), getattr(empty, "default_factory", None)):
            return tag
    return "mapping"


def _key(key: Any) -> Any:
    if type(key) is tuple:
        return tuple(map(_key, key))
    if type(key) not in _SCALARS and not isinstance(key, np.generic):
        raise CannotCarryError(f"holds a dict whose key is a {type(key).__qualname__}")
    return key


def _item(sequence: Any, index: int) -> Any:
    has_it = isinstance(sequence, list | tuple | deque) and index < len(sequence)
    return sequence[index] if has_it else None


def _fill_items(current: Any, flat: list[Any], inner: Callable[..., Any]) -> list[Any]:
    return [inner(_item(current, index), item) for index, item in enumerate(flat)]


def _fill_dict(current: Any, flat: dict[Any, Any], reuses: bool, inner: Callable[..., Any]) -> Any:
    target = current if reuses else copy.copy(current)
    makes_items = isinstance(target, defaultdict) and target.default_factory
    look_up = target.__getitem__ if makes_items else target.get
    items = {key: inner(look_up(key), item) for key, item in flat.items()}
    target.clear()
    target.update(items)
    return target


def _fill(current: Any, flat: Any, reuses: bool, inner: Callable[..., Any]) -> Any:
    """Fill one level of a value. `inner(current, flat)` fills each of its items."""
    kind = type(flat)
    if kind is np.ndarray:
        alike = type(current) is kind and (current.shape, current.dtype) == (flat.shape, flat.dtype)
        if not (reuses and alike and current.flags.writeable):
            return flat.copy()
        current[...] = flat
        return current
    if kind is dict:
        return _fill_dict(current if isinstance(current, dict) else {}, flat, reuses, inner)
    if kind is list:
        items = _fill_items(current, flat, inner)
        if not (reuses and type(current) is list):
            return items
        current[:] = items
        return current
    return _fill_tagged(current, flat[0], flat[1], reuses, inner) if kind is tuple else flat


def _fill_tagged(
    current: Any, tag: str, content: Any, reuses: bool, inner: Callable[..., Any]
) -> Any:
    if tag in _DICTS or tag == "mapping":
        if isinstance(current, dict) and type(current) is not dict and _tag_of_dict(current) == tag:
            return _fill_dict(current, content, reuses, inner)
        if tag in _DICTS:
            return _fill_dict(_DICTS[tag](), content, reuses, inner)
    if tag == "object" and is_plain_object(current):
        own = attributes(current)
        for name, item in content.items():
            object.__setattr__(current, name, inner(own.get(name), item))
        return current
    if tag == "namedtuple" and hasattr(current, "_make"):
        return current._make(_fill_items(current, content, inner))
    if tag in _GENERATORS and type(current) is _GENERATORS[tag][0]:
        _GENERATORS[tag][2](current, content)
        return current
    if tag in _NEED_A_COUNTERPART or tag == "part":
        raise CannotCarryError("holds an object where a new instance has none to fill")
    if tag == "deque":
        new = deque(_fill_items(current, content["items"], inner), content["maxlen"])
        if not (reuses and type(current) is deque and current.maxlen == new.maxlen):
            return new
        current.clear()
        current.extend(new)
        return current
    items = _COLLECTIONS[tag](_fill_items(current, content, inner))
    if not (reuses and tag == "set" and type(current) is set):
        return items
    current.clear()
    current.update(items)
    return current
