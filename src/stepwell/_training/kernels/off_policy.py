"""What a step of SAC, TD3 or DQN computes between the passes of its networks.

A loss comes after the gradients of the values that it was given. A value's target is
`rewards + discounts * next_value`, each of `[rows]`. Critics' values are a tuple of `[rows, 1]`.
"""

from typing import Any, TypeAlias

import numpy as np

from stepwell._training.kernels.distributions import LOG_ROOT_TWO_PI, Integers
from stepwell._training.kernels.network import Floats

Squashed: TypeAlias = tuple[Floats, Floats, Floats, Floats]
"""Actions, their log-probabilities as `[rows]`, the noise times the deviations, and `log_std`."""


def transitions(
    places: Integers,
    observations: Any,
    actions: Any,
    next_observations: Any,
    rewards: Any,
    dones: Any,
    timeouts: Any,
    gamma: float,
    /,
) -> tuple[Any, ...]:
    """Return some rows of the first four of a replay buffer's arrays, and their discounts.

    Each array is `[steps, envs, ...]`, of any type of number. A place is `step * envs + env`.
    """
    arrays = observations, actions, next_observations
    rows = [it.reshape((-1, *it.shape[2:])).take(places, 0) for it in arrays]
    discounts = (1 - dones.take(places) * (1 - timeouts.take(places))) * gamma
    return *rows, rewards.take(places).astype(np.float32), discounts.astype(np.float32)


def joined(inputs: Floats, actions: Any, /) -> Any:
    """Return the inputs of a critic: these two side by side."""
    both = np.empty((len(inputs), inputs.shape[1] + actions.shape[1]), np.float32)
    return np.concatenate([inputs, actions], 1, out=both)


def squashed_sample(
    outputs: Floats, noise: Floats | None, low: float, high: float, epsilon: float, /
) -> Any:
    """Return the tanh of a Gaussian sample for standard normal noise, as a `Squashed`.

    `outputs` has the means, and then `log_std` before it is limited to `low` and `high`.
    """
    columns = outputs.shape[1] // 2
    means, log_std = outputs[:, :columns], np.minimum(np.maximum(outputs[:, columns:], low), high)
    z = np.zeros_like(log_std) if noise is None else noise
    offsets = np.exp(log_std) * z
    actions = rounded_tanh(means + offsets)
    terms = 0.5 * z * z + log_std + np.log(1 - actions * actions + epsilon)
    return actions, -columns * LOG_ROOT_TWO_PI - np.add.reduce(terms, 1), offsets, log_std


def squashed_gradients(
    outputs: Floats, sample: Squashed, of_actions: Floats, of_log_prob: float, epsilon: float, /
) -> Any:
    """Return the gradients of `outputs`, given those of the actions and of each log-probability."""
    actions, _, offsets, log_std = sample
    slopes = 1 - actions * actions
    of_means = (2 * of_log_prob * actions / (slopes + epsilon) + of_actions) * slopes
    is_within_limits = log_std == outputs[:, actions.shape[1] :]
    return np.concatenate([of_means, (of_means * offsets - of_log_prob) * is_within_limits], 1)


def rounded_tanh(x: Any) -> Any:
    """Return the float32 nearest to tanh, as torch nearly always does.

    An error in the last bit of `y` would be a large share of `1 - y * y`.
    """
    return np.tanh(x, dtype=np.float64).astype(np.float32)


def q_loss(
    values: Floats, actions: Integers, next_values: Floats, rewards: Floats, discounts: Floats, /
) -> tuple[Any, float]:
    """Return the gradients and the mean Huber loss of the actions' values, as in DQN.

    Both arrays of values are `[rows, choices]`. The next value is the greatest of its row.
    """
    rows, is_taken = len(values), actions.reshape(-1, 1) == np.arange(values.shape[1])
    if len(taken := values[is_taken]) != rows:
        raise ValueError("an action is outside its space")
    errors = taken - (rewards + discounts * np.maximum.reduce(next_values, 1))
    slopes = np.minimum(np.maximum(errors, -1), 1)
    gradients = np.zeros(values.shape, np.float32)
    gradients[is_taken] = slopes / rows
    return gradients, float(slopes.dot(errors - 0.5 * slopes)) / rows


def critic_loss(
    values: tuple[Floats, ...],
    next_values: tuple[Floats, ...],
    penalties: Floats | None,
    rewards: Floats,
    discounts: Floats,
    weight: float,
    /,
) -> tuple[Any, float]:
    """Return the gradients and `weight` times the sum of the critics' mean squared errors.

    The next value is the least of the critics', less any `penalties`.
    """
    least, scale = np.minimum.reduce(_stacked(next_values)), weight / len(rewards)
    targets = rewards + discounts * (least if penalties is None else least - penalties)
    errors = _stacked(values) - targets
    return tuple(2 * scale * errors[..., None]), float(np.vdot(errors, errors)) * scale


def actor_loss(values: tuple[Floats, ...], /) -> tuple[Any, float]:
    """Return the gradients and minus the mean of each row's least value. A tie takes the first."""
    stacked, rows = _stacked(values), len(values[0])
    is_least = np.arange(len(values))[:, None] == stacked.argmin(0)
    gradients = is_least[..., None] * np.float32(-1 / rows)
    return tuple(gradients), -float(np.minimum.reduce(stacked).sum()) / rows


def _stacked(values: tuple[Floats, ...]) -> Any:
    """Return the critics' values as `[critics, rows]`."""
    return np.concatenate(values).reshape(len(values), -1)
