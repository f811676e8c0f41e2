"""The policy that a pool's workers run for a rollout: SB3's vector wrappers, and then the actor."""

import math
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stepwell import PolicyOutput
from stepwell._training import kernels
from stepwell._training.distributions import Distribution, shaped
from stepwell._training.features import Flattened, Joined
from stepwell._training.kernels.network import Network

Stacks: TypeAlias = dict[int, NDArray[Any]]
"""The frames that each `FrameStack` holds, by its place among the views."""


class Change(Protocol):
    """What one wrapper does to one array of the observation."""

    def apply(self, obs: NDArray[Any], starts: NDArray[np.bool_], stack: Any) -> NDArray[Any]: ...


@dataclass(frozen=True)
class Normalize:
    mean: NDArray[Any]
    variance: NDArray[Any]
    epsilon: float
    limit: float

    def apply(self, obs: NDArray[Any], starts: NDArray[np.bool_], stack: Any) -> Any:
        return kernels.normalized(obs, self.mean, self.variance, self.epsilon, self.limit)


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


def _shown(views: list[View], obs: Any, starts: NDArray[np.bool_], stacks: Stacks) -> Any:
    """Return the observations after every view, innermost first."""
    for place, view in enumerate(views):
        if view.change is None:
            obs = obs[view.key]
        elif view.key is None:
            obs = view.change.apply(obs, starts, stacks.get(place))
        else:
            obs = obs | {view.key: view.change.apply(obs[view.key], starts, stacks.get(place))}
    return obs


@dataclass(frozen=True)
class WorkerActor:
    """A policy for `Pool.collect`, whose `inputs` are the noise.

    It records the log-probabilities, and the actions if the environments get them within bounds.
    """

    views: list[View]
    features: Flattened | Joined
    network: Network
    distribution: Distribution
    action_shape: tuple[int, ...]
    bounds: tuple[Any, Any] | None

    def __call__(
        self, obs: Any, env_ids: Any, starts: Any, inputs: Any, state: Stacks | None = None
    ) -> PolicyOutput:
        rows = self.features(_shown(self.views, obs, starts, state or {}) if self.views else obs)
        (outputs,) = kernels.forward((self.network,), rows)
        noise = np.ascontiguousarray(inputs)
        if not (sample := self.distribution.sample(outputs, noise, None, None)):
            raise ValueError(
                f"the policy's distribution has invalid values for the environments {env_ids}: "
                "an observation or a weight is NaN, or an observation is outside its space"
            )
        actions, log_probs = shaped(sample[0], self.action_shape), sample[1]
        if self.bounds is None:
            return PolicyOutput(actions, {"log_probs": log_probs})
        given = kernels.clipped(actions, *self.bounds)
        return PolicyOutput(given, {"log_probs": log_probs, "actions": actions})
