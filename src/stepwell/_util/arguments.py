"""Checks arguments, and raises errors that name them."""

from collections.abc import Sequence
from typing import Any

from stepwell._errors import error_of


def one_of(value: Any, name: str, *choices: str) -> None:
    """Raise a `ValueError` unless a value is one of `choices`."""
    if value not in choices:
        listed = " or ".join(f'"{choice}"' for choice in choices)
        raise ValueError(f"{name} must be {listed}, not {value!r}")


def whole_number(value: Any, name: str, least: int = 1) -> int:
    """Return a value as an int, or raise a `ValueError` if it is no integer from `least` up."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise ValueError(f"{name} must be a whole number from {least} up, not {value!r}")
    return int(value)


def one_each(values: Sequence[Any], count: int, name: str) -> Sequence[Any]:
    """Return `values`, if it has an entry for each of `count` environments."""
    if len(values) != count:
        message = f"{name} has {len(values)} entries for {count} environments"
        raise error_of((ValueError, AssertionError), message)  # Gymnasium 1.2 asserts.
    return values
