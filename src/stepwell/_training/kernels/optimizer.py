"""One step of torch's Adam or RMSprop, after `clip_grad_norm_`, and one of a target network."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from stepwell._training.kernels.network import Floats


class Trained(NamedTuple):
    """One tensor of parameters with its optimiser's state, each as an array of one axis."""

    parameters: Floats
    gradients: Floats
    averages: Floats | None
    """Adam's running mean of the gradients. `None` chooses RMSprop."""
    squares: Floats
    steps: Floats
    """One number."""


class Rates(NamedTuple):
    learning_rate: float
    beta1: float
    beta2: float
    """For RMSprop, its alpha."""
    epsilon: float
    weight_decay: float
    max_norm: float | None


def descend(trained: tuple[Trained, ...], rates: Rates, threads: int = 1, /) -> None:
    """Scale the gradients down to a joint norm of any `max_norm`, and take a step, in place."""
    # Tensors are joined, since a call of NumPy costs more than a small tensor's arithmetic.
    groups = [(kind, [*zip(*it, strict=True)]) for kind, it in itertools.groupby(trained, _kind_of)]
    joined = [np.concatenate(fields[1]) for _, fields in groups]
    scale = 1
    if rates.max_norm is not None:
        norm = np.sqrt(sum([it.dot(it) for it in joined]))
        scale = min(np.float32(rates.max_norm) / (norm + np.float32(1e-6)), 1)
    for ((steps, is_adam), fields), direction in zip(groups, joined, strict=True):
        parameters, gradients, averages, squares, counts = fields
        if scale != 1:
            direction *= scale
            _scatter(direction, gradients)
        new_parameters, new_squares = np.concatenate(parameters), np.concatenate(squares)
        if rates.weight_decay:
            direction += rates.weight_decay * new_parameters
        new_squares *= rates.beta2
        new_squares += (1 - rates.beta2) * direction * direction
        divisors, step_size = np.sqrt(new_squares), rates.learning_rate
        if is_adam:
            new_averages = np.concatenate(averages)
            direction -= new_averages
            direction *= 1 - rates.beta1
            direction += new_averages
            _scatter(direction, averages)
            step_size /= 1 - rates.beta1**steps
            divisors *= 1 / math.sqrt(1 - rates.beta2**steps)
        divisors += rates.epsilon
        direction *= step_size
        direction /= divisors
        new_parameters -= direction
        _scatter(new_parameters, parameters)
        _scatter(new_squares, squares)
        for count in counts:
            count[0] = steps


def blend(pairs: tuple[tuple[Floats, Floats], ...], share: float, threads: int = 1, /) -> None:
    """Move the first array of each pair by this share of the way to the second."""
    for target, source in pairs:
        target *= 1 - share
        target += share * source


def _kind_of(it: Trained) -> tuple[float, bool]:
    return it.steps.item() + 1, it.averages is not None


def _scatter(joined: Any, parts: tuple[Floats, ...]) -> None:
    stop = 0
    for part in parts:
        start, stop = stop, stop + len(part)
        part[...] = joined[start:stop]
