"""The forms in which users hand over actions, for comparisons with the classes we replace."""

import numpy as np
from gymnasium import spaces

BOX = spaces.Box(-9, 9, (2,))
EMPTY = spaces.Box(0, 1, (0,))


def as_given(array):
    return array


def with_last_axis(array):
    return array[..., None]


def without_short_axes(array):
    """Keeps the first, which runs over the environments."""
    return array.reshape(len(array), *[length for length in array.shape[1:] if length != 1])


LEAF_FORMS = [
    as_given,
    with_last_axis,
    without_short_axes,
    list,
    tuple,
    np.ndarray.tolist,
    lambda array: array[:, None],
    lambda array: with_last_axis(array).tolist(),
    lambda array: array.astype(np.float64),
    lambda array: array.astype(object),
    lambda array: array.astype(array.dtype.newbyteorder()),
]


def reformed(space, batch, form):
    """The batch of actions for `space`, with `form` applied to each leaf of fixed size."""
    if isinstance(space, spaces.Dict):
        return {key: reformed(part, batch[key], form) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(reformed(*pair, form) for pair in zip(space, batch, strict=True))
    return form(batch) if isinstance(batch, np.ndarray) else batch
