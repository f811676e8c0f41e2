"""Keeps infos that are a few plain numbers, as in MuJoCo and ALE, as records in the table.

After a long step a process's caches are cold, and every object that it touches is slow. So such an
info is written while it is still warm, and is neither kept nor pickled. Any other goes in a reply.

    | id of the layout | a presence flag for each key | the values |    or all zeros, for no info
"""

import hashlib
import struct
from collections.abc import Callable
from itertools import accumulate, chain
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from stepwell._native import fastest

MAX_KEYS = 16
RECORD_BYTES = 160
NO_RECORD = bytes(RECORD_BYTES)

_HEAD_BYTES = 8 + MAX_KEYS
_MOST_SIGNATURES = 256
_MOST_PLANS = 8

# The types that a record can hold, with their codes for `struct`. `np.bool_` is left out, because
# Gymnasium keeps those as objects.
_CODES: dict[type, str] = {
    bool: "?",
    int: "q",
    float: "d",
    np.float64: "d",
    np.float32: "f",
    np.int64: "q",
    np.int32: "i",
    np.uint8: "B",
}

Fields: TypeAlias = tuple[tuple[str, type], ...]
"""A layout: each key, with its type."""

_Packer: TypeAlias = tuple[Callable[..., None], bytes, Callable[[Any], Any]]
_Plan: TypeAlias = tuple[bytes, tuple[tuple[str, type, int], ...]]
"""A record with no values yet, and each key of an info in order, with its type and offset."""


def _id_of(fields: Fields) -> bytes:
    """Return a layout's id. It is the same in every process, so workers need no numbering."""
    return hashlib.blake2b(ascii(fields).encode(), digest_size=8).digest()


def _offsets_of(fields: Fields) -> list[int]:
    """Return where each value of a layout starts, and then where the last one ends."""
    return list(accumulate([np.dtype(kind).itemsize for _, kind in fields], initial=_HEAD_BYTES))


class RecordWriter:
    """Writes infos as records, and calls `announce` with each new layout.

    The layout grows to hold every key that the writer meets, so that all rows come to have the
    same.

    Attributes:
        plans: How the first few kinds of info are written, which lets the C loop do it by itself.
    """

    def __init__(self, announce: Callable[[Fields], None]) -> None:
        self.plans: list[_Plan] = []
        self._announce = announce
        self._fields: Fields = ()
        self._first_keys = 0
        self._packers: dict[tuple[Any, ...], _Packer | None] = {}

    def write(self, record: memoryview, info: Any) -> bool:
        """Write `info`, and return whether it fitted. If not, the record is left undefined."""
        if type(info) is not dict:
            return False
        signature = *info, *map(type, info.values())
        try:
            packer = self._packers[signature]
        except KeyError:
            packer = self._learn(info)
            if len(self._packers) >= _MOST_SIGNATURES:
                self._packers.clear()
            self._packers[signature] = packer
        if packer is None:
            return False
        try:
            packer[0](record, 0, packer[1], *packer[2](info))
        except struct.error:
            return False  # A Python int beyond 64 bits.
        return True

    def announce_again(self) -> None:
        """Repeat the current layout, in case the reply that carried it was lost."""
        if self._fields:
            self._announce(self._fields)

    def _learn(self, info: dict[Any, Any]) -> _Packer | None:
        """Extend the layout for infos like this one, and return their packer if they fit."""
        known = dict(self._fields)
        for key, value in info.items():
            usable = type(key) is str and key and type(value) in _CODES
            if not usable or known.setdefault(key, type(value)) is not type(value):
                return None
        if len(known) > MAX_KEYS or any(f"_{key}" in known for key in known):
            return None  # `_key` would clash with the mask of `key`.
        if len(known) > len(self._fields):
            # Keys that turn up later are sorted, since each worker meets them in its own order.
            first = self._first_keys = self._first_keys or len(known)
            fields = list(known.items())
            self._fields = *fields[:first], *sorted(fields[first:], key=itemgetter(0))
            self._packers.clear()
            self.plans.clear()
            self._announce(self._fields)
        present = [key for key, _ in self._fields if key in info]
        codes = [
            _CODES[kind] if key in info else f"{np.dtype(kind).itemsize}x"
            for key, kind in self._fields
        ]
        head = _id_of(self._fields) + bytes([key in info for key, _ in self._fields])
        if len(self.plans) < _MOST_PLANS:
            *starts, end = _offsets_of(self._fields)
            start_of = dict(zip(dict(self._fields), starts, strict=True))
            entries = [(key, known[key], start_of[key]) for key in info]
            self.plans.append((head.ljust(end, b"\0"), tuple(entries)))
        fetch: Any = dict.values if present == list(info) else itemgetter(*present)
        return struct.Struct(f"={_HEAD_BYTES}s{''.join(codes)}").pack_into, head, fetch


class _Layout(NamedTuple):
    """Holds what a reader needs for the records of one layout."""

    columns: tuple[tuple[str, str, np.dtype[Any], int], ...]
    """For each key: itself, the name of its mask, its dtype and its offset. C reads this field."""
    fields: Fields
    keys: list[str]
    dtype: np.dtype[Any]
    names_of_columns: list[str]


def record_columns(records: bytes, layouts: dict[int, _Layout], /) -> dict[str, Any] | None:
    """Return Gymnasium's info columns, or `None` if the records have different layouts."""
    ids = set(memoryview(records).cast("q")[:: RECORD_BYTES // 8])
    ids.discard(0)
    if len(ids) != 1:
        return None if ids else {}
    _, _, keys, dtype, names = layouts[ids.pop()]
    count = len(records) // RECORD_BYTES
    values = map(np.ndarray.copy, map(np.ndarray(count, dtype, records).__getitem__, keys))
    masks = np.ndarray((len(keys), count), np.bool_, records, 8, (1, RECORD_BYTES)).copy()
    columns = dict(zip(names, chain.from_iterable(zip(values, masks))))  # noqa: B905
    flags = masks.tobytes()
    if 0 in flags:
        for index, key in enumerate(keys):
            if flags.find(1, index * count, (index + 1) * count) < 0:
                del columns[key], columns[f"_{key}"]
    return columns


_record_columns = fastest(record_columns)


class RecordReader:
    """Turns records back into infos, by the layouts that writers have announced."""

    def __init__(self) -> None:
        self.layouts: dict[int, _Layout] = {}

    def learn(self, fields: Fields) -> None:
        """Remember a layout that a writer announced."""
        keys, types = [key for key, _ in fields], [np.dtype(kind) for _, kind in fields]
        offsets = _offsets_of(fields)[:-1]
        shape: Any = {"names": keys, "formats": types, "offsets": offsets, "itemsize": RECORD_BYTES}
        columns = tuple(zip(keys, [f"_{key}" for key in keys], types, offsets, strict=True))
        names = [name for column in columns for name in column[:2]]
        (layout_id,) = struct.unpack("q", _id_of(fields))
        self.layouts[layout_id] = _Layout(columns, fields, keys, np.dtype(shape), names)

    def columns(self, records: bytes) -> dict[str, Any] | None:
        """Return Gymnasium's info columns, or `None` if the records have different layouts."""
        return _record_columns(records, self.layouts)

    def dicts(self, records: bytes) -> list[dict[Any, Any]]:
        """Return an info for each record."""
        ids = memoryview(records).cast("q")[:: RECORD_BYTES // 8].tolist()
        infos: list[dict[Any, Any]] = [{} for _ in ids]
        for layout_id in set(ids) - {0}:
            layout = self.layouts[layout_id]
            table = np.frombuffer(records, layout.dtype)
            rows = [row for row, own in enumerate(ids) if own == layout_id]
            for index, (key, kind) in enumerate(layout.fields):
                values = table[key].tolist() if kind in (bool, int, float) else table[key]
                present = records[8 + index :: RECORD_BYTES]
                for row in rows:
                    if present[row]:
                        infos[row][key] = values[row]
        return infos
