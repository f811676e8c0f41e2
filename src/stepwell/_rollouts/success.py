"""Reads from an info whether an episode has succeeded."""

from collections.abc import Mapping
from typing import Any

import numpy as np

_KEYS = "is_success", "success"


def success_in(info: Any) -> bool | None:
    """Return whether an info reports success, or `None` if it does not say.

    Only the outermost dicts that have such a key count, so that a subtask's success is not taken
    for the task's.
    """
    level = [info] if info else []
    while level:
        values = [each[key] for each in level for key in _KEYS if key in each]
        flags = [array for array in map(_as_numbers, values) if array is not None]
        if flags:
            return any(bool((array > 0).any()) for array in flags)
        level = [it for each in level for it in each.values() if isinstance(it, Mapping)]
    return None


def _as_numbers(value: Any) -> Any:
    if value is None or isinstance(value, str | bytes | Mapping):
        return None
    array = np.asarray(value)
    return array if array.dtype.kind in "biuf" else None


def either(earlier: bool | None, later: bool | None) -> bool | None:
    """Return whether an episode has succeeded, from what two parts of it say."""
    return earlier if earlier or later is None else later
