"""Copies values whose owner may go on to change them."""

import copy
from typing import Any

import numpy as np

_IMMUTABLE = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range}
    | {np.dtype(code).type for code in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]}
)


def snapshot(value: Any) -> Any:
    """A deep copy, at a fraction of `copy.deepcopy`'s cost for what environments usually return."""
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if kind is np.ndarray and not value.dtype.hasobject:
        return value.copy()
    if kind is dict:
        if _IMMUTABLE.issuperset(map(type, value.values())):
            return value.copy()
        return {key: snapshot(item) for key, item in value.items()}
    if kind is list or kind is tuple:
        return kind(map(snapshot, value))
    try:
        return copy.deepcopy(value)
    except Exception:
        return value  # A handle, such as a lock or a file: there is no data to preserve.
