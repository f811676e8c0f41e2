"""Gaussian and categorical distributions of actions, as SB3 and torch compute them.

Each `..._evaluate` returns the log-probabilities of actions and the entropies, both as `[rows]`.
Each `..._gradients` takes a loss's gradients of those: `[rows]`, and one number for all entropies.
"""

import math
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stepwell._training.kernels.network import Floats

Integers: TypeAlias = NDArray[np.int64]
Masks: TypeAlias = NDArray[np.bool_] | None
Softmax: TypeAlias = tuple[Floats, Floats, Integers, Masks]
"""The log-probabilities and probabilities, as `[rows, logits]`, with their edges and masks."""
Sample: TypeAlias = tuple[Any, Floats] | None
"""Actions and their log-probabilities, or `None` if one is NaN. Without noise, the likeliest."""

LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
_MASKED_LOGIT = np.float32(-1e8)  # As in sb3-contrib.


def sample_of(actions: Any, log_probs: Any) -> Sample:
    return None if math.isnan(sum(log_probs.tolist())) else (actions, log_probs)


def gaussian_sample(means: Floats, log_std: Floats, noise: Floats | None, /) -> Sample:
    """Return a sample for standard normal noise. `log_std` has one row, or one for each."""
    actions: Any = means.copy() if noise is None else means + np.exp(log_std) * noise
    return sample_of(actions, gaussian_evaluate(means, log_std, actions)[0])


def gaussian_evaluate(means: Floats, log_std: Floats, actions: Floats, /) -> tuple[Any, Any]:
    z = (actions - means) / np.exp(log_std)
    spread = log_std + LOG_ROOT_TWO_PI
    entropies = (0.5 + spread).sum(1)
    return -(0.5 * z * z + spread).sum(1), entropies.repeat(len(means) // len(log_std))


def gaussian_gradients(
    means: Floats, log_std: Floats, actions: Floats, of_log_probs: Floats, of_entropy: float, /
) -> tuple[Any, Any]:
    """Return the gradients of `means` and of `log_std`."""
    std, weights = np.exp(log_std), of_log_probs[:, None]
    z = (actions - means) / std
    of_log_std = weights * (z * z - 1) + of_entropy
    return weights * z / std, of_log_std.sum(0, keepdims=True) if len(std) == 1 else of_log_std


def state_dependent(
    means: Floats, features: Floats, std: Floats, matrices: Floats | None, epsilon: float, /
) -> tuple[Any, Any]:
    """Return gSDE's actions and the logarithms of their deviations, both in the shape of `means`.

    `matrices` is `[features, columns]`, or has one such for each row. `std` has the deviations of
    its entries, perhaps in a single column for all.
    """
    noise = 0 if matrices is None else (features[:, None] @ matrices)[:, 0]
    log_std = 0.5 * np.log(np.square(features) @ np.square(std) + epsilon)
    return means + noise, log_std.repeat(means.shape[1] // std.shape[1], 1)


def softmax(logits: Floats, edges: Integers, masks: Masks, /) -> Softmax:
    """Return the probabilities of several choices. Choice `i` has the logits from `edges[i]` on."""
    if masks is not None:
        logits = np.where(masks | np.isnan(logits), logits, _MASKED_LOGIT)
    most = _for_each_choice(np.maximum, logits, edges)
    p = np.exp(logits - most)
    total = _for_each_choice(np.add, p, edges)
    return logits - (most + np.log(total)), p / total, edges, masks


def categorical_sample(
    logits: Floats, edges: Integers, masks: Masks, noise: Floats | None, /
) -> Sample:
    """Return a sample for exponential noise: `[rows, choices]`, or `[rows]` for a single choice."""
    if len(edges) == 2 and masks is None:  # The same as below, in half the calls.
        log_p = logits - np.logaddexp.reduce(logits, 1, keepdims=True)
        actions = (log_p if noise is None else log_p - np.log(noise)).argmax(1)
        chosen = log_p.take(actions) if len(log_p) == 1 else log_p[np.arange(len(log_p)), actions]
        return sample_of(actions, chosen)
    log_p, p, _, _ = choices = softmax(logits, edges, masks)
    scores = p if noise is None else p / noise
    actions = np.stack([scores[:, start:stop].argmax(1) for start, stop in pairwise(edges)], 1)
    log_probs = log_p.take(_places(choices, actions)).sum(1)
    return sample_of(actions if len(edges) > 2 else actions[:, 0], log_probs)


def categorical_evaluate(choices: Softmax, actions: Integers, /) -> tuple[Any, Any]:
    log_p, p, edges, _ = choices
    if np.count_nonzero(actions.view(np.uint64) >= (edges[1:] - edges[:-1]).view(np.uint64)):
        raise ValueError("an action is outside its space")
    chosen = log_p.take(_places(choices, actions))
    return np.add.reduce(chosen, 1), -np.add.reduce(p * _counted_log_p(choices), 1)


def categorical_gradients(
    choices: Softmax, actions: Integers, of_log_probs: Floats, of_entropy: float, /
) -> Any:
    """Return the gradients of the logits."""
    _, p, edges, masks = choices
    gradients = -p
    gradients.ravel()[_places(choices, actions)] += 1
    gradients *= of_log_probs[:, None]
    if of_entropy:
        log_p = _counted_log_p(choices)
        gradients -= of_entropy * p * (log_p - _for_each_choice(np.add, p * log_p, edges))
    return gradients if masks is None else np.where(masks, gradients, 0)


def _for_each_choice(operation: np.ufunc, values: Floats, edges: Integers) -> Any:
    """Reduce the values of each choice, to an array that broadcasts over them."""
    reduced = operation.reduceat(values, edges[:-1], 1)
    return reduced if len(edges) == 2 else reduced.repeat(np.diff(edges), 1)


def _places(choices: Softmax, actions: Integers) -> Any:
    """Return where the chosen logits are among those of all rows."""
    _, p, edges, _ = choices
    return np.arange(0, p.size, p.shape[1])[:, None] + edges[:-1] + actions


def _counted_log_p(choices: Softmax) -> Any:
    """Return log(p), or 0 where that counts for nothing in the entropy and might be infinite."""
    log_p, p, _, masks = choices
    return np.where(p if masks is None else masks & (p != 0), log_p, 0)
