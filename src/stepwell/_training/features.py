"""Turns observations into a network's inputs, as SB3's preprocessing and flattening do."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from stepwell._training.kernels.network import Floats


@dataclass(frozen=True, slots=True)
class Flattened:
    """Flattens an array of observations whose rows have this shape."""

    shape: tuple[int, ...]
    is_image: bool = False
    classes: tuple[int, ...] = ()
    """For a discrete space, the size of each one-hot encoding."""

    def __call__(self, obs: Any) -> Floats:
        if obs.ndim != 2:
            obs = obs.reshape(len(obs), -1)
        if self.classes:
            return self._one_hot(obs.astype(np.int64, copy=False))
        if self.is_image:
            return np.divide(obs, np.float32(255), dtype=np.float32, order="C")  # type: ignore[no-any-return]
        return np.ascontiguousarray(obs, np.float32)

    def batched(self, given: Any) -> tuple[Any, bool] | None:
        """Return `predict`'s argument as a batch, and whether it was one; `None` if unknown."""
        if type(given) is not np.ndarray and not isinstance(given, int | np.integer):
            return None
        obs = np.asarray(given)
        if obs.dtype.kind not in "biuf" or not obs.size:
            return None
        if obs.shape == self.shape:
            return obs[None], False
        return (obs, True) if obs.shape[1:] == self.shape else None

    def _one_hot(self, obs: Any) -> Floats:
        each = [obs[:, at, None] == np.arange(count) for at, count in enumerate(self.classes)]
        hot = np.concatenate(each, 1, dtype=np.float32)
        if np.count_nonzero(hot) != obs.size:
            hot[:] = np.nan  # This hands the batch to SB3, which has an error for it.
        return hot


@dataclass(frozen=True, slots=True)
class Joined:
    """Flattens the arrays of a dict of observations, and joins them in this order."""

    parts: dict[str, Flattened]

    def __call__(self, obs: Any) -> Floats:
        return np.concatenate([part(obs[key]) for key, part in self.parts.items()], 1)

    def batched(self, given: Any) -> tuple[Any, bool] | None:
        """Return `predict`'s argument as a batch, and whether it was one; `None` if unknown."""
        if not isinstance(given, dict) or given.keys() != self.parts.keys():
            return None
        each = {key: part.batched(given[key]) for key, part in self.parts.items()}
        sizes = {it and (len(it[0]), it[1]) for it in each.values()}
        if len(sizes) != 1 or (size := sizes.pop()) is None:
            return None
        return {key: it[0] for key, it in each.items() if it}, size[1]


def map_arrays(function: Callable[[Any], Any], obs: Any) -> Any:
    """Apply a function to an array of observations, or to each of a dict."""
    return {key: function(obs[key]) for key in obs} if isinstance(obs, dict) else function(obs)
