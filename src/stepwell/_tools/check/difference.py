"""Finds where two results differ."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

_DEEPEST = 8


class Difference(NamedTuple):
    """A place at which two results differ, and the value that each has there."""

    where: str
    one: Any
    other: Any

    def describe(self, one: str, other: str) -> str:
        return f"{self.where} is {_brief(self.one)} {one} and {_brief(self.other)} {other}"


def differences(one: Any, other: Any, where: str = "") -> Iterator[Difference]:
    """Yield the differences between two values, in order. An array gives only its first."""
    if where.count("[") > _DEEPEST:
        return  # Objects that refer to each other.
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        for key in {**one, **other}:
            inner = f"{where}[{key!r}]" if where else str(key)
            yield from differences(one.get(key, "absent"), other.get(key, "absent"), inner)
    elif _is_sequence(one) and _is_sequence(other) and len(one) == len(other):
        for index, (a, b) in enumerate(zip(one, other, strict=True)):
            yield from differences(a, b, f"{where}[{index}]")
    elif _is_numeric(one) and _is_numeric(other):
        a, b = np.asarray(one), np.asarray(other)
        if a.shape != b.shape:
            yield Difference(f"{where}.shape", a.shape, b.shape)
        elif a.dtype != b.dtype and a.ndim:
            yield Difference(f"{where}.dtype", a.dtype.name, b.dtype.name)
        elif (unequal := (a != b) & ~((a != a) & (b != b))).any():
            first = tuple(np.argwhere(unequal)[0].tolist())
            yield Difference(f"{where}{list(first) or ''}", a[first].item(), b[first].item())
    elif type(one) is type(other) and _compares_by_identity(type(one)):
        yield from differences(getattr(one, "__dict__", 0), getattr(other, "__dict__", 0), where)
    elif type(one) is not type(other) or not np.all(one == other):
        yield Difference(where, one, other)


def _compares_by_identity(kind: Any) -> bool:
    return kind.__eq__ is object.__eq__


def _is_sequence(value: Any) -> bool:
    objects = isinstance(value, np.ndarray) and value.dtype.hasobject and value.ndim > 0
    return objects or isinstance(value, list | tuple)


def _is_numeric(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufc"
    return isinstance(value, int | float)


def _brief(value: Any) -> str:
    text = " ".join(repr(value).split())
    return text if len(text) <= 60 else f"{text[:57]}..."
