"""Packs a block's infos for a reply: an entry per key, with values of one type as raw bytes.

Pickling a NumPy scalar takes microseconds, and MuJoCo makes several per step. Packed, the
receiver's work grows with keys, not environments. Packing loses nothing, so both Gymnasium's
columns and a dict per row can be made straight from it.
"""

import struct
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

# What an entry's data holds. Plain strings and tuples, because they pickle fastest.
PYTHON_SCALARS, NUMPY_SCALARS, ARRAYS, DICTS, OBJECTS = "pnado"

Kind: TypeAlias = tuple[str, str, tuple[int, ...]]
"""One of the constants above, then the dtype and shape of raw values."""

PackedInfos: TypeAlias = list[tuple[Any, list[int] | None, Kind, Any]]
"""Per key: the key, the positions of the infos that have it (`None`: all), the kind, the data."""

_RAW_CODES = "?bBhHiIqQlLefdFD"
_CODES = {np.dtype(code): code for code in _RAW_CODES}
_SCALAR_KINDS: dict[type, Kind] = {
    **{np.dtype(code).type: (NUMPY_SCALARS, code, ()) for code in _RAW_CODES},
    **{kind: (PYTHON_SCALARS, np.dtype(kind).char, ()) for kind in (bool, int, float)},
}
_DICTS: Kind = (DICTS, "", ())
_OBJECTS: Kind = (OBJECTS, "", ())


def pack(infos: Sequence[dict[Any, Any] | None]) -> PackedInfos:
    """Return an entry for each key that any of the infos has. `None` counts as an empty info."""
    filled = list(filter(None, infos))
    if not filled:
        return []
    layouts = set(map(tuple, filled))
    if len(layouts) == 1:
        positions = None
        if len(filled) < len(infos):
            positions = [position for position, info in enumerate(infos) if info]
        columns = zip(*[info.values() for info in filled], strict=True)
        return [
            (key, positions, *_pack_values(values))
            for key, values in zip(layouts.pop(), columns, strict=True)
        ]
    by_key: dict[Any, dict[int, Any]] = {}
    for position, info in enumerate(infos):
        for key, value in (info or {}).items():
            by_key.setdefault(key, {})[position] = value
    return [
        (key, None if len(found) == len(infos) else list(found), *_pack_values([*found.values()]))
        for key, found in by_key.items()
    ]


def _pack_values(values: Sequence[Any]) -> tuple[Kind, Any]:
    """Return the kind and data of one key's values: raw bytes if they share a type and shape."""
    types = set(map(type, values))
    if len(types) == 1:
        only = types.pop()
        if kind := _SCALAR_KINDS.get(only):
            try:
                if kind[1] in "?dlq":
                    return kind, struct.pack(f"{len(values)}{kind[1]}", *values)
                return kind, np.array(values, kind[1]).tobytes()
            except struct.error:
                pass  # A Python int beyond 64 bits.
        elif only is dict:
            return _DICTS, pack(values)
        elif only is np.ndarray:
            dtype, shape = values[0].dtype, values[0].shape
            if (code := _CODES.get(dtype)) and shape and 0 not in shape:
                raw = [v.tobytes() for v in values if v.dtype == dtype and v.shape == shape]
                if len(raw) == len(values):
                    return (ARRAYS, code, shape), b"".join(raw)
    return _OBJECTS, list(values)


def unpack(packed: PackedInfos, count: int) -> list[dict[Any, Any]]:
    """Return the `count` dicts that were packed."""
    infos: list[dict[Any, Any]] = [{} for _ in range(count)]
    unpack_into(infos, packed)
    return infos


def unpack_into(infos: list[dict[Any, Any]], packed: PackedInfos) -> None:
    """Add the packed keys to `infos`, which has a dict for each position."""
    for key, positions, kind, data in packed:
        owners = infos if positions is None else [infos[position] for position in positions]
        for info, value in zip(owners, unpack_values(kind, data, len(owners)), strict=True):
            info[key] = value


def unpack_values(kind: Kind, data: Any, count: int) -> list[Any]:
    """Return the `count` values of one entry, with the types that they had."""
    if kind[0] == OBJECTS:
        return list(data)
    if kind[0] == DICTS:
        return unpack(data, count)
    array = raw_array(kind, [data])
    return array.tolist() if kind[0] == PYTHON_SCALARS else list(array)


def raw_array(kind: Kind, chunks: list[bytes]) -> NDArray[Any]:
    """Return a new, writable array with a row for each value in `chunks`."""
    flat = np.frombuffer(bytearray().join(chunks), kind[1])
    return flat.reshape(-1, *kind[2]) if kind[2] else flat
