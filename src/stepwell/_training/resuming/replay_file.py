"""Writes a replay buffer as SB3's pickle, but without the rows that it has not reached."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np


def write_buffer(buffer: Any, path: Path) -> None:
    """Write a file that `load_replay_buffer` reads, and that loads into as little memory."""
    used = buffer.size() + 1  # With `optimize_memory_usage`, the next row has an observation.

    class Pickler(pickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            is_column = type(value) is np.ndarray and value.shape[:1] == (buffer.buffer_size,)
            if not is_column or used >= len(value) or value.dtype.hasobject or value[used:].any():
                return NotImplemented
            rows = iter([(slice(used), value[:used])])
            return np.zeros, (value.shape, value.dtype), None, None, rows

    with path.open("wb") as file:
        Pickler(file, 5).dump(buffer)
