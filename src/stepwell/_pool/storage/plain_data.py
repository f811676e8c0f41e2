"""Turns plain data and arrays into JSON and one run of bytes, and back. Nothing is executed."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

_NUMERIC = "biufc"
_BYTES_OF_A_ROW = 104


class NotPlainError(TypeError):
    """Reports a value that can't be stored. The message describes it, to complete a sentence."""


class Encoder:
    """Turns values into what JSON can hold, and gathers the bytes of their arrays in `data`."""

    def __init__(self) -> None:
        self.data = bytearray()

    def encode(self, value: Any) -> Any:
        """Return a value in a form that JSON can hold, or raise `NotPlainError`."""
        kind = type(value)
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return value
        if kind is float:
            return {"float": repr(value)}
        if kind is bytes:
            return {"bytes": self._array(np.frombuffer(value, np.uint8))}
        if _is_array(value):
            return {"array" if kind is np.ndarray else "scalar": self._array(np.asarray(value))}
        if kind is list:
            if _are_rows(value):
                return {"rows": self._array(np.array(value, value[0].dtype))}
            return list(map(self.encode, value))
        if kind is tuple:
            return {"tuple": list(map(self.encode, value))}
        if kind is dict:
            return {"dict": [[self.encode(key), self.encode(item)] for key, item in value.items()]}
        raise NotPlainError(f"a {kind.__qualname__}, which is neither plain data nor an array")

    def _array(self, array: np.ndarray[Any, Any]) -> list[Any]:
        """Append an array's bytes to `data`, and return its dtype, shape and offset."""
        place = [array.dtype.str, list(array.shape), len(self.data)]
        self.data += array.tobytes()
        return place


class Decoder:
    """Rebuilds the values that an `Encoder` encoded, in the same order.

    It raises `ValueError`, `TypeError` or `LookupError` for what no `Encoder` wrote. `spend` is
    told the bytes that a list of rows will take, and may raise.
    """

    def __init__(self, data: bytes, spend: Callable[[int], None]) -> None:
        self._data = data
        self._spend = spend
        self._used = 0

    def decode(self, node: Any) -> Any:
        if isinstance(node, list):
            return list(map(self.decode, node))
        if not isinstance(node, dict):
            return node
        ((tag, content),) = node.items()
        if tag == "dict":
            return {self.decode(key): self.decode(item) for key, item in content}
        if tag == "tuple":
            return tuple(map(self.decode, content))
        if tag == "float":
            return float(content)
        array = self._array(*content)
        if tag == "rows":
            self._spend(len(array) * (_BYTES_OF_A_ROW + 16 * array.ndim))
        convert = {"array": np.asarray, "scalar": lambda it: it[()], "rows": list, "bytes": bytes}
        return convert[tag](array)  # type: ignore[operator]

    def _array(self, dtype_name: str, shape: list[int], offset: int) -> np.ndarray[Any, Any]:
        dtype = np.dtype(str(dtype_name))
        # No byte serves twice, so arrays take no more memory than the data.
        if dtype.kind not in _NUMERIC + "SU" or offset < self._used or min(shape, default=0) < 0:
            raise ValueError("an array is out of place")
        flat = np.frombuffer(self._data, dtype, math.prod(map(int, shape)), offset)
        self._used = offset + flat.nbytes
        return flat.reshape(shape).copy()


def typed(value: Any, *kinds: type | None) -> Any:
    """Return a stored value if it is of one of these types, where `None` stands for its own."""
    if (None if value is None else type(value)) not in kinds:
        names = " or ".join(kind.__name__ if kind else "None" for kind in kinds)
        raise ValueError(f"a {type(value).__name__} stands in place of a {names}")
    return value


def whole(value: Any, limit: float = 2**62) -> int:
    """Return a stored value if it is an int from 0 to `limit`."""
    if not 0 <= typed(value, int) <= limit:
        raise ValueError(f"{value} is out of range")
    return int(value)


def _is_array(value: Any) -> bool:
    is_numpy = type(value) is np.ndarray or isinstance(value, np.generic)
    return is_numpy and value.dtype.kind in _NUMERIC + "SU" and value.dtype.itemsize > 0


def _are_rows(values: list[Any]) -> bool:
    """Return whether stacking the values into one array, and iterating it, gives them back."""
    if len(values) < 2 or not _is_array(first := values[0]) or first.dtype.kind not in _NUMERIC:
        return False
    if not first.size or (type(first) is np.ndarray and not first.shape):
        return False
    form = type(first), first.dtype, first.shape
    return all(type(it) is form[0] and (it.dtype, it.shape) == form[1:] for it in values)
