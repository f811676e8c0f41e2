"""Converts a simulator's spaces, which may be of its own classes, to ones that SB3 can train on."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from stepwell._adapters.batched.values import map_leaves


def to_gymnasium(space: Any) -> Space[Any]:
    """Return the Gymnasium space for anything that looks like a box, discrete space or dict."""
    if isinstance(getattr(space, "spaces", None), Mapping):
        return spaces.Dict([(key, to_gymnasium(part)) for key, part in space.spaces.items()])
    if isinstance(space, Space):
        return space
    if hasattr(space, "n"):
        return spaces.Discrete(space.n)
    if not (hasattr(space, "low") and hasattr(space, "high")):
        raise ValueError(f"the space {space!r} is no box, discrete space or dict of them")
    dtype = np.dtype(str(space.dtype).removeprefix("torch."))
    low, high = (np.broadcast_to(bound, space.shape) for bound in (space.low, space.high))
    if dtype.kind == "f":
        low, high = low.astype(dtype), high.astype(dtype)
    return spaces.Box(low, high, tuple(space.shape), dtype.type)


def bounded(space: Space[Any], bounds: tuple[float, float]) -> Space[Any]:
    """Return an action space with `bounds` in place of its infinite ones, which SB3 refuses."""
    if len(bounds) != 2 or not (-math.inf < bounds[0] < bounds[1] < math.inf):
        raise ValueError(f"action_bounds must be finite and increasing, not {bounds!r}")
    if not isinstance(space, spaces.Box) or space.is_bounded():
        return space
    low = np.where(space.bounded_below, space.low, bounds[0]).astype(space.dtype)
    high = np.where(space.bounded_above, space.high, bounds[1]).astype(space.dtype)
    if (low >= high).any():
        raise ValueError(f"action_bounds={bounds!r} leave no room within the action space {space}")
    return spaces.Box(low, high, dtype=low.dtype.type)


class ObservationFormat:
    """Casts batches of observations to the dtypes of `space`.

    With `fit_images`, images in a dict are put in one of the two forms that SB3 knows: bytes, or
    normalised with the channels first.
    """

    def __init__(self, space: Space[Any], fit_images: bool) -> None:
        self._transposed: set[str] = set()
        self.space = space
        if fit_images and isinstance(space, spaces.Dict):
            self.space = spaces.Dict([(key, self._fit(key, part)) for key, part in space.items()])

    def __call__(self, batch: Any) -> Any:
        for key in self._transposed:
            batch[key] = np.moveaxis(batch[key], -1, 1)
        return map_leaves(lambda leaf, own: leaf.astype(own.dtype, copy=False), batch, self.space)

    def _fit(self, key: str, space: Space[Any]) -> Space[Any]:
        """Return an image's space in SB3's form, noting its key if its channels must be moved."""
        if not (isinstance(space, spaces.Box) and len(space.shape) == 3):
            return space
        if (space.low == 0).all() and (space.high == 255).all():
            return spaces.Box(0, 255, space.shape, np.uint8)
        if (space.low == -1).all() and (space.high == 1).all() and np.argmin(space.shape) != 0:
            self._transposed.add(key)
            return spaces.Box(-1, 1, (space.shape[2], *space.shape[:2]), space.low.dtype.type)
        return space
