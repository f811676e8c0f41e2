"""The results of some environments, a row to each."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepwell._schema import info_columns, packed_infos
from stepwell._schema.info_columns import InfoPart


class Batch:
    """A row for each entry of `env_ids`. The forms of infos are built only when read.

    Attributes:
        env_ids: The environment of each row. Read-only.
        obs: Observations, nested like their space.
        rewards: float64 of shape `(rows,)`, or `(rows, objectives)` with `vector_rewards`.
        terminated: Whether the episode reached a terminal state.
        truncated: Whether it was cut short, by a time limit or by a failure.
    """

    __module__ = "stepwell"

    _valid: NDArray[np.bool_] | None = None
    _infos: dict[Any, Any] | None = None
    _info_list: list[dict[Any, Any]] | None = None

    def __init__(
        self,
        env_ids: NDArray[np.int64],
        obs: Any,
        rewards: Any,
        terminated: Any,
        truncated: Any,
        info_parts: Sequence[InfoPart],
        invalid: list[int],
    ) -> None:
        self.env_ids = env_ids
        self.obs = obs
        self.rewards = rewards
        self.terminated = terminated
        self.truncated = truncated
        self._info_parts = info_parts
        self._invalid = invalid

    def __len__(self) -> int:
        return len(self.env_ids)

    def __repr__(self) -> str:
        return f"Batch(env_ids={self.env_ids})"

    @property
    def valid(self) -> NDArray[np.bool_]:
        """False where a row is no real transition: a reset, a next-step filler or a failure."""
        if self._valid is None:
            self._valid = np.ones(len(self), np.bool_)
            self._valid[self._invalid] = False
        return self._valid

    @property
    def infos(self) -> dict[Any, Any]:
        """As in Gymnasium: an array under each key, and under `_key` the rows that have it."""
        if self._infos is None:
            parts = self._info_parts
            self._infos = info_columns.build(parts, len(self.env_ids)) if parts else {}
        return self._infos

    @property
    def info_list(self) -> list[dict[Any, Any]]:
        """A dict for each row."""
        if self._info_list is None:
            infos: list[dict[Any, Any]] = [{} for _ in range(len(self.env_ids))]
            for positions, packed in self._info_parts:
                packed_infos.unpack_into([infos[position] for position in positions], packed)
            self._info_list = infos
        return self._info_list
