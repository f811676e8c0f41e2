"""Copies rows of the table into a frame, for a rollout's store and for the backup.

`_native/frames.c` does the same in C.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stepwell._buffers.columns import Rows

Copied: TypeAlias = tuple[NDArray[Any], NDArray[Any], NDArray[Any] | None]
"""A column, its frames, and perhaps a gate, which is zero for the rows that are left out."""


def copy_frame(columns: tuple[Copied, ...], rows: Rows, positions: Rows, frame: int, /) -> None:
    """Copy `rows` of each column to `positions` of a frame, modulo its number of frames."""
    for column, frames, gate in columns:
        if gate is None:
            frames[frame % len(frames), positions] = column[rows]
        elif any(gate[rows].tobytes()):
            chosen = np.flatnonzero(gate[rows])
            places = np.arange(frames.shape[1])[positions][chosen]
            frames[frame % len(frames), places] = column[rows][chosen]
