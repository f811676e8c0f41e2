"""Puts NumPy's arrays and numbers in a form that avoids their slow pickling."""

from typing import Any, TypeAlias

import numpy as np

from stepwell._buffers.copying import copy_value

_Raw: TypeAlias = tuple[tuple[int, ...], str, bytearray] | dict[Any, Any]
"""A shape, the letter of a dtype, and the data; or a dict of such. A scalar has no axes."""
Frozen: TypeAlias = _Raw | list[Any]

_SCALARS = frozenset(np.dtype(code).type for code in "?bBhHiIlLqQefd")


def raw_form(value: Any) -> _Raw | None:
    """Return a copy of a plain array, a NumPy number or a dict of those, or else `None`."""
    if type(value) in _SCALARS or (type(value) is np.ndarray and value.ndim):
        dtype = value.dtype
        if dtype.kind in "biuf" and dtype.isnative:
            return value.shape, dtype.char, bytearray(value.tobytes())
    elif type(value) is dict:
        forms = dict(zip(value, map(raw_form, value.values()), strict=True))
        return forms if all(forms.values()) else None
    return None


def freeze(value: Any) -> Frozen:
    """Return an exact copy of any value, for `thaw`."""
    return raw_form(value) or [copy_value(value)]


def thaw(frozen: Frozen) -> Any:
    """Return the value that `freeze` or `raw_form` copied."""
    if isinstance(frozen, tuple):
        return np.ndarray(*frozen) if frozen[0] else np.ndarray(*frozen)[()]
    if isinstance(frozen, dict):
        return dict(zip(frozen, map(thaw, frozen.values()), strict=True))
    return frozen[0]
