"""Checks, splits and joins users' arrays, which may be tensors, or nested in dicts and tuples."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def map_leaves(function: Callable[..., Any], value: Any, *others: Any) -> Any:
    """Apply `function` to each leaf of a value, with the same leaf of each of `others`."""
    if type(value) is np.ndarray:
        return function(value, *others)
    if isinstance(value, Mapping):
        return {
            key: map_leaves(function, item, *[other[key] for other in others])
            for key, item in value.items()
        }
    if isinstance(value, tuple):
        items = [map_leaves(function, *each) for each in zip(value, *others, strict=True)]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return function(value, *others)


def checked(value: Any, lengths: tuple[int, ...], label: str, axes: str) -> Any:
    """Return a value with arrays for leaves, or raise unless each shape begins with `lengths`."""

    def check(leaf: Any) -> Any:
        array = leaf if hasattr(leaf, "shape") else np.asarray(leaf)
        if tuple(array.shape[: len(lengths)]) != lengths:
            raise ValueError(
                f"{label} has shape {tuple(array.shape)}, but must be [{axes}, ...], "
                f"which is [{', '.join(map(str, lengths))}, ...] here"
            )
        return array

    return map_leaves(check, value)


def without_tensor(leaf: Any) -> Any:
    """Return a torch tensor as an array, wherever it lives, and anything else as it is."""
    return leaf.detach().cpu().numpy() if hasattr(leaf, "detach") else leaf


def gather(positions: Sequence[Sequence[int]], axis: int, *pieces: Any) -> Any:
    """Join arrays or tensors along axis 0 or 1, with each piece's rows at its `positions`."""
    order = np.argsort([position for own in positions for position in own]).tolist()
    library = sys.modules["torch"] if hasattr(pieces[0], "detach") else np
    whole = library.concatenate(pieces, axis)
    return whole if order == sorted(order) else whole[(*[slice(None)] * axis, order)]


def objects(values: Sequence[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    """Return an array whose elements are the values themselves, whatever those are."""
    return np.fromiter(values, object, len(values)).reshape(shape)


def long_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape without its axes of length one."""
    return tuple([length for length in shape if length != 1])
