"""Reads from an info whether an episode has succeeded."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from stepwell._util.nested import without_tensor

_KEYS = "is_success", "success"


def success_in(info: Any) -> bool | None:
    """Return whether an info reports success, or `None` if it does not say.

    Only the outermost dicts that have such a key count, so that a subtask's success is not taken
    for the task's.
    """
    level = [info] if info else []
    while level:
        flags = [_as_flag(each[key]) for each in level for key in _KEYS if key in each]
        if True in flags or False in flags:
            return True in flags
        level = [it for each in level for it in each.values() if isinstance(it, Mapping)]
    return None


def _as_flag(value: Any) -> bool | None:
    """Return whether a number, or any in an array, is above zero. Other values say nothing."""
    if isinstance(value, int | float | np.bool_):
        return bool(value > 0)
    if value is None or isinstance(value, str | bytes | Mapping):
        return None
    array = np.asarray(without_tensor(value))
    return bool((array > 0).any()) if array.dtype.kind in "biuf" else None


def either(earlier: bool | None, later: bool | None) -> bool | None:
    """Return whether an episode has succeeded, from what two parts of it say."""
    return earlier if earlier or later is None else later
