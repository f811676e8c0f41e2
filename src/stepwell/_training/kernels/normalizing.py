"""The arithmetic of SB3's `VecNormalize`, in float64, for arrays of any type of number."""

from typing import Any

import numpy as np


def merged_moments(values: Any, mean: Any, variance: Any, count: float, /) -> tuple[Any, Any]:
    """Return the mean and variance of `count` earlier rows and of these, as new arrays."""
    values, rows = np.asarray(values, np.float64), len(values)
    own_mean, total = values.sum(0) / rows, count + rows
    shift = own_mean - mean
    between = shift * shift * count * rows / total
    squares = np.square(values - own_mean).sum(0)
    return mean + shift * rows / total, (variance * count + squares + between) / total


def normalized(values: Any, mean: Any, variance: Any, epsilon: float, limit: float, /) -> Any:
    """Return the values' distances from the mean in deviations, up to `limit`, as float32."""
    scaled = (np.asarray(values, np.float64) - mean) / np.sqrt(variance + epsilon)
    return np.minimum(np.maximum(scaled, -limit), limit).astype(np.float32)
