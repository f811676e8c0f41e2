"""Converts carried state to the plain data that files hold, and back."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from stepwell._pool.storage.plain_data import typed, whole
from stepwell._protocol.carried import Carried, Log, Values, attribute_of
from stepwell._worker.envs.carry import values
from stepwell._worker.envs.carry.known import ESSENTIAL, KNOWN_VALUES

_NUMBERS = int, float, np.generic, np.ndarray
_OF_FIXED_FORM = re.compile(
    r"(MO)?(Normalize\w+|MaxAndSkip\w+|RecordEpisodeStatistics|RecordVideo|Monitor)(#\d+)?"
    r"\.(\w+_rms|discounted_reward|_update_running_mean|_obs_buffer"
    r"|episode_count|\w+_id|total_steps|t_start)"
)
"""The attributes of the libraries' wrappers that keep their shape and kind as a run goes on."""


def store(carried: Carried) -> dict[str, Any]:
    """Return an environment's carried state as plain data."""
    return {
        "values": carried.values or {},
        "records": carried.records or {},
        "logs": store_logs(carried.logs),
    }


def load(stored: Any, initial: Carried | None) -> Carried | None:
    """Return a stored state, with `initial`'s parts for any layer that it knows nothing of."""
    if initial is None or stored is None:
        return initial
    records, logs = load_values(stored["records"]), load_logs(stored["logs"])
    loaded = load_values(stored["values"])
    require_fixed_forms(loaded | records, initial)
    return replace(
        initial,
        values={**(initial.values or {}), **loaded},
        records={label: records.get(label, own) for label, own in (initial.records or {}).items()},
        logs={label: logs.get(label, own) for label, own in initial.logs.items()},
    )


def store_logs(logs: Mapping[str, Log]) -> dict[str, Any]:
    return {
        label: [
            log.first,
            log.entries if type(log.shared) is list else bytes(log.entries),
            log.limit,
        ]
        for label, log in logs.items()
    }


def load_logs(stored: Any) -> dict[str, Log]:
    logs = {}
    for label, (first, entries, limit) in stored.items():
        if attribute_of(label) == "file":
            shared = bytearray(typed(entries, bytes))
        else:
            shared = typed(entries, list)
            values.check(shared)
            values.fill(None, shared, in_place=False)  # Entries need nothing to be filled into.
        limit = None if limit is None else whole(limit)
        logs[_label(label)] = Log(whole(first), first + len(shared), shared, limit)
    return logs


def load_values(stored: Any) -> Values:
    values.check(stored)
    return {_label(label): flat for label, flat in stored.items()}


def require_fixed_forms(loaded: Values, initial: Carried | None) -> None:
    """Raise `ValueError` if a known wrapper could not go on with one of these values."""
    own = {**(initial.values or {}), **(initial.records or {})} if initial else {}
    for label in loaded.keys() & own.keys():
        if _OF_FIXED_FORM.fullmatch(label) and not has_form_of(loaded[label], own[label]):
            raise ValueError(f"{label} has another form or shape")


def has_form_of(flat: Any, own: Any) -> bool:
    """Return whether a copy has the keys, shapes and kinds of number that another has."""
    if type(own) is tuple:
        is_alike = type(flat) is tuple and flat[0] == own[0]
        if is_alike and own[0] == "deque":
            return all(isinstance(item, _NUMBERS) for item in typed(flat[1]["items"], list))
        return is_alike and has_form_of(flat[1], own[1])
    if type(own) is dict:
        is_alike = type(flat) is dict and flat.keys() == own.keys()
        is_alike = is_alike and all(has_form_of(flat[key], own[key]) for key in own)
        return is_alike and not ({"mean", "count"} <= own.keys() and flat["count"] < 0)
    if not isinstance(own, _NUMBERS):
        return own is None or type(flat) is type(own)
    if not isinstance(flat, _NUMBERS) or np.shape(flat) != np.shape(own):
        return False
    kinds = np.asarray(flat).dtype.kind, np.asarray(own).dtype.kind
    if not np.ndim(own):
        return kinds[0] in "biuf"
    return kinds[0] == kinds[1] or kinds in [("f", "i"), ("f", "u")]  # A mean may start as ints.


def mismatch(labels: Iterable[str], initial: Carried | None) -> str | None:
    """Return why values with these labels can't be of an environment that began as `initial`.

    Further names in `carry` are allowed, as a warning may have asked for them since the saving.
    """
    theirs, ours = set(labels), set((initial and initial.values) or ())
    for label in sorted(theirs - ours):
        is_known = attribute_of(label) in KNOWN_VALUES
        remedy = "" if is_known else f"; if they have it, pass carry={(attribute_of(label),)!r}"
        return f"holds {label}, which these environments don't carry{remedy}"
    for label in sorted(ours - theirs):
        if attribute_of(label) in ESSENTIAL:
            return f"is of environments that have no {label.partition('.')[0]}"
    return None


def _label(label: str) -> str:
    if attribute_of(label).startswith("__"):
        raise ValueError(f"nothing carried is called {label!r}")
    return label
