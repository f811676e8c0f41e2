"""The two actors of SAC, whose actions are the tanh of a Gaussian sample.

In each, `act` gives a batch's actions, or `None` if torch would refuse a NaN. `sample` gives them
with their log-probabilities as `[rows]`, and `backward` takes a loss's gradients of both, for the
latest sample that `learns`.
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
from stepwell._training.known import UnknownError, require
from stepwell._training.modules import Weights
from stepwell._training.off_policy.passes import Passes

_DISTRIBUTION_METHODS = (
    *("proba_distribution", "actions_from_params", "log_prob_from_params"),
    *("get_actions", "sample", "mode", "log_prob"),
)


class GaussianActor:
    """Has a layer for the means and one for the deviations, which are computed as one."""

    def __init__(self, module: Any, weights: Weights) -> None:
        self._holder, self._device = module.action_dist, module.device
        require(self._holder, theirs.SquashedDiagGaussianDistribution, *_DISTRIBUTION_METHODS)
        *hidden, of_means, of_log_std = weights.network(module.latent_pi, module.mu, module.log_std)
        self._halves = of_means, of_log_std
        joined = [np.concatenate([of_means[at], of_log_std[at]]) for at in (0, 1, 4, 5)]
        self._last = Layer(joined[0], joined[1], Activation.IDENTITY, 0, *joined[2:])
        self._network, self._columns = (*hidden, self._last), len(of_means.biases)
        self._passes = {it: Passes(self._network, learns=it) for it in (False, True)}
        self._noise = lru_cache(1)(partial(noise.drawing, [("normal_", self._columns)]))
        self._kept: Any = None

    def act(self, inputs: Floats, deterministic: bool, threads: int) -> Any:
        self._join()
        (outputs,) = kernels.forward((self._network,), inputs, None, threads)
        if np.isnan(outputs).any():
            return None
        means, log_std = outputs[:, : self._columns], _limited(outputs[:, self._columns :])
        drawn = means if deterministic else means + np.exp(log_std) * noise.normal(means.shape)
        latest.show(self._holder, self._device, None, means, log_std)
        self._holder.gaussian_actions = latest.tensor_of(drawn, self._device)
        return np.tanh(drawn)

    def begin_step(self) -> None:
        self._join()

    def sample(self, inputs: Floats, threads: int, learns: bool) -> tuple[Any, Any]:
        # As `[columns, rows]`, since NumPy is slow along a short last axis.
        outputs = self._passes[learns].forward(inputs, threads)[0].T.copy()
        means, unlimited = outputs[: self._columns], outputs[self._columns :]
        log_std, z = _limited(unlimited), self._noise(len(inputs))().T.copy()
        offsets = np.exp(log_std) * z
        actions = _rounded_tanh(means + offsets)
        slopes = 1 - actions * actions
        padded = slopes + self._holder.epsilon
        surprises = np.add.reduce(0.5 * z * z + log_std + np.log(padded))
        if learns:
            self._kept = actions, slopes, padded, offsets, log_std == unlimited
        return actions.T, -self._columns * LOG_ROOT_TWO_PI - surprises

    def backward(self, of_actions: Floats, of_log_prob: float, threads: int) -> None:
        actions, slopes, padded, offsets, is_within_limits = self._kept
        of_means = (2 * of_log_prob * actions / padded + of_actions.T) * slopes
        of_log_std = (of_means * offsets - of_log_prob) * is_within_limits
        self._passes[True].backward([np.concatenate([of_means, of_log_std]).T.copy()], threads)
        last, columns = self._last, self._columns
        for half, some in zip(self._halves, (slice(columns), slice(columns, None)), strict=True):
            half.weight_gradients[...] = last.weight_gradients[some]
            half.bias_gradients[...] = last.bias_gradients[some]

    def _join(self) -> None:
        first, second = self._halves
        np.concatenate([first.weights, second.weights], out=self._last.weights)
        np.concatenate([first.biases, second.biases], out=self._last.biases)


def _rounded_tanh(x: Any) -> Any:
    """Return the nearest float32, as torch nearly always does. `1 - y * y` shows the last bit."""
    return np.tanh(x, dtype=np.float64).astype(np.float32)


def _limited(log_std: Any) -> Any:
    return np.minimum(np.maximum(log_std, policies.LOG_STD_MIN), policies.LOG_STD_MAX)


class StateDependentActor:
    """Explores by gSDE. Unlike in PPO, gradients also pass through the noise to the hidden layers.

    The noise, `hidden @ matrix`, and its variance, `hidden ** 2 @ std ** 2 + epsilon`, are each
    computed as a layer.
    """

    def __init__(self, module: Any, weights: Weights) -> None:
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
                Passes(self._hidden, learns=learns) if hidden else None,
                Passes((self._of_means,), (self._of_noise,), learns=learns),
                Passes((self._of_variance,), learns=learns),
            )
            for learns in (False, True)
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
        if np.isnan(means + log_std).any():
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
        actions = _rounded_tanh(means + offsets)
        # SB3 takes the probability of what it gets back from the actions.
        inside = np.minimum(np.maximum(actions, -NEARLY_ONE), NEARLY_ONE)
        distances, slopes = np.arctanh(inside) - means, 1 - inside * inside
        padded = slopes + self._distribution.squash_epsilon
        surprises = 0.5 * (distances * distances / variance + np.log(variance)) + np.log(padded)
        if learns:
            pull = distances / variance
            through_log_prob = (2 * inside * slopes / padded - pull) * (inside == actions)
            by_variance = 0.5 * (pull * pull - 1 / variance)
            self._kept = hidden, actions, pull, through_log_prob, by_variance, means == unlimited
        return actions, -(surprises + LOG_ROOT_TWO_PI).sum(1)

    def backward(self, of_actions: Floats, of_log_prob: float, threads: int) -> None:
        hidden, actions, pull, through_log_prob, by_variance, is_within_limits = self._kept
        body, heads, spread = self._passes[True]
        of_offsets = of_actions * (1 - actions * actions) + of_log_prob * through_log_prob
        of_means = (of_offsets + of_log_prob * pull) * is_within_limits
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
