"""Lets the many copies of a policy in one process share the memory of its large arrays.

Each copy gets a private mapping of one anonymous file, so it may still write to its arrays.
"""

import os
import pickle
import sys
import threading
from collections.abc import Callable
from itertools import accumulate
from typing import Any

from stepwell._backends import pickling
from stepwell._backends.process.features import has_fast_link

_SMALLEST_SHARED = 4096
_ALIGNMENT = 64

_opening = threading.Lock()


class SharedPickle:
    """A payload whose large arrays and tensors lie beside its pickle."""

    def __init__(self, value: Any, visit: Callable[[Any], Any]) -> None:
        self._buffers: list[bytes] = []
        self._data = pickling.for_worker(value, lambda it: visit(it) or _as_array(it), self._take)
        self._file: Any = None

    def open(self) -> Any:
        if not (self._buffers and has_fast_link()):
            return pickling.load_with(self._data, list(map(bytearray, self._buffers)))
        from stepwell._backends.process import libc

        sizes = [-(-len(it) // _ALIGNMENT) * _ALIGNMENT for it in self._buffers]
        *starts, nbytes = accumulate(sizes, initial=0)
        with _opening:
            if self._file is None:
                file = _Descriptor(libc.memfd_create("stepwell-policy"))
                os.ftruncate(file.number, nbytes)
                shared = libc.map_shared(file.number, nbytes)
                for start, buffer in zip(starts, self._buffers, strict=True):
                    shared[start : start + len(buffer)] = buffer
                self._file = file
        memory = libc.map_private(self._file.number, nbytes)
        views = [memory[at : at + len(it)] for at, it in zip(starts, self._buffers, strict=True)]
        return pickling.load_with(self._data, views)

    def _take(self, buffer: pickle.PickleBuffer) -> bool:
        """Keep a large buffer apart, and return whether it stays in the pickle instead."""
        if is_large := buffer.raw().nbytes >= _SMALLEST_SHARED:
            self._buffers.append(buffer.raw().tobytes())
        return not is_large


class _Descriptor:
    def __init__(self, number: int) -> None:
        self.number = number

    def __del__(self) -> None:
        os.close(self.number)


def _as_array(value: Any) -> Any:
    """Return the reduction of a plain tensor to an array, whose bytes pickle can keep apart."""
    torch = sys.modules.get("torch")
    if torch and type(value) is torch.Tensor and not vars(value):
        try:
            return torch.from_numpy, (value.numpy(),)
        except (RuntimeError, TypeError):  # It has a gradient, or NumPy has no such array.
            return None
    return None
