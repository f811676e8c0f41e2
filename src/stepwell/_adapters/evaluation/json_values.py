"""Writes what infos and options hold as strict JSON, and reads it back without running anything.

What JSON lacks becomes an object with one of the keys `$array`, `$tuple`, `$float` and `$dict`. The
last holds the pairs of a dict whose keys are no text, or could be taken for one of these.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Set
from functools import partial
from typing import Any

import numpy as np

from stepwell._util.nested import without_tensor


def to_json(value: Any, describe: Callable[[Any], Any] = repr) -> Any:
    """Return what `json.dumps` can write.

    NumPy's scalars become Python's, tensors arrays, sets lists, and other objects what `describe`
    returns for them.
    """
    convert, value = partial(to_json, describe=describe), without_tensor(value)
    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufU":
        items = convert(value.ravel().tolist())
        return {"$array": items, "dtype": value.dtype.str, "shape": list(value.shape)}
    if isinstance(value, Mapping):
        if all(type(key) is str and not key.startswith("$") for key in value):
            return {key: convert(item) for key, item in value.items()}
        return {"$dict": [[convert(key), convert(item)] for key, item in value.items()]}
    if isinstance(value, tuple):
        return {"$tuple": list(map(convert, value))}
    if isinstance(value, np.ndarray):
        return convert(value.tolist())
    if isinstance(value, list):
        return list(map(convert, value))
    if isinstance(value, Set):
        return sorted(map(convert, value), key=repr)
    return describe(value)


def from_json(value: dict[str, Any]) -> Any:
    """Undo `to_json` for one object, as the `object_hook` of `json.loads`."""
    if "$array" in value:
        return np.array(value["$array"], value["dtype"]).reshape(value["shape"])
    if "$dict" in value:
        return {_key(key): item for key, item in value["$dict"]}
    for tag, kind in (("$tuple", tuple), ("$float", float)):
        if tag in value:
            return kind(value[tag])
    return value


def _key(value: Any) -> Any:
    """Return a dict's key in a form that can be hashed. A list there was a `frozenset`."""
    if isinstance(value, list | tuple):
        return (frozenset if isinstance(value, list) else tuple)(map(_key, value))
    return value if isinstance(value, Hashable) else repr(value)
