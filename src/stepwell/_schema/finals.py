"""The last observation and info of an episode, which same-step autoreset reports beside the new.

Cheap environments end an episode on most steps of a batch, so these avoid the general route of
infos. A flat array whose info is empty or a record goes into the table, and needs no reply.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stepwell._schema.columns import Rows
from stepwell._schema.snapshot import snapshot

_Frozen: TypeAlias = tuple[tuple[int, ...], str, bytearray] | list[Any]
Finals: TypeAlias = dict[int, tuple[_Frozen, dict[Any, Any] | None]]
"""Those that travel in a reply, by position in its request."""

Ending: TypeAlias = tuple[int, Any]
"""A row of a batch, and its final observation."""


class FinalColumn:
    def __init__(self, array: NDArray[Any], present: NDArray[np.bool_]) -> None:
        self.array = array
        self.present = present

    def reader(self, where: Rows) -> Callable[[], list[Ending]]:
        if not isinstance(where, slice):
            array, present = self.array, self.present
            return lambda: [(at, array[row].copy()) for at, row in enumerate(where) if present[row]]
        array, read_flags = self.array[where], self.present[where].data.tobytes

        def read() -> list[Ending]:
            flags, endings = read_flags(), []
            row = flags.find(1)
            while row >= 0:
                endings.append((row, array[row].copy()))
                row = flags.find(1, row + 1)
            return endings

        return read


def freeze(observation: Any) -> _Frozen:
    """Copies it exactly as it is, and spares a plain array NumPy's slow pickling."""
    if type(observation) is np.ndarray:
        dtype = observation.dtype
        if dtype.kind in "biuf" and dtype.isnative and observation.ndim:
            return observation.shape, dtype.char, bytearray(observation.tobytes())
    return [snapshot(observation)]


def thaw(frozen: _Frozen) -> Any:
    return frozen[0] if isinstance(frozen, list) else np.ndarray(*frozen)


def add_columns(
    infos: dict[Any, Any], endings: list[Ending], columns: dict[Any, Any], count: int
) -> None:
    observations, mask = np.empty(count, object), np.zeros(count, np.bool_)
    for row, observation in endings:
        observations[row] = observation
        mask[row] = True
    infos["final_obs"], infos["_final_obs"] = observations, mask
    infos["final_info"], infos["_final_info"] = columns, mask.copy()
