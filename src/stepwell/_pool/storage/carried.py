"""Converts carried state to the plain data that files hold, and back."""

import operator
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from stepwell._envs.carry import values
from stepwell._envs.carry.known import KNOWN_VALUES
from stepwell._protocol.carried import Carried, Log, Trend, Values, attribute_of, carry_remedy


def store(carried: Carried) -> dict[str, Any]:
    trends = carried.trends
    return {
        "values": carried.values or {},
        "records": carried.records or {},
        "logs": store_logs(carried.logs),
        "trends": trends and {label: list(trend) for label, trend in trends.items()},
    }


def load(stored: Any, initial: Carried | None) -> Carried | None:
    """Return a stored state, with `initial`'s parts for any layer that it knows nothing of."""
    if initial is None or stored is None:
        return initial
    trends = stored["trends"] and {
        _label(label): Trend(float(first), float(last), operator.index(moves))
        for label, (first, last, moves) in stored["trends"].items()
    }
    records, logs = load_values(stored["records"]), load_logs(stored["logs"])
    return replace(
        initial,
        values={**(initial.values or {}), **load_values(stored["values"])},
        records={label: records.get(label, own) for label, own in (initial.records or {}).items()},
        logs={label: logs.get(label, own) for label, own in initial.logs.items()},
        trends=trends,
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
        shared = bytearray(entries) if attribute_of(label) == "file" else list(entries)
        values.check(shared)
        first = operator.index(first)
        logs[_label(label)] = Log(
            first, first + len(shared), shared, limit and operator.index(limit)
        )
    return logs


def load_values(stored: Any) -> Values:
    values.check(stored)
    return {_label(label): flat for label, flat in stored.items()}


def mismatch(labels: Iterable[str], initial: Carried | None) -> str | None:
    """Return why values with these labels can't be of an environment that began as `initial`.

    Further names in `carry` are allowed, as a warning may have asked for them since the saving.
    """
    theirs, ours = set(labels), set((initial and initial.values) or ())
    for label in sorted(theirs - ours):
        is_known = attribute_of(label) in KNOWN_VALUES
        remedy = "" if is_known else f"; if they have it, pass {carry_remedy([label])}"
        return f"holds {label}, which these environments don't carry{remedy}"
    for label in sorted(ours - theirs):
        if attribute_of(label) in KNOWN_VALUES:
            return f"is of environments that have no {label.partition('.')[0]}"
    return None


def _label(label: str) -> str:
    if attribute_of(label).startswith("__"):
        raise ValueError(f"nothing carried is called {label!r}")
    return label
