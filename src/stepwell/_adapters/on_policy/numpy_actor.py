"""The actor of one of SB3's MLP policies, as a few NumPy products.

Workers import this module, so it imports neither SB3 nor torch. The caller draws the noise, so a
seeded run takes the same actions with any number of workers.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stepwell._adapters.on_policy.views import Stacks, View, as_record, clip, shown
from stepwell._rollouts.actors import PolicyOutput

Floats: TypeAlias = NDArray[np.float32]


def relu(x: Floats) -> Any:
    return np.maximum(x, 0)


def leaky_relu(slope: float, x: Floats) -> Any:
    return np.where(x > 0, x, slope * x)


def elu(alpha: float, x: Floats) -> Any:
    return np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))


def sigmoid(x: Floats) -> Any:
    return 0.5 + 0.5 * np.tanh(0.5 * x)  # Unlike the usual form, this can't overflow.


def silu(x: Floats) -> Any:
    return x * sigmoid(x)


@dataclass(frozen=True, slots=True)
class Linear:
    weights: Floats
    bias: Floats

    def __call__(self, x: Floats) -> Any:
        y = x.dot(self.weights)
        y += self.bias
        return y


@dataclass(frozen=True, slots=True)
class Features:
    """Flattens one array of the observation, as SB3's preprocessing does."""

    key: str | None
    classes: list[int] | None = None
    """For discrete spaces, the size of each one-hot encoding."""
    is_image: bool = False

    def __call__(self, obs: Any) -> Any:
        array = obs if self.key is None else obs[self.key]
        if array.ndim != 2:
            array = array.reshape(len(array), -1)
        if self.classes:
            each = zip(array.T, self.classes, strict=True)
            array = np.hstack([values[:, None] == np.arange(count) for values, count in each])
        array = array.astype(np.float32, copy=False)
        return array / np.float32(255) if self.is_image else array


@dataclass(frozen=True, slots=True)
class Gaussian:
    """Takes the mean plus the noise as the action, and clips it for the environment."""

    deviation: Floats
    low: NDArray[Any]
    high: NDArray[Any]

    def noise(self, generator: np.random.Generator, shape: tuple[int, int]) -> Any:
        return generator.standard_normal((*shape, self.low.size), np.float32) * self.deviation

    def choose(self, noisy: Floats, record: dict[str, Any]) -> Any:
        record["actions"] = actions = noisy.reshape(len(noisy), *self.low.shape)
        return clip(actions, self.low, self.high)


@dataclass(frozen=True, slots=True)
class Categorical:
    """Takes the largest logit after Gumbel noise, which samples from their softmax."""

    edges: list[int]
    """Where each choice's logits begin and end."""
    shape: tuple[int, ...]

    def noise(self, generator: np.random.Generator, shape: tuple[int, int]) -> Any:
        return generator.gumbel(size=(*shape, self.edges[-1])).astype(np.float32)

    def choose(self, noisy: Floats, record: dict[str, Any]) -> Any:
        if not self.shape:
            return noisy.argmax(1)
        choices = [noisy[:, start:stop].argmax(1) for start, stop in pairwise(self.edges)]
        return np.stack(choices, 1).reshape(len(noisy), *self.shape)


@dataclass(frozen=True, slots=True)
class Bernoulli:
    """Takes the sign of each logit after logistic noise, which samples from its sigmoid."""

    count: int

    def noise(self, generator: np.random.Generator, shape: tuple[int, int]) -> Any:
        return generator.logistic(size=(*shape, self.count)).astype(np.float32)

    def choose(self, noisy: Floats, record: dict[str, Any]) -> Any:
        return (noisy > 0).astype(np.float32)


Sampler: TypeAlias = Gaussian | Categorical | Bernoulli


@dataclass(frozen=True, slots=True)
class NumpyActor:
    """A policy for `Pool.collect`, whose `inputs` come from `sampler.noise`.

    It records the observations if views changed them, and the actions if they were clipped.
    """

    views: list[View]
    features: list[Features]
    layers: list[Callable[[Floats], Any]]
    sampler: Sampler

    def __call__(
        self, obs: Any, env_ids: Any, starts: Any, inputs: Floats, state: Stacks | None = None
    ) -> PolicyOutput:
        record: dict[str, Any] = {}
        if self.views:
            obs = shown(self.views, obs, starts, state or {})
            record = as_record(obs)
        features = self.features
        x = features[0](obs) if len(features) == 1 else np.hstack([it(obs) for it in features])
        for layer in self.layers:
            x = layer(x)
        x += inputs
        return PolicyOutput(self.sampler.choose(x, record), record)
