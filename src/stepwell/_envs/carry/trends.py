"""Finds attributes that outlive an episode and are not carried, such as a count of all steps.

Such a number moves in one direction from reset to reset. One that a reset sets does not move, and
one that a reset draws soon turns back.
"""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import Space

from stepwell._envs.carry.known import known_for, library_of, named_layers
from stepwell._envs.carry.values import attributes, is_plain_object
from stepwell._protocol.carried import Trend

_FIRST_LOOKS = 8
_MOVES_OF_A_COUNTER = 5
_SMALLEST_TIMESTAMP = 1e9


def is_due(resets: int) -> bool:
    """Return whether to look after this many resets. Looks get rarer, so a long run pays none."""
    return resets <= _FIRST_LOOKS or resets.bit_count() == 1


def has_foreign_layers(env: Any, _: None) -> bool:
    """Return whether some layer is not from one of the libraries whose state is known."""
    return any(not library_of(type(layer)) for _, layer in named_layers(env))


def numbers(env: Any, carried_names: tuple[str, ...]) -> dict[str, float]:
    """Return, by label, the numbers and sizes that such layers hold and that are not carried."""
    layers = list(named_layers(env))
    found: dict[str, float] = {}
    skipped = {id(layer) for _, layer in layers}
    for title, layer in layers:
        if not library_of(type(layer)):
            known = known_for(layer)
            names = {*carried_names, *known.values, *known.records, *known.logs}
            for name, value in list(getattr(layer, "__dict__", {}).items()):
                if name in names or id(value) in skipped:
                    continue
                with suppress(Exception):  # It may be anything, and looking must not end a run.
                    found.update(_numbers_in(f"{title}.{name}", value))
    return found


def updated(
    trends: Mapping[str, Trend] | None, now: Mapping[str, float], were_set: bool
) -> dict[str, Trend]:
    """Return the trends that still hold. If settings `were_set`, a change may be theirs."""
    if trends is None:
        return {label: Trend(value, value) for label, value in now.items()}
    kept = {}
    for label, (first, last, moves) in trends.items():
        value = now.get(label)
        if value is not None and (value - last) * (last - first) >= 0:
            kept[label] = Trend(first, value, moves + (value != last and not were_set))
    return kept


def started_over(trends: Mapping[str, Trend], now: Mapping[str, float]) -> list[str]:
    """Return the labels that had moved, and that a new instance has at their first values."""
    return [label for label, it in trends.items() if it.moves and now.get(label) == it.first]


def counters(trends: Mapping[str, Trend]) -> list[str]:
    """Return the labels that have counted for too long for it to be chance, and are no clocks."""
    return [
        label
        for label, (first, last, moves) in trends.items()
        if moves >= _MOVES_OF_A_COUNTER
        and abs(first) < _SMALLEST_TIMESTAMP
        and round(last - first, 7).is_integer()
    ]


def _numbers_in(label: str, value: Any, descends: bool = True) -> Iterator[tuple[str, float]]:
    if type(value) in (int, float) or isinstance(value, np.integer | np.floating):
        if math.isfinite(value):
            yield label, float(value)
    elif isinstance(value, list | dict | set | deque):
        yield label, float(len(value))
    elif descends and is_plain_object(value) and not isinstance(value, Space):
        for name, inner in attributes(value).items():
            yield from _numbers_in(f"{label}.{name}", inner, descends=False)
