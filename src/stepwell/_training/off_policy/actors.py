"""The two actors of SAC, whose actions are the tanh of a Gaussian sample.

In each, `act` gives a batch's actions, or `None` if torch would refuse a NaN. `sample` gives them
with their log-probabilities as `[rows]`, and `backward` takes a loss's gradients of both, for the
latest sample that `learns`. The other samples use the critics' `memory`.
"""

from functools import lru_cache, partial
from typing import Any

import numpy as np
from stable_baselines3.common import distributions as theirs
from stable_baselines3.sac import policies
from torch import nn

from stepwell._training import kernels, latest, noise
from stepwell._training.distributions import NEARLY_ONE, StateDependent
from stepwell._training.kernels.distributions import LOG_ROOT_TWO_PI
from stepwell._training.kernels.network import Activation, Floats, Layer
from stepwell._training.kernels.off_policy import rounded_tanh
from stepwell._training.known import UnknownError, require
from stepwell._training.modules import Weights
from stepwell._training.off_policy.passes import Memory, Passes
from stepwell._training.tensors import tensor_of

_DISTRIBUTION_METHODS = (
    *("proba_distribution", "actions_from_params", "log_prob_from_params"),
    *("get_actions", "sample", "mode", "log_prob"),
)


class GaussianActor:
    """Samples from a Gaussian. Its layers of means and of deviations are computed as one layer."""

    def __init__(self, module: Any, weights: Weights, memory: Memory) -> None:
        self._holder, self._device = module.action_dist, module.device
        require(self._holder, theirs.SquashedDiagGaussianDistribution, *_DISTRIBUTION_METHODS)
        *hidden, of_means, of_log_std = weights.network(module.latent_pi, module.mu, module.log_std)
        joined = [np.concatenate([of_means[at], of_log_std[at]]) for at in (0, 1, 4, 5)]
        last = Layer(joined[0], joined[1], Activation.IDENTITY, 0, *joined[2:])
        self._network, self._columns = (*hidden, last), len(of_means.biases)
        # Each array of the two layers, with its part of the joined layer's.
        self._parameters: list[tuple[Floats, Floats]] = []
        self._gradients: list[tuple[Floats, Floats]] = []
        for half, rows in (of_means, np.s_[: self._columns]), (of_log_std, np.s_[self._columns :]):
            self._parameters.append((half.weights, last.weights[rows]))
            self._parameters.append((half.biases, last.biases[rows]))
            self._gradients.append((half.weight_gradients, last.weight_gradients[rows]))
            self._gradients.append((half.bias_gradients, last.bias_gradients[rows]))
        self._passes = {
            True: Passes(self._network),
            False: Passes(self._network, learns=False, memory=memory),
        }
        self._noise = lru_cache(1)(partial(noise.drawing, [("normal_", self._columns)]))
        self._kept: Any = None

    def act(self, inputs: Floats, deterministic: bool, threads: int) -> Any:
        self.begin_step()
        (outputs,) = kernels.forward((self._network,), inputs, None, threads)
        if kernels.has_nan(outputs):
            return None
        # Threads may predict side by side, so each call has noise of its own.
        drawn = None if deterministic else noise.normal((len(inputs), self._columns))
        actions, _, offsets, log_std = self._squashed(outputs, drawn)
        means = outputs[:, : self._columns]
        latest.show(self._holder, self._device, None, means, log_std)
        self._holder.gaussian_actions = tensor_of(means + offsets, self._device)
        return actions

    def begin_step(self) -> None:
        """Copy the two layers' parameters into the joined layer."""
        for own, joined in self._parameters:
            joined[...] = own

    def sample(self, inputs: Floats, threads: int, learns: bool) -> tuple[Any, Any]:
        (outputs,) = self._passes[learns].forward(inputs, threads)
        sample = self._squashed(outputs, self._noise(len(inputs))())
        if learns:
            self._kept = outputs, sample
        return sample[0], sample[1]

    def backward(self, of_actions: Floats, of_log_prob: float, threads: int) -> None:
        (outputs, sample), epsilon = self._kept, self._holder.epsilon
        of_outputs = kernels.squashed_gradients(outputs, sample, of_actions, of_log_prob, epsilon)
        self._passes[True].backward([of_outputs], threads)
        for own, joined in self._gradients:
            own[...] = joined

    def _squashed(self, outputs: Floats, drawn: Floats | None) -> Any:
        low, high = policies.LOG_STD_MIN, policies.LOG_STD_MAX
        return kernels.squashed_sample(outputs, drawn, low, high, self._holder.epsilon)


class StateDependentActor:
    """Explores by gSDE. Unlike in PPO, gradients also pass through the noise to the hidden layers.

    The noise, `hidden @ matrix`, and its variance, `hidden ** 2 @ std ** 2 + epsilon`, are each
    computed as a layer.
    """

    def __init__(self, module: Any, weights: Weights, memory: Memory) -> None:
        self._holder = holder = module.action_dist
        self._device = module.device
        methods = "get_std", "sample_weights", "get_noise", *_DISTRIBUTION_METHODS
        require(holder, theirs.StateDependentNoiseDistribution, *methods)
        if not holder.learn_features or type(holder.bijector) is not theirs.TanhBijector:
            raise UnknownError("the actor has gSDE of an unusual form")
        last, self._limits = module.mu, (-np.inf, np.inf)
        if type(last) is nn.Sequential and [*map(type, last)] == [nn.Linear, nn.Hardtanh]:
            require(last, nn.Sequential, "forward")
            last, limit = module.mu
            require(limit, nn.Hardtanh, "forward")
            self._limits = limit.min_val, limit.max_val
        *hidden, self._of_means = weights.network(module.latent_pi, last)
        columns, width = self._of_means.weights.shape
        self._distribution = StateDependent(
            *(*weights.parameter(module.log_std), columns),
            *(holder.use_expln, holder.epsilon, holder.bijector.epsilon),
        )
        self._hidden = tuple(hidden)
        self._of_noise, self._of_variance = (
            _layer(columns, width, it) for it in (0, holder.epsilon)
        )
        self._passes = {
            learns: (
                Passes(self._hidden, learns=learns, memory=shared) if hidden else None,
                Passes((self._of_means,), (self._of_noise,), learns=learns, memory=shared),
                Passes((self._of_variance,), learns=learns, memory=shared),
            )
            for learns, shared in ((True, None), (False, memory))
        }
        self._kept: Any = None

    def act(self, inputs: Floats, deterministic: bool, threads: int) -> Any:
        distribution, hidden = self._distribution, inputs
        if self._hidden:
            (hidden,) = kernels.forward((self._hidden,), inputs, None, threads)
        means = self._limited(kernels.forward(((self._of_means,),), hidden, None, threads)[0])
        matrices = None if deterministic else noise.reading_matrices(self._holder, len(inputs))()
        arguments = means, hidden, distribution.std(), matrices, distribution.epsilon
        drawn, log_std = kernels.state_dependent(*arguments)
        if kernels.has_nan(means + log_std):
            return None
        latest.show(self._holder, self._device, None, means, distribution.log_std.copy(), hidden)
        return np.tanh(drawn)

    def reset_noise(self, rows: int) -> None:
        noise.draw_matrices(self._distribution, self._holder, rows, self._device)

    def begin_step(self) -> None:
        self.reset_noise(1)
        self._of_noise.weights[...] = self._holder.exploration_mat.numpy(force=True).T
        self._of_variance.weights[...] = np.square(self._distribution.std().T)

    def sample(self, inputs: Floats, threads: int, learns: bool) -> tuple[Any, Any]:
        body, heads, spread = self._passes[learns]
        hidden = body.forward(inputs, threads)[0] if body else inputs
        unlimited, offsets = heads.forward(hidden, threads)
        (variance,) = spread.forward(hidden * hidden, threads)
        means = self._limited(unlimited)
        actions = rounded_tanh(means + offsets)
        # SB3 inverts the tanh to find the probability, so the same rounding is needed here.
        inside = np.minimum(np.maximum(actions, -NEARLY_ONE), NEARLY_ONE)
        distances, slopes = np.arctanh(inside) - means, 1 - inside * inside
        padded = slopes + self._distribution.squash_epsilon
        terms = 0.5 * (distances * distances / variance + np.log(variance)) + np.log(padded)
        if learns:
            by_mean = distances / variance
            through_log_prob = (2 * inside * slopes / padded - by_mean) * (inside == actions)
            by_variance = 0.5 * (by_mean * by_mean - 1 / variance)
            self._kept = hidden, actions, by_mean, through_log_prob, by_variance, means == unlimited
        return actions, -(terms + LOG_ROOT_TWO_PI).sum(1)

    def backward(self, of_actions: Floats, of_log_prob: float, threads: int) -> None:
        hidden, actions, by_mean, through_log_prob, by_variance, is_within_limits = self._kept
        body, heads, spread = self._passes[True]
        of_offsets = of_actions * (1 - actions * actions) + of_log_prob * through_log_prob
        of_means = (of_offsets + of_log_prob * by_mean) * is_within_limits
        width = hidden.shape[1] if body else 0
        of_hidden = heads.backward([of_means, of_offsets], threads, width)
        of_squares = spread.backward([of_log_prob * by_variance], threads, width)
        if body:
            body.backward([of_hidden + 2 * hidden * of_squares], threads)

        # The matrix is `std` times standard noise.
        distribution, matrix = self._distribution, self._of_noise.weights.T
        std = distribution.std()
        of_std = self._of_noise.weight_gradients.T * matrix / std
        of_std += 2 * std * self._of_variance.weight_gradients.T
        if std.shape != of_std.shape:
            of_std = of_std.sum(1, keepdims=True)
        np.multiply(of_std, distribution.slope_of(std), out=distribution.log_std_gradients)

    def _limited(self, means: Any) -> Any:
        return np.minimum(np.maximum(means, self._limits[0]), self._limits[1])


def _layer(outputs: int, inputs: int, bias: float) -> Layer:
    weights, biases = np.zeros((outputs, inputs), np.float32), np.full(outputs, bias, np.float32)
    return Layer(weights, biases, Activation.IDENTITY, 0, weights.copy(), biases.copy())
