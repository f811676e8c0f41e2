"""Shows a policy one block's observations as SB3's vector wrappers would have changed them.

Workers import this module, so it imports neither SB3 nor torch.
"""

import math
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

Stacks: TypeAlias = dict[int, NDArray[Any]]
"""The frames that each `FrameStack` holds, by its place among the views."""


class Change(Protocol):
    """What one wrapper does to one array of the observation."""

    def apply(self, obs: NDArray[Any], starts: NDArray[np.bool_], stack: Any) -> NDArray[Any]: ...


@dataclass(frozen=True)
class Normalize:
    mean: NDArray[Any]
    deviation: NDArray[Any]
    limit: float

    def apply(self, obs: NDArray[Any], starts: NDArray[np.bool_], stack: Any) -> NDArray[Any]:
        scaled: NDArray[Any] = (obs - self.mean) / self.deviation
        return clip(scaled, -self.limit, self.limit).astype(np.float32)


class Transpose:
    def apply(self, obs: NDArray[Any], starts: NDArray[np.bool_], stack: Any) -> NDArray[Any]:
        return obs.transpose(0, 3, 1, 2)


@dataclass(frozen=True)
class FrameStack:
    axis: int

    def apply(self, obs: NDArray[Any], starts: NDArray[np.bool_], stack: Any) -> NDArray[Any]:
        """Move the new frame into `stack`, in place, and return that."""
        frames, newest = np.moveaxis(stack, self.axis, 1), np.moveaxis(obs, self.axis, 1)
        size = newest.shape[1]
        if stack.flags.c_contiguous:
            # One move, ten times as fast for an image's channels. What it carries across the ends
            # of the axis lands where the new frame goes.
            flat, shift = stack.reshape(-1), size * math.prod(stack.shape[self.axis :][1:])
            flat[:-shift] = flat[shift:]
        else:
            frames[:, :-size] = frames[:, size:]
        frames[starts] = 0
        frames[:, -size:] = newest
        return np.asarray(stack)


@dataclass(frozen=True)
class View:
    """Changes the array under `key`, or the whole observation if that is `None`.

    With no `change`, it picks that array out of a dict.
    """

    key: str | None
    change: Change | None


def shown(views: list[View], obs: Any, starts: NDArray[np.bool_], stacks: Stacks) -> Any:
    """Return the observations after every view, innermost first."""
    for place, view in enumerate(views):
        if view.change is None:
            obs = obs[view.key]
        elif view.key is None:
            obs = view.change.apply(obs, starts, stacks.get(place))
        else:
            obs = obs | {view.key: view.change.apply(obs[view.key], starts, stacks.get(place))}
    return obs


def as_record(obs: Any) -> dict[str, Any]:
    """Return observations in the form of a policy's record."""
    return {f"obs {key}": obs[key] for key in obs} if isinstance(obs, dict) else {"obs": obs}


def from_record(record: dict[str, Any]) -> Any:
    """Return the observations that `as_record` put into a record."""
    by_key = {name.removeprefix("obs "): record[name] for name in record if name.startswith("obs ")}
    return record.get("obs", by_key)


def clip(values: NDArray[Any], low: Any, high: Any) -> NDArray[Any]:
    """Do as `np.clip`, which takes several times as long on a few rows."""
    clipped: NDArray[Any] = np.minimum(np.maximum(values, low), high)
    return clipped
