"""Tells whether namespaces still hold the same objects."""

from typing import Any


def still_hold(namespaces: list[Any], values: list[tuple[Any, ...]], /) -> bool:
    """Return whether each dict or class has these very values, in order. `...` stands for any."""
    for namespace, expected in zip(namespaces, values, strict=True):
        held = vars(namespace) if isinstance(namespace, type) else namespace
        if len(held) != len(expected):
            return False
        if expected:
            for value, wanted in zip(held.values(), expected, strict=True):
                if value is not wanted and wanted is not ...:
                    return False
    return True
