"""Copies values whose owner may go on to change them."""

import copy
from types import MappingProxyType
from typing import Any

import numpy as np

_IMMUTABLE = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range}
    | {np.dtype(code).type for code in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]}
)


def copy_value(value: Any) -> Any:
    """Return a deep copy, or the value itself if it can't be copied.

    For what environments usually return, this costs a fraction of `copy.deepcopy`.
    """
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if kind is np.ndarray and not value.dtype.hasobject:
        return value.copy()
    if kind is dict:
        if _IMMUTABLE.issuperset(map(type, value.values())):
            return value.copy()
        return {key: copy_value(item) for key, item in value.items()}
    if kind is list or kind is tuple:
        return kind(map(copy_value, value))
    if kind is MappingProxyType:  # `deepcopy` refuses it, though the dict behind it may change.
        return kind(copy_value(dict(value)))
    try:
        return copy.deepcopy(value)
    except Exception:
        return value  # A handle, such as a lock or a file: there is no data to preserve.


def copy_each(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return a deep copy of each value, at almost no cost if all are text or numbers."""
    return values if _IMMUTABLE.issuperset(map(type, values)) else tuple(map(copy_value, values))


def copy_arrays(value: Any, depth: int = 3) -> Any:
    """Copy arrays and the containers that hold them, but no other objects, which may be large."""
    if depth and type(value) is dict:
        return {key: copy_arrays(item, depth - 1) for key, item in value.items()}
    if depth and type(value) in (list, tuple):
        return type(value)([copy_arrays(item, depth - 1) for item in value])
    return value.copy() if type(value) is np.ndarray else value
