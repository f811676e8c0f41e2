"""Draws a policy's noise with the calls that torch's distributions make, and so with their numbers.

Each step's noise is drawn at that step, since an environment or a callback may use the generator.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from stepwell._training.distributions import Draws, StateDependent
from stepwell._training.latest import Late
from stepwell._training.tensors import tensor_of


def drawing(draws: Draws, rows: int) -> Callable[[], Any]:
    """Return a function that gives one step's noise as `[rows, columns]`, until its next call."""
    arrays = [np.empty((rows, columns), np.float32) for _, columns in draws]
    tensors = map(torch.from_numpy, arrays)
    fills = [getattr(tensor, method) for tensor, (method, _) in zip(tensors, draws, strict=True)]

    def draw() -> Any:
        for fill in fills:
            fill()
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, 1)

    return draw


def normal(shape: tuple[int, ...], std: float = 1.0) -> Any:
    """Return a new array of normal noise around zero."""
    array = np.empty(shape, np.float32)  # This takes a third of the time of `torch.empty`.
    torch.from_numpy(array).normal_(0, std)
    return array


def draw_matrices(distribution: StateDependent, holder: Any, rows: int, device: Any) -> None:
    """Give SB3's distribution new matrices of gSDE, as its `sample_weights` does on the CPU."""
    std, shape = distribution.std(), (len(distribution.log_std), distribution.columns)
    holder.weights_dist = Late(lambda: _normal_around_zero(np.broadcast_to(std, shape), device))
    for name, leading in ("exploration_mat", ()), ("exploration_matrices", (rows,)):
        setattr(holder, name, tensor_of(normal((*leading, *shape)) * std, device))


def reading_matrices(holder: Any, rows: int) -> Callable[[], Any]:
    """Return a function that gives the matrices which SB3's distribution would use for a batch."""
    seen: tuple[Any, ...] = None, None, None

    def read() -> Any:
        nonlocal seen
        one, each = holder.exploration_mat, holder.exploration_matrices
        if one is not seen[0] or each is not seen[1]:
            chosen = each if each.shape[0] == rows > 1 else one
            seen = one, each, np.ascontiguousarray(chosen.numpy(force=True), np.float32)
        return seen[2]

    return read


def _normal_around_zero(std: Any, device: Any) -> Any:
    scale = torch.tensor(std, device=device)
    return torch.distributions.Normal(torch.zeros_like(scale), scale)
