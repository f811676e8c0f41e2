"""Builds Gymnasium's masked info columns from packed infos.

Gymnasium gives a column the type of the first value it sees and casts the rest. The columns here
are the same wherever that loses nothing. Otherwise they widen, if need be to objects.
"""

import warnings
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stepwell._buffers import packed_infos
from stepwell._buffers.packed_infos import DICTS, NUMPY_SCALARS, OBJECTS, Kind, PackedInfos

InfoPart: TypeAlias = tuple[Sequence[int], PackedInfos]
"""Packed infos, and the position of each in the batch."""

_Piece: TypeAlias = tuple[Sequence[int], Kind, Any]

# `np.bool_` is no `np.number`, so Gymnasium keeps those as objects.
_NUMPY_BOOLS: Kind = (NUMPY_SCALARS, "?", ())


def batch_infos(infos: Sequence[dict[Any, Any]]) -> dict[Any, Any]:
    """Turn an info for each row into the dict of arrays and masks that `Batch.infos` has.

    Unlike Gymnasium, it widens a column's dtype where a later value would not fit the first's.

        batch_infos([{"lives": 3}, {}])  # {"lives": array([3, 0]), "_lives": array([True, False])}
    """
    return build([(range(len(infos)), packed_infos.pack(infos))], len(infos))


def build(parts: Sequence[InfoPart], count: int) -> dict[Any, Any]:
    """Return the info columns of a batch of `count`, with a mask under `_key` for each key."""
    columns = _build_regular(parts, count) if parts else {}
    return _build_any(parts, count) if columns is None else columns


def _build_regular(parts: Sequence[InfoPart], count: int) -> dict[Any, Any] | None:
    """Build the columns of the usual case quickly, or return `None` for any other.

    In the usual case the parts cover the batch in order, and every info has the same keys with the
    same kinds of number.
    """
    first, covered = parts[0][1], 0
    for rows, packed in parts:
        if rows != range(covered, covered + len(rows)) or len(packed) != len(first):
            return None
        covered += len(rows)
    if covered != count:
        return None
    columns, mask = {}, np.frombuffer(b"\1" * count, np.bool_)
    for index, (key, _, kind, _) in enumerate(first):
        if kind[0] in (DICTS, OBJECTS) or kind == _NUMPY_BOOLS:
            return None
        chunks = []
        for _, packed in parts:
            entry = packed[index]
            if entry[:3] != (key, None, kind):
                return None
            chunks.append(entry[3])
        columns[key] = packed_infos.raw_array(kind, chunks)
        columns[f"_{key}"] = mask.copy()
    return columns


def _build_any(parts: Sequence[InfoPart], count: int) -> dict[Any, Any]:
    """Build the columns key by key, whichever infos have each key and whatever its values are."""
    by_key: dict[Any, list[_Piece]] = {}
    for rows, packed in parts:
        for key, positions, kind, data in packed:
            where = rows if positions is None else [rows[position] for position in positions]
            by_key.setdefault(key, []).append((where, kind, data))

    columns: dict[Any, Any] = {}
    everyone = list(range(count))
    for key, pieces in by_key.items():
        rows = []
        for piece in pieces:
            rows += piece[0]
        complete = rows == everyone
        columns[key] = _column(pieces, None if complete else rows, count)
        mask = bytearray(b"\1" * count if complete else count)
        if not complete:
            for row in rows:
                mask[row] = True
        columns[f"_{key}"] = np.frombuffer(mask, np.bool_)
    return columns


def _column(pieces: list[_Piece], rows: list[int] | None, count: int) -> Any:
    """Return one key's column. `rows` is `None` if the pieces cover the batch in order."""
    kind = pieces[0][1]
    if all([piece[1] == kind for piece in pieces]):
        if kind[0] == DICTS:
            return build([(where, data) for where, _, data in pieces if data], count)
        if kind[0] != OBJECTS and kind != _NUMPY_BOOLS:
            values = packed_infos.raw_array(kind, [piece[2] for piece in pieces])
            if rows is None:
                return values
            column = np.zeros((count, *kind[2]), values.dtype)
            column[rows] = values
            return column

    by_row: dict[int, Any] = {}
    for where, kind, data in pieces:
        by_row.update(zip(where, packed_infos.unpack_values(kind, data, len(where)), strict=True))
    return _column_of_mixed(dict(sorted(by_row.items())), count)


def _column_of_mixed(by_row: dict[int, Any], count: int) -> Any:
    """Return the column of values that differ in kind, or that were not packed as bytes."""
    values = list(by_row.values())
    if all(isinstance(value, dict) for value in values):
        return build([(list(by_row), packed_infos.pack(values))], count)
    first = values[0]
    if type(first) in (int, float, bool) or isinstance(first, np.number | np.ndarray):
        column = _lossless_array(by_row, count)
        if column is not None:
            return column
    return _objects(by_row, count)


def _lossless_array(by_row: dict[int, Any], count: int) -> NDArray[Any] | None:
    """Return an array that holds every value exactly, or `None` if there is none.

    It has the first value's dtype, as in Gymnasium, or failing that the widest.
    """
    try:
        arrays = [np.asarray(value) for value in by_row.values()]
        widest = np.result_type(*{array.dtype for array in arrays})
    except (ValueError, TypeError):
        return None
    first = arrays[0]
    families = {"number" if array.dtype.kind in "biufc" else array.dtype.kind for array in arrays}
    if len(families) > 1 or any(array.shape != first.shape for array in arrays):
        return None
    if first.dtype.hasobject and not first.shape:
        return None
    for dtype in (first.dtype, widest):
        if all(_survives_cast(array, dtype) for array in arrays):
            column = np.zeros((count, *first.shape), dtype)
            column[list(by_row)] = [array.astype(dtype) for array in arrays]
            return column
    return None


def _survives_cast(array: NDArray[Any], dtype: np.dtype[Any]) -> bool:
    if array.dtype == dtype:
        return True
    with warnings.catch_warnings(action="ignore"):
        cast = array.astype(dtype)
    # As Python objects, ints and floats compare exactly. NaN is the one value unequal to itself.
    same = cast.astype(object) == array.astype(object)
    if array.dtype.kind == "f" and dtype.kind in "biu":
        same &= np.signbit(array) == (cast < 0)  # These have no negative zero.
    return bool(np.all(same | ((cast != cast) & (array != array))))


def _objects(by_row: dict[int, Any], count: int) -> NDArray[np.object_]:
    column = np.empty(count, object)
    for row, value in by_row.items():
        column[row] = value
    return column
