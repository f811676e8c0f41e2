"""Tells whether workers would get copies of objects that a script shares with its environments.

Gymnasium's `make_vec` and SB3's `make_vec_env` build in the caller, so a later change to an
argument, or to a global of the script, reaches their environments.
"""

import dataclasses
import sys
from collections.abc import Mapping
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import FunctionType, NoneType
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec

from stepwell._adapters.logs import log

IMMUTABLE = NoneType, int, float, complex, str, bytes, range, np.generic, np.dtype, Enum, PurePath
"""The types of which a copy is as good as the original."""


def must_stay_in_caller(arguments: Mapping[str, Any], remedy: str) -> bool:
    """Return whether any argument could change later. If so, log its key, and `remedy`."""
    shared = next((name for name, value in arguments.items() if can_change(value)), None)
    if shared:
        log.warning(
            "The environments stay in this process, since %s is mutable or defined in the script, "
            "and workers would not see later changes. If it does not change, and steps are costly, "
            "pass %s for workers.",
            shared,
            remedy,
        )
    return shared is not None


def named(what: str, values: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return keyword arguments under keys for a message, such as "the argument 'size'"."""
    return {f"{what} {name!r}": value for name, value in (values or {}).items()}


def parts_of(spec: EnvSpec) -> dict[str, Any]:
    """Return, by description, what `gymnasium.make` uses of a spec without copying it."""
    parts: dict[str, Any] = {}
    layers: list[Any] = [spec, *spec.additional_wrappers]
    for it in layers:
        entry = it.entry_point
        in_script = isinstance(entry, str) and entry.startswith("__main__:")
        parts[f"the entry point of {it.name}"] = sys.modules["__main__"] if in_script else entry
        kwargs = {
            key: _uncopied(own) if it is spec else own for key, own in (it.kwargs or {}).items()
        }
        parts |= named(f"{it.name}'s registered argument", kwargs)
    return parts


def can_change(value: Any) -> bool:
    """Return whether a value may change later, as the script's code may through its globals."""
    if isinstance(value, type | FunctionType):
        script = sys.modules["__main__"]
        return (
            sys.modules.get(value.__module__, script) is script or "<locals>" in value.__qualname__
        )
    if isinstance(value, partial):
        return can_change((value.func, value.args, *value.keywords.values()))
    if isinstance(value, tuple | frozenset):
        return any(map(can_change, (type(value), *value)))
    if dataclasses.is_dataclass(value) and value.__dataclass_params__.frozen:  # type: ignore[union-attr]
        fields = [getattr(value, field.name) for field in dataclasses.fields(value)]
        return can_change((type(value), *fields))
    return not isinstance(value, IMMUTABLE) or can_change(type(value))


def _uncopied(value: Any) -> Any:
    """Return what a deep copy may still share with a value: all but its containers and arrays."""
    if type(value) in (dict, list, tuple, set):
        return tuple(map(_uncopied, value.items() if type(value) is dict else value))
    return None if type(value) is np.ndarray and not value.dtype.hasobject else value
