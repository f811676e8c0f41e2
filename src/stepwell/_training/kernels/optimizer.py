"""One step of torch's Adam or RMSprop, after `clip_grad_norm_`."""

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
    most_norm: float


def descend(trained: tuple[Trained, ...], rates: Rates, threads: int = 1, /) -> None:
    """Scale the gradients down to a joint norm of `most_norm`, and take a step. All is in place."""
    joined = np.concatenate([it.gradients for it in trained])
    scale = np.float32(rates.most_norm) / (np.sqrt(joined.dot(joined)) + np.float32(1e-6))
    # Tensors are joined, since a call of NumPy costs more than a small tensor's arithmetic.
    for (steps, is_adam), alike in itertools.groupby(trained, _kind_of):
        group = list(alike)
        parameters, gradients, averages, squares, _ = zip(*group, strict=True)
        new_gradients = np.concatenate(gradients)
        new_gradients *= min(scale, 1)
        new_parameters, new_squares = np.concatenate(parameters), np.concatenate(squares)
        direction = new_gradients
        if rates.weight_decay:
            direction = direction + rates.weight_decay * new_parameters
        new_squares *= rates.beta2
        new_squares += (1 - rates.beta2) * direction * direction
        root, step_size = np.sqrt(new_squares), rates.learning_rate
        if is_adam:
            new_averages = np.concatenate(averages)
            new_averages += (1 - rates.beta1) * (direction - new_averages)
            direction, step_size = new_averages, step_size / (1 - rates.beta1**steps)
            root *= 1 / math.sqrt(1 - rates.beta2**steps)
            _scatter(new_averages, averages)
        new_parameters -= step_size * direction / (root + rates.epsilon)
        _scatter(new_parameters, parameters)
        _scatter(new_gradients, gradients)
        _scatter(new_squares, squares)
        for it in group:
            it.steps[0] = steps


def _kind_of(it: Trained) -> tuple[float, bool]:
    return it.steps.item() + 1, it.averages is not None


def _scatter(joined: Any, parts: tuple[Floats, ...]) -> None:
    stop = 0
    for part in parts:
        start, stop = stop, stop + len(part)
        part[...] = joined[start:stop]
