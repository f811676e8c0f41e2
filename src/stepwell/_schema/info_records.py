"""Infos that are a few plain numbers, as in MuJoCo and ALE, kept as records in the table.

After a long step a process's caches are cold, and every object that it touches is slow. So such an
info is written while it is still warm, and is neither kept nor pickled. Any other goes in a reply.

    | id of the layout | a presence flag for each key | the values |    or all zeros, for no info
"""

import hashlib
import struct
from collections.abc import Callable
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

MAX_KEYS = 16
RECORD_BYTES = 160
NO_RECORD = bytes(RECORD_BYTES)

_HEAD_BYTES = 8 + MAX_KEYS
_MOST_SIGNATURES = 256

# Their codes for `struct`. `np.bool_` is left out, because Gymnasium keeps those as objects.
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


def _id_of(fields: Fields) -> bytes:
    """The same in every process, so that workers need not agree on a numbering."""
    return hashlib.blake2b(ascii(fields).encode(), digest_size=8).digest()


class RecordWriter:
    """Its layout grows to hold every key that it meets, so that all rows come to have the same."""

    def __init__(self, announce: Callable[[Fields], None]) -> None:
        self._announce = announce
        self._fields: Fields = ()
        self._first_keys = 0
        self._packers: dict[tuple[Any, ...], _Packer | None] = {}

    def write(self, record: memoryview, info: Any) -> bool:
        """False if `info` does not fit, which leaves the record undefined."""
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
        if self._fields:
            self._announce(self._fields)

    def _learn(self, info: dict[Any, Any]) -> _Packer | None:
        known = dict(self._fields)
        for key, value in info.items():
            usable = type(key) is str and key and type(value) in _CODES
            if not usable or known.setdefault(key, type(value)) is not type(value):
                return None
        if len(known) > MAX_KEYS:
            return None
        if len(known) > len(self._fields):
            # Keys that turn up later are sorted, since each worker meets them in its own order.
            first = self._first_keys = self._first_keys or len(known)
            fields = list(known.items())
            self._fields = *fields[:first], *sorted(fields[first:], key=itemgetter(0))
            self._packers.clear()
            self._announce(self._fields)
        present = [key for key, _ in self._fields if key in info]
        codes = [
            _CODES[kind] if key in info else f"{np.dtype(kind).itemsize}x"
            for key, kind in self._fields
        ]
        head = _id_of(self._fields) + bytes([key in info for key, _ in self._fields])
        fetch: Any = dict.values if present == list(info) else itemgetter(*present)
        return struct.Struct(f"={_HEAD_BYTES}s{''.join(codes)}").pack_into, head, fetch


class _Layout(NamedTuple):
    fields: Fields
    keys: list[str]
    dtype: np.dtype[Any]
    names_of_columns: list[str]


class RecordReader:
    def __init__(self) -> None:
        self.layouts: dict[int, _Layout] = {}

    def learn(self, fields: Fields) -> None:
        keys, types = [key for key, _ in fields], [kind for _, kind in fields]
        offsets = np.cumsum([_HEAD_BYTES, *[np.dtype(kind).itemsize for kind in types[:-1]]])
        shape: Any = {"names": keys, "formats": types, "offsets": offsets, "itemsize": RECORD_BYTES}
        names = [name for key in keys for name in (key, f"_{key}")]
        (layout_id,) = struct.unpack("q", _id_of(fields))
        self.layouts[layout_id] = _Layout(fields, keys, np.dtype(shape), names)

    def columns(self, records: bytes) -> dict[str, Any] | None:
        """Gymnasium's columns; `None` if the records have different layouts."""
        ids = set(memoryview(records).cast("q")[:: RECORD_BYTES // 8])
        ids.discard(0)
        if len(ids) != 1:
            return None if ids else {}
        _, keys, dtype, names = self.layouts[ids.pop()]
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

    def dicts(self, records: bytes) -> list[dict[Any, Any]]:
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
