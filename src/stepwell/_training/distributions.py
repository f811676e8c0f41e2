"""The distributions from which SB3's policies take their actions, given a network's outputs."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar, Protocol, TypeAlias

import numpy as np

from stepwell._training import kernels
from stepwell._training.kernels.distributions import Integers, Masks, Sample, sample_of
from stepwell._training.kernels.network import Activation, Floats, Layer, sigmoid

Draws: TypeAlias = list[tuple[str, int]]
"""The methods of a tensor with which torch draws a step's noise, and each one's columns."""

NEARLY_ONE = 1 - np.finfo(np.float32).eps


class Distribution(Protocol):
    """Works on batches, whose actions are `[rows, columns]` of `dtype`.

    `hidden` is the outputs of the actor's last hidden layer, which only gSDE is given.
    """

    dtype: ClassVar[type]

    def draws(self) -> Draws: ...

    def sample(self, outputs: Floats, noise: Any, masks: Masks, hidden: Any) -> Sample: ...

    def evaluate(
        self, outputs: Floats, actions: Any, masks: Masks, hidden: Any
    ) -> tuple[Floats, Floats, Any]:
        """Return the actions' log-probabilities, the entropies, and what `gradients` needs."""

    def gradients(self, kept: Any, of_log_probs: Floats, of_entropy: float) -> Floats:
        """Return the gradients of the outputs, and write those of the distribution's parameters."""


@dataclass(frozen=True, slots=True)
class Gaussian:
    log_std: Floats
    """As `[1, columns]`, like its gradients."""
    log_std_gradients: Floats
    dtype: ClassVar[type] = np.float32

    def draws(self) -> Draws:
        return [("normal_", self.log_std.size)]

    def sample(self, outputs: Floats, noise: Any, masks: Masks, hidden: Any) -> Sample:
        return kernels.gaussian_sample(outputs, self.log_std, noise)

    def evaluate(self, outputs: Floats, actions: Any, masks: Masks, hidden: Any) -> Any:
        kept = outputs, self.log_std, actions
        return *kernels.gaussian_evaluate(*kept), kept

    def gradients(self, kept: Any, of_log_probs: Floats, of_entropy: float) -> Any:
        of_means, of_log_std = kernels.gaussian_gradients(*kept, of_log_probs, of_entropy)  # type: ignore[call-arg]
        self.log_std_gradients[...] = of_log_std
        return of_means


@dataclass(frozen=True, slots=True)
class Categorical:
    """One or several choices, of which the `i`th has the logits from `edges[i]` on."""

    edges: Integers
    dtype: ClassVar[type] = np.int64

    def draws(self) -> Draws:
        return [("exponential_", stop - start) for start, stop in pairwise(self.edges.tolist())]

    def sample(self, outputs: Floats, noise: Any, masks: Masks, hidden: Any) -> Sample:
        return kernels.categorical_sample(outputs, self.edges, masks, noise)

    def evaluate(self, outputs: Floats, actions: Any, masks: Masks, hidden: Any) -> Any:
        kept = kernels.softmax(outputs, self.edges, masks), actions
        return *kernels.categorical_evaluate(*kept), kept

    def gradients(self, kept: Any, of_log_probs: Floats, of_entropy: float) -> Any:
        choices, actions = kept
        return kernels.categorical_gradients(choices, actions, of_log_probs, of_entropy)


@dataclass(frozen=True, slots=True)
class Bernoulli:
    size: int
    dtype: ClassVar[type] = np.float32

    def draws(self) -> Draws:
        return [("uniform_", self.size)]

    def sample(self, outputs: Floats, noise: Any, masks: Masks, hidden: Any) -> Sample:
        actions = (sigmoid(outputs) > (0.5 if noise is None else noise)).astype(np.float32)
        return sample_of(actions, (actions * outputs - np.logaddexp(0, outputs)).sum(1))

    def evaluate(self, outputs: Floats, actions: Any, masks: Masks, hidden: Any) -> Any:
        p, log_total = sigmoid(outputs), np.logaddexp(0, outputs)
        entropies = (log_total - p * outputs).sum(1)
        return (actions * outputs - log_total).sum(1), entropies, (outputs, p, actions)

    def gradients(self, kept: Any, of_log_probs: Floats, of_entropy: float) -> Any:
        logits, p, actions = kept
        return of_log_probs[:, None] * (actions - p) - of_entropy * logits * p * (1 - p)


@dataclass(frozen=True, slots=True)
class StateDependent:
    """gSDE (Raffin et al., 2021): the noise is the last hidden layer's outputs times a matrix.

    Its `noise` is that matrix, as `[features, columns]` or with one for each row.
    """

    log_std: Floats
    """As `[features, columns]`, or with one column for all."""
    log_std_gradients: Floats
    columns: int
    uses_expln: bool
    epsilon: float
    squash_epsilon: float | None
    """`None` if actions are not squashed by a tanh."""
    dtype: ClassVar[type] = np.float32

    def draws(self) -> Draws:
        return []

    def std(self) -> Any:
        """Return the deviations of the matrix's entries, in the shape of `log_std`."""
        if not self.uses_expln:
            return np.exp(self.log_std)
        above = np.log1p(np.maximum(self.log_std, 0) + self.epsilon) + 1
        return np.where(self.log_std > 0, above, np.exp(self.log_std))

    def slope_of(self, std: Any) -> Any:
        """Return the derivative of what `std` has returned by `log_std`."""
        if not self.uses_expln:
            return std
        return np.where(self.log_std > 0, 1 / (1 + self.epsilon + abs(self.log_std)), std)

    def sample(self, outputs: Floats, noise: Any, masks: Masks, hidden: Any) -> Sample:
        actions, log_std = kernels.state_dependent(outputs, hidden, self.std(), noise, self.epsilon)
        if self.squash_epsilon is not None:
            actions = np.tanh(actions)
        return sample_of(actions, self._evaluate(outputs, log_std, actions)[0])

    def evaluate(self, outputs: Floats, actions: Any, masks: Masks, hidden: Any) -> Any:
        # The variance is `hidden ** 2 @ std ** 2 + epsilon`, which is a layer of a network.
        std = self.std()
        weights = np.square(std.T, order="C")
        biases = np.full(len(weights), self.epsilon, np.float32)
        gradients = np.empty_like(weights), np.empty_like(biases)
        layer = Layer(weights, biases, Activation.IDENTITY, 0, *gradients)
        memory = kernels.reserve(((layer,),), len(outputs))
        (variance,) = kernels.forward(((layer,),), hidden * hidden, memory)
        log_std = (0.5 * np.log(variance)).repeat(self.columns // len(weights), 1)
        log_probs, entropies, gaussian = self._evaluate(outputs, log_std, actions)
        return log_probs, entropies, (gaussian, std, variance, layer, memory)

    def gradients(self, kept: Any, of_log_probs: Floats, of_entropy: float) -> Any:
        gaussian, std, variance, layer, memory = kept
        if self.squash_epsilon is not None:
            of_log_probs, of_entropy = of_log_probs - of_entropy, 0
        of_means, of_logs = kernels.gaussian_gradients(*gaussian, of_log_probs, of_entropy)  # type: ignore[call-arg]
        if variance.shape != of_logs.shape:
            of_logs = of_logs.sum(1, keepdims=True)
        kernels.backward(((layer,),), (of_logs / variance,), memory)
        slope = self.slope_of(std)
        # The half of log(variance) / 2 and the two of std ** 2 cancel.
        np.multiply(layer.weight_gradients.T, std * slope, out=self.log_std_gradients)
        return of_means

    def _evaluate(self, means: Floats, log_std: Any, actions: Any) -> Any:
        if self.squash_epsilon is not None:
            squashed = np.minimum(np.maximum(actions, -NEARLY_ONE), NEARLY_ONE)
            actions = np.arctanh(squashed)
        log_probs, entropies = kernels.gaussian_evaluate(means, log_std, actions)
        if self.squash_epsilon is not None:
            log_probs -= np.log(1 - squashed * squashed + self.squash_epsilon).sum(1)
            entropies = -log_probs  # There is no formula, so SB3 estimates it.
        return log_probs, entropies, (means, log_std, actions)


def shaped(actions: Any, shape: tuple[int, ...]) -> Any:
    """Return a sample's actions in the shape of a batch of their space."""
    return actions if actions.ndim == len(shape) else actions.reshape(shape)
