"""Acts for one of SB3's actor-critic policies: by the kernels, or by the policy's own code."""

import math
import sys
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import distributions as theirs
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import MlpExtractor
from stable_baselines3.common.utils import obs_as_tensor

from stepwell._training import kernels, latest, noise
from stepwell._training.distributions import (
    Bernoulli,
    Categorical,
    Distribution,
    Gaussian,
    StateDependent,
    shaped,
)
from stepwell._training.kernels.network import Floats
from stepwell._training.known import UnknownError, require
from stepwell._training.modules import Weights, features_of
from stepwell._training.threads import for_many_passes, for_one_pass

_POLICY_METHODS = (
    *("__call__", "forward", "extract_features", "_get_action_dist_from_latent"),
    *("evaluate_actions", "predict_values", "get_distribution", "predict", "_predict"),
    *("obs_to_tensor", "set_training_mode", "parameters"),
)
_DISTRIBUTION_METHODS = "proba_distribution", "get_actions", "sample", "mode", "log_prob", "entropy"


class TorchPolicy:
    """Acts by the policy's own code. Observations, masks and results are arrays, as batches."""

    def __init__(self, module: Any) -> None:
        self.module, self.device = module, module.device
        self.is_on_cpu = self.device.type == "cpu"

    def act(self, obs: Any, masks: Any = None) -> tuple[Any, Any, Any]:
        """Return the actions, the values as `[rows, 1]`, and the actions' log-probabilities."""
        with torch.no_grad():
            results = self.module(obs_as_tensor(obs, self.device), **_keywords(masks))
        actions, values, log_probs = [it.cpu().numpy() for it in results]
        return actions, values, log_probs

    def values(self, obs: Any) -> Any:
        with torch.no_grad():
            return self.module.predict_values(obs_as_tensor(obs, self.device)).cpu().numpy()

    def value_of_one(self, obs: Any) -> Any:
        """Return the value of an observation that is no batch, as `[1]`."""
        with torch.no_grad():
            return self.module.predict_values(self.module.obs_to_tensor(obs)[0])[0].cpu().numpy()

    def reset_noise(self, rows: int) -> None:
        self.module.reset_noise(rows)

    def for_env(self, actions: Any, space: Any) -> Any:
        """Return actions as the environments get them. Scripts may change a space's bounds."""
        if not isinstance(space, spaces.Box):
            return actions
        if self.module.squash_output:
            return self.module.unscale_action(actions)
        return kernels.clipped(actions, space.low, space.high)

    def is_in_place(self) -> bool:
        """Return whether no parameter has moved, as it does if a wrapper sends it to a process."""
        return True

    def show_distribution(self) -> None:
        """Have the policy's `action_dist` hold the distribution of the latest `act`."""


class FusedPolicy(TorchPolicy):
    """Acts by the kernels. A batch with a NaN goes to the policy's own code, which has the error.

    Attributes:
        weights: The policy's parameters. This object serves for as long as their watch holds.
        networks: The actor and the critic.
    """

    def __init__(self, module: Any, cores: int) -> None:
        """Raise `UnknownError` if the kernels might not act as this policy does."""
        require(module, _base_of(module), *_POLICY_METHODS)
        extractors = [module.pi_features_extractor, module.vf_features_extractor]
        extractors += [module.features_extractor] * module.share_features_extractor
        self.features = features_of([(module, it) for it in extractors])
        hidden, self.weights = module.mlp_extractor, Weights(module)
        require(hidden, MlpExtractor, "forward", "forward_actor", "forward_critic")
        self.networks = (
            self.weights.network(hidden.policy_net, module.action_net),
            self.weights.network(hidden.value_net, module.value_net),
        )
        self.distribution = self._read_distribution(module)
        super().__init__(module)
        self._size = sum(array.size for _, array, _ in self.weights.parameters)
        self.weights.require_small_or_on_cpu(self._size)
        self.weights.watch_modules()
        self.weights.watch.add_object(module.action_dist, latest.SET_BY_USE)
        self.action_shape = (-1, *module.action_space.shape)
        self._cores, self._uses_hidden = cores, isinstance(self.distribution, StateDependent)
        self._rows, self._threads, self._draw = 0, 1, self.drawing(0)
        self._latest: Any = None

    def act(self, obs: Any, masks: Any = None) -> tuple[Any, Any, Any]:
        inputs = self.features(obs)
        rows = len(inputs)
        if rows != self._rows:
            self._rows, self._draw = rows, self.drawing(rows)
            self._threads = self._waking_threads(rows)
        if self._uses_hidden:
            outputs, hidden = self._outputs(inputs, self._threads)
            (values,) = kernels.forward(self.networks[1:], inputs, None, self._threads)
        else:
            outputs, values = kernels.forward(self.networks, inputs, None, self._threads)
            hidden = None
        allowed = masks if masks is None else np.ascontiguousarray(masks, np.bool_)
        self._latest = outputs, hidden, allowed
        if not (sample := self.distribution.sample(outputs, self._draw(), allowed, hidden)):
            return super().act(obs, masks)
        actions, log_probs = sample
        return shaped(actions, self.action_shape), values, log_probs

    def values(self, obs: Any) -> Any:
        inputs = self.features(obs)
        values = kernels.forward(self.networks[1:], inputs, None, self._waking_threads(len(inputs)))
        return super().values(obs) if math.isnan(values[0].sum()) else values[0]

    def value_of_one(self, obs: Any) -> Any:
        batched = self.features.batched(obs)
        return self.values(batched[0])[0] if batched else super().value_of_one(obs)

    def predict(self, given: Any, deterministic: bool, masks: Any = None) -> Any:
        """Return the actions of the policy's `predict`, or `None` to leave this input to SB3."""
        if (batched := self.features.batched(given)) is None:
            return None
        obs, is_batch = batched
        inputs = self.features(obs)
        rows = len(inputs)
        outputs, hidden = self._outputs(inputs, self._waking_threads(rows))
        allowed = masks
        if masks is not None:
            if type(masks) not in (np.ndarray, list) or np.size(masks) != outputs.size:
                return None
            allowed = np.ascontiguousarray(masks, np.bool_).reshape(outputs.shape)
        # Threads may predict side by side, so each call has noise of its own.
        drawn = None if deterministic else self.drawing(rows)()
        if not (sample := self.distribution.sample(outputs, drawn, allowed, hidden)):
            return None
        self.weights.set_training(False)
        self._show(outputs, hidden, allowed)
        actions = self.for_env(shaped(sample[0], self.action_shape), self.module.action_space)
        return actions if is_batch else actions.squeeze(0)

    def drawing(self, rows: int) -> Callable[[], Any]:
        """Return a function that gives the noise of one step."""
        if isinstance(self.distribution, StateDependent):
            return noise.reading_matrices(self.module.action_dist, rows)
        return noise.drawing(self.distribution.draws(), rows)

    def reset_noise(self, rows: int) -> None:
        if isinstance(self.distribution, StateDependent):
            noise.draw_matrices(self.distribution, self.module.action_dist, rows, self.device)
        else:
            super().reset_noise(rows)

    def show_distribution(self) -> None:
        if self._latest:
            self._show(*self._latest)

    def is_in_place(self) -> bool:
        return self.weights.watch.tensors_hold()

    def hidden(self, inputs: Floats, threads: int) -> Any:
        """Return the outputs of the actor's last hidden layer, if the distribution needs them."""
        if not self._uses_hidden:
            return None
        layers = self.networks[0][:-1]
        return kernels.forward((layers,), inputs, None, threads)[0] if layers else inputs

    def threads(self, rows: int) -> int:
        """Return how many threads should work on batches of this size, one after another."""
        return for_many_passes(rows * self._size, self._cores)

    def _outputs(self, inputs: Floats, threads: int) -> tuple[Floats, Any]:
        """Return the actor's outputs, and its last hidden layer's if they are needed."""
        if (hidden := self.hidden(inputs, threads)) is None:
            return kernels.forward(self.networks[:1], inputs, None, threads)[0], None
        return kernels.forward((self.networks[0][-1:],), hidden, None, threads)[0], hidden

    def _show(self, outputs: Floats, hidden: Any, masks: Any) -> None:
        arguments = [outputs]
        if isinstance(self.distribution, Gaussian):
            arguments += [self.distribution.log_std[0].copy()]
        elif isinstance(self.distribution, StateDependent):
            arguments += [self.distribution.log_std.copy(), hidden]
        latest.show(self.module.action_dist, self.device, masks, *arguments)

    def _waking_threads(self, rows: int) -> int:
        return for_one_pass(rows * self._size, self._cores)

    def _read_distribution(self, module: Any) -> Distribution:
        held = module.action_dist
        kind = type(held)
        if kind.__module__ not in (theirs.__name__, "sb3_contrib.common.maskable.distributions"):
            raise UnknownError(f"the policy has a {kind.__name__}")
        require(held, kind, *_DISTRIBUTION_METHODS)
        if kind.__name__.startswith("Maskable"):
            require(held, kind, "apply_masking")
        columns = len(self.networks[0][-1].biases)
        if kind is theirs.DiagGaussianDistribution and module.log_std.shape == (columns,):
            log_std, gradients = self.weights.parameter(module.log_std)
            return Gaussian(log_std[None], gradients[None])
        if kind is theirs.BernoulliDistribution:
            return Bernoulli(columns)
        if kind is theirs.StateDependentNoiseDistribution and not held.learn_features:
            require(held, kind, "get_std", "sample_weights", "get_noise")
            require(module, ActorCriticPolicy, "reset_noise")
            return StateDependent(
                *(*self.weights.parameter(module.log_std), columns),
                *(held.use_expln, held.epsilon, held.bijector and held.bijector.epsilon),
            )
        if "Categorical" in kind.__name__ or kind.__name__ == "MaskableBernoulliDistribution":
            sizes = getattr(held, "action_dims", [columns])
            return Categorical(np.array([*accumulate(sizes, initial=0)], np.int64))
        raise UnknownError(f"the policy has a {kind.__name__} of an unusual form")


def _base_of(module: Any) -> type:
    """Return the class of the library's from which a policy should come."""
    contrib = sys.modules.get("sb3_contrib.common.maskable.policies")
    maskable = getattr(contrib, "MaskableActorCriticPolicy", ActorCriticPolicy)
    return maskable if isinstance(module, maskable) else ActorCriticPolicy


def _keywords(masks: Any) -> dict[str, Any]:
    return {} if masks is None else {"action_masks": masks}
