"""Nested batches of tensors or arrays, on whichever device."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch


def to_numpy(value: Any) -> Any:
    """A copy that shares no memory with the simulator's buffers."""
    return map_leaves(_copy_leaf, value)


def take(batch: Any, rows: Any) -> Any:
    """Copies just these rows, so that little crosses from a GPU."""
    return map_leaves(lambda leaf: _copy_leaf(leaf[rows]), batch)


def map_leaves(function: Callable[..., Any], value: Any, *alike: Any) -> Any:
    if isinstance(value, Mapping):
        return {
            key: map_leaves(function, item, *[other[key] for other in alike])
            for key, item in value.items()
        }
    return function(value, *alike)


def plain(value: Any) -> Any:
    """For extras: a single number as Python's, and a tensor or an array as a copy."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.item() if value.ndim == 0 else _copy_leaf(value)
    return map_leaves(plain, value) if isinstance(value, Mapping) else value


def has_rows(value: Any, count: int) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray) and value.shape[:1] == (count,)


def _copy_leaf(leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return np.array(leaf)
    dtype = torch.float32 if leaf.dtype is torch.bfloat16 else leaf.dtype  # NumPy lacks it.
    return leaf.detach().to("cpu", dtype, copy=True).numpy()
