"""Copies and splits nested batches of tensors or arrays, on whichever device they are."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch


def to_numpy(value: Any) -> Any:
    """Return a NumPy copy of a batch, which shares no memory with the simulator's buffers."""
    return map_leaves(_copy_leaf, value)


def take(batch: Any, rows: Any) -> Any:
    """Return a NumPy copy of just these rows, so that little crosses from a GPU."""
    return map_leaves(lambda leaf: _take_from_leaf(leaf, rows), batch)


def map_leaves(function: Callable[..., Any], value: Any, *alike: Any) -> Any:
    """Apply a function to each leaf of nested dicts, with the matching leaves of `alike`.

    A tuple is a leaf here, since a simulator may return a batch of numbers or of text as one.
    """
    if isinstance(value, Mapping):
        return {
            key: map_leaves(function, item, *[other[key] for other in alike])
            for key, item in value.items()
        }
    return function(value, *alike)


def plain(value: Any) -> Any:
    """Return a value with its 0-d tensors and arrays as numbers, and others as NumPy copies."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.item() if value.ndim == 0 else _copy_leaf(value)
    return map_leaves(plain, value) if isinstance(value, Mapping) else value


def has_rows(value: Any, count: int) -> bool:
    """Return whether a value is a tensor or an array with `count` rows."""
    return isinstance(value, torch.Tensor | np.ndarray) and value.shape[:1] == (count,)


def _copy_leaf(leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return np.array(leaf)
    if leaf.dtype is torch.bfloat16:  # NumPy lacks it.
        leaf = leaf.float()
    array = leaf.numpy(force=True)
    return array.copy() if leaf.is_cpu else array


def _take_from_leaf(leaf: Any, rows: Any) -> Any:
    if isinstance(leaf, torch.Tensor) and leaf.is_cpu and leaf.dtype is not torch.bfloat16:
        return leaf.numpy(force=True)[rows]  # NumPy indexes faster.
    return _copy_leaf(leaf[rows])


def unstack(batch: Any) -> list[Any]:
    """Split a batch into a value for each row."""
    if not isinstance(batch, Mapping):
        return list(batch)
    rows = zip(*map(unstack, batch.values()), strict=True)
    return [dict(zip(batch, row, strict=True)) for row in rows]
