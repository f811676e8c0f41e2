"""Counts the bytes of actions and settings, for the limit on how much of them is kept."""

import pickle
import sys
from typing import Any

import numpy as np

MAX_KEPT_BYTES = 32 << 20


def size_of(value: Any) -> int:
    """Return the bytes of a value's data. A number counts as 8, and a character as 1."""
    kind = type(value)
    if kind is bytes or kind is str:
        return len(value)
    if kind is list or kind is tuple:
        return sum(map(size_of, value))
    if kind is dict:
        return sum(map(size_of, value.values()))
    if isinstance(value, int | float | np.number | np.bool_):
        return 8
    if kind is np.ndarray and not value.dtype.hasobject:
        return int(value.nbytes)
    try:
        return len(pickle.dumps(value))
    except Exception:  # Without workers, it may be anything.
        return sys.getsizeof(value)
