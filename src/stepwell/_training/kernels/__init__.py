"""The arithmetic of training: each function in C where that is built, and otherwise its twin.

A twin is plain NumPy, in the Python file of the same name as the C file, and is the specification.
Arrays are contiguous, and of float32 unless a function says otherwise. Nothing here imports torch.
"""

from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any, TypeVar

import stepwell
from stepwell._training.kernels import (
    distributions,
    losses,
    network,
    normalizing,
    off_policy,
    optimizer,
    steps,
    threads,
    watch,
)

_Twin = TypeVar("_Twin")

extension: Any = None
if stepwell.accelerated:
    with suppress(ImportError):  # It needs GCC or Clang.
        extension = import_module("stepwell._training.kernels._extension")

accelerated: bool = extension is not None
"""Whether fused training runs in C. If not, NumPy gives the same results up to rounding.

It is false where `stepwell.accelerated` is, and where the compiler was neither GCC nor Clang.
"""


def _fastest(twin: _Twin) -> _Twin:
    chosen: _Twin = getattr(extension, twin.__name__) if extension else twin  # type: ignore[attr-defined]
    return chosen


def _fastest_if_usual(twin: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that calls the C, or the twin for types and shapes that the C refuses."""
    fastest = _fastest(twin)

    def call(*arguments: Any) -> Any:
        try:
            return fastest(*arguments)
        except (TypeError, ValueError):
            return twin(*arguments)

    return call


reserve = _fastest(network.reserve)
forward = _fastest(network.forward)
backward = _fastest(network.backward)
descend = _fastest(optimizer.descend)
blend = _fastest(optimizer.blend)
gaussian_sample = _fastest(distributions.gaussian_sample)
gaussian_evaluate = _fastest(distributions.gaussian_evaluate)
gaussian_gradients = _fastest(distributions.gaussian_gradients)
state_dependent = _fastest(distributions.state_dependent)
softmax = _fastest(distributions.softmax)
categorical_sample = _fastest(distributions.categorical_sample)
categorical_evaluate = _fastest(distributions.categorical_evaluate)
categorical_gradients = _fastest(distributions.categorical_gradients)
advantages = _fastest(losses.advantages)
policy_loss = _fastest(losses.policy_loss)
value_loss = _fastest(losses.value_loss)
transitions = _fastest_if_usual(off_policy.transitions)
joined = _fastest_if_usual(off_policy.joined)
squashed_sample = _fastest(off_policy.squashed_sample)
squashed_gradients = _fastest(off_policy.squashed_gradients)
q_loss = _fastest(off_policy.q_loss)
critic_loss = _fastest(off_policy.critic_loss)
actor_loss = _fastest(off_policy.actor_loss)
merged_moments = _fastest_if_usual(normalizing.merged_moments)
normalized = _fastest_if_usual(normalizing.normalized)
store_step = _fastest(steps.store_step)
step_each = _fastest(steps.step_each)
has_nan = _fastest(steps.has_nan)
clipped = _fastest_if_usual(steps.clipped)
rest_threads = _fastest(threads.rest_threads)
still_hold = _fastest(watch.still_hold)
