"""Groups the arrays that hold the results of one step."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space
from numpy.typing import NDArray

from stepwell._buffers.columns import ArrayColumn, Rows, ScalarRewardColumn, copier
from stepwell._buffers.finals import Ending, FinalColumn
from stepwell._buffers.observations import Observations
from stepwell._buffers.tree import Tree


class Readers(NamedTuple):
    """Holds a function for each kind of result, which reads it for some fixed rows.

    They are in the order in which `Batch` takes their results.
    """

    rewards: Callable[[], NDArray[Any]]
    terminated: Callable[[], NDArray[np.bool_]]
    truncated: Callable[[], NDArray[np.bool_]]
    invalid: Callable[[], bytes]
    endings: Callable[[], list[Ending]]
    info_records: Callable[[], bytes]
    final_info_records: Callable[[], bytes]
    observations: Callable[[], Any]


class Buffers:
    """Holds observations, rewards, flags and infos, with a row for each environment.

    A block writes them through a `BufferWriter`, and a pool copies them into a `Batch`. The arrays
    are columns of a `Table`.
    """

    def __init__(
        self,
        observation_space: Space[Any],
        reward_space: Space[Any] | None,
        arrays: Mapping[str, NDArray[Any]],
    ) -> None:
        self.terminated, self.truncated = arrays["terminated"], arrays["truncated"]
        self.episode_start, self.has_final = arrays["episode_start"], arrays["has_final"]
        self.invalid = arrays["invalid"]
        self.finals = FinalColumn(arrays["final"], self.has_final) if "final" in arrays else None
        self.info_records, self.final_info_records = arrays["info"], arrays.get("final_info")
        self.observation_arrays = [arrays[it] for it in arrays if it.startswith("observation")]
        self.observations = Observations(
            Tree(observation_space), self.observation_arrays, len(self.terminated)
        )
        rewards = arrays["reward"]
        self.rewards = (ScalarRewardColumn if reward_space is None else ArrayColumn)(
            rewards, "reward"
        )
        self.zero_reward = np.zeros(rewards.shape[1:], rewards.dtype)[()]

    def readers(self, where: Rows, copy_observations: bool, has_records: bool) -> Readers:
        """Return the readers of these rows, with the indexing done beforehand.

        The records of infos are read only if any worker `has_records`.
        """
        return Readers(
            copier(self.rewards.array, where),
            copier(self.terminated, where),
            copier(self.truncated, where),
            _bytes_reader(self.invalid, where),
            self.finals.reader(where) if self.finals else list,
            _bytes_reader(self.info_records if has_records else None, where),
            _bytes_reader(self.final_info_records if has_records else None, where),
            self.observations.reader(where, copy_observations),
        )


def _bytes_reader(array: NDArray[Any] | None, where: Rows) -> Callable[[], bytes]:
    if array is None:
        return bytes
    return array[where].data.tobytes if isinstance(where, slice) else lambda: array[where].tobytes()
