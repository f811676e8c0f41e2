"""Carries an episode's last observation and info, which same-step autoreset also reports.

Cheap environments end an episode on most steps of a batch, so these are not sent as other infos
are. A flat array whose info is empty or a record goes into the table, and needs no reply.
`_native/finals.c` has the two functions in C.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stepwell._buffers.columns import Rows
from stepwell._buffers.freezing import Frozen
from stepwell._native import fastest

Finals: TypeAlias = dict[int, tuple[Frozen, dict[Any, Any] | None]]
"""The final observations and infos that a reply carries, by position in its command."""

Ending: TypeAlias = tuple[int, Any]
"""A position in a batch, and the final observation of the episode that ended there."""


class FinalColumn:
    """Holds the final observations that fit the table. `present` says which rows have one."""

    def __init__(self, array: NDArray[Any], present: NDArray[np.bool_]) -> None:
        self.array = array
        self.present = present

    def reader(self, where: Rows) -> Callable[[], list[Ending]]:
        """Return a function that copies out the final observations that these rows have."""
        if not isinstance(where, slice):
            array, present = self.array, self.present
            return lambda: [(at, array[row].copy()) for at, row in enumerate(where) if present[row]]
        return partial(fastest(read_endings), self.array[where], self.present[where])


def read_endings(array: NDArray[Any], present: NDArray[np.bool_], /) -> list[Ending]:
    """Return the position and a copy of each row that is `present`."""
    flags, endings = present.tobytes(), []
    position = flags.find(1)
    while position >= 0:
        endings.append((position, array[position].copy()))
        position = flags.find(1, position + 1)
    return endings


def add_final_columns(
    infos: dict[Any, Any], endings: list[Ending], columns: dict[Any, Any], count: int, /
) -> None:
    """Add Gymnasium's `final_obs` and `final_info`, with their masks, to a batch's infos."""
    observations, mask = np.empty(count, object), np.zeros(count, np.bool_)
    for position, observation in endings:
        observations[position] = observation
        mask[position] = True
    infos["final_obs"], infos["_final_obs"] = observations, mask
    infos["final_info"], infos["_final_info"] = columns, mask.copy()
