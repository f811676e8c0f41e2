"""The forward and backward passes of networks of dense layers."""

from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float32]

MOST_NETWORKS, MOST_LAYERS = 32, 128
"""In one pass."""


class Activation(IntEnum):
    IDENTITY = 0
    TANH = 1
    RELU = 2
    LEAKY_RELU = 3
    ELU = 4
    SIGMOID = 5
    SILU = 6


class Layer(NamedTuple):
    """Computes `activation(inputs @ weights.T + biases)`. `backward` writes any gradients."""

    weights: Floats
    biases: Floats
    activation: Activation = Activation.IDENTITY
    parameter: float = 0.0
    """The slope of `LEAKY_RELU`, or the alpha of `ELU`."""
    weight_gradients: Any = None
    bias_gradients: Any = None


Network: TypeAlias = tuple[Layer, ...]


def reserve(networks: tuple[Network, ...], rows: int, /) -> Any:
    """Return the memory in which `forward` keeps up to this many rows for `backward`.

    Memory that was reserved for other networks serves too, if its `len` is no less.
    """
    return [[] for _ in networks]


def forward(
    networks: tuple[Network, ...], inputs: Floats, memory: Any = None, threads: int = 1, /
) -> tuple[Floats, ...]:
    """Return each network's `[rows, outputs]` for the same `[rows, inputs]`.

    Without `memory`, the bits of a row do not depend on the other rows.
    """
    outputs = []
    for index, layers in enumerate(networks):
        # BLAS chooses its way by the number of rows, so each is given a product of its own.
        x, kept = inputs, []
        if memory is None:
            x = inputs[0] if len(inputs) == 1 else inputs[:, None]
        for weights, biases, activation, parameter, _, _ in layers:
            before = x @ weights.T if x.ndim == 3 else x.dot(weights.T)
            before += biases  # Without broadcasting, for a single row, it takes half the time.
            after = _ACTIVATIONS[activation](before, parameter) if activation else before
            kept.append((x, before, after))
            x = after
        outputs.append(x.reshape(len(inputs), len(biases)))
        if memory is not None:
            memory[index] = kept
    return tuple(outputs)


def backward(
    networks: tuple[Network, ...],
    gradients: tuple[Floats, ...],
    memory: Any,
    threads: int = 1,
    last_inputs: int = 0,
    /,
) -> tuple[Floats, ...]:
    """Write the layers' gradients, given those of the outputs of the latest `forward`.

    Returns each network's gradients of so many last inputs, if any. A `forward` allows one call.
    """
    ones = np.ones(len(gradients[0]), np.float32)  # A product with them is the fastest sum.
    of_inputs = []
    for layers, deltas, kept in zip(networks, gradients, memory[: len(networks)], strict=True):
        for depth in reversed(range(len(layers))):
            layer, (inputs, before, after) = layers[depth], kept[depth]
            if layer.activation:
                slopes = _SLOPES[layer.activation](before, after, layer.parameter)
                deltas = np.multiply(deltas, slopes, dtype=np.float32)
            if layer.weight_gradients is not None:
                deltas.T.dot(inputs, layer.weight_gradients)
                ones.dot(deltas, layer.bias_gradients)
            if depth:
                deltas = deltas.dot(layer.weights)
            elif last_inputs:
                of_inputs.append(deltas.dot(layer.weights[:, -last_inputs:]))
    return tuple(of_inputs)


def sigmoid(x: Floats) -> Any:
    small = np.exp(-np.abs(x))  # Unlike exp(-x), this can't overflow.
    return np.where(x > 0, 1, small) / (1 + small)


_ACTIVATIONS: dict[Activation, Any] = {
    Activation.TANH: lambda x, _: np.tanh(x),
    Activation.RELU: lambda x, _: np.maximum(x, 0),
    Activation.LEAKY_RELU: lambda x, slope: np.where(x > 0, x, slope * x),
    Activation.ELU: lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0))),
    Activation.SIGMOID: lambda x, _: sigmoid(x),
    Activation.SILU: lambda x, _: x * sigmoid(x),
}
_SLOPES: dict[Activation, Any] = {
    Activation.TANH: lambda x, y, _: 1 - y * y,
    Activation.RELU: lambda x, y, _: x > 0,
    Activation.LEAKY_RELU: lambda x, y, slope: np.where(x > 0, 1, slope),
    Activation.ELU: lambda x, y, alpha: np.where(x > 0, 1, y + alpha),
    Activation.SIGMOID: lambda x, y, _: y * (1 - y),
    Activation.SILU: lambda x, y, _: (s := sigmoid(x)) * (1 + x * (1 - s)),
}
"""The derivative of each activation, from its input and its output."""
