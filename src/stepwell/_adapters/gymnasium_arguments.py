"""Checks and translates the arguments that Gymnasium's vector environments take."""

from numbers import Integral
from typing import Any

import numpy as np
from gymnasium import Space
from numpy.typing import NDArray

from stepwell import usable_cores
from stepwell.adapting import error_of


def check_given_spaces(observation_mode: Any) -> None:
    """Raise an error if `observation_mode` is a tuple of anything but spaces."""
    if isinstance(observation_mode, tuple) and not all(
        isinstance(space, Space) for space in observation_mode
    ):
        message = f"observation_mode must hold two spaces, not {observation_mode!r}"
        raise error_of((ValueError, TypeError, AssertionError), message)


def masked_ids(mask: Any, num_envs: int) -> NDArray[np.intp]:
    """Return the ids of the environments that a `reset_mask` selects."""
    kinds: list[type[Exception]] = []
    if not (isinstance(mask, np.ndarray) and mask.dtype == np.bool_):
        kinds.append(TypeError)
    if isinstance(mask, np.ndarray) and (mask.shape != (num_envs,) or not mask.any()):
        kinds.append(ValueError)
    if kinds:
        raise error_of(
            (*kinds, AssertionError),  # Gymnasium 1.2 asserts.
            f"reset_mask must be a NumPy array of {num_envs} bools, of which at least "
            f"one is true, not {mask!r}",
        )
    return np.flatnonzero(mask)


def split_name(name: str | None, kwargs: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return the method's name and keywords for `call`, where `name=` may be either."""
    if name is not None:
        return name, kwargs
    if "name" not in kwargs:
        raise TypeError("call needs the name of a method or an attribute")
    return kwargs["name"], {key: value for key, value in kwargs.items() if key != "name"}


def capped_workers(max_concurrency: Any, options: dict[str, Any]) -> Any:
    """Return the value for the option `workers` that keeps within `max_concurrency`."""
    if not (isinstance(max_concurrency, Integral) and int(max_concurrency) >= 1):
        message = f"max_concurrency must be a whole number from 1 up, not {max_concurrency!r}"
        raise ValueError(message)
    limit, workers = int(max_concurrency), options.get("workers", "auto")
    if isinstance(workers, Integral) and int(workers) > limit:
        raise ValueError(f"{workers=} exceeds max_concurrency={limit}")
    if workers != "auto":
        return workers
    if options.get("backend") == "ray":
        return limit  # This machine's cores say nothing about the cluster's.
    return min(limit, usable_cores())
