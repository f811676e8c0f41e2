"""Copies the actor out of an SB3 policy, if it is one that NumPy can run."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from stable_baselines3.common import distributions, torch_layers
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

from stepwell._adapters.on_policy import numpy_actor
from stepwell._adapters.on_policy.numpy_actor import Features, NumpyActor, Sampler
from stepwell._adapters.on_policy.views import View

_LARGEST_OFF_THE_GPU = 1_000_000
"""The most parameters for which a CPU core is taken to beat a round trip to a GPU."""

_METHODS = "forward", "extract_features", "_get_action_dist_from_latent", "evaluate_actions"
_DISTRIBUTIONS = (
    distributions.DiagGaussianDistribution,
    distributions.CategoricalDistribution,
    distributions.MultiCategoricalDistribution,
    distributions.BernoulliDistribution,
)
_LAYERS: dict[type, Callable[[Any], Callable[[Any], Any]]] = {
    nn.Linear: lambda it: numpy_actor.Linear(_array(it.weight.T), _array(it.bias)),
    nn.Tanh: lambda it: np.tanh,
    nn.ReLU: lambda it: numpy_actor.relu,
    nn.LeakyReLU: lambda it: partial(numpy_actor.leaky_relu, it.negative_slope),
    nn.ELU: lambda it: partial(numpy_actor.elu, it.alpha),
    nn.Sigmoid: lambda it: numpy_actor.sigmoid,
    nn.SiLU: lambda it: numpy_actor.silu,
}


def obstacle(policy: Any) -> str | None:
    """Return why `export` would not act as this policy does, or `None` if it would."""
    for name in _METHODS:
        if name in vars(policy) or getattr(type(policy), name, None) is not getattr(
            ActorCriticPolicy, name
        ):
            return f"{type(policy).__name__} has its own {name}"
    if policy.squash_output or type(policy.action_dist) not in _DISTRIBUTIONS:
        return f"the policy samples with {type(policy.action_dist).__name__}, or squashes"
    if other := _unknown_module(policy):
        return f"the policy has a {type(other).__name__}"
    if any(it._forward_hooks or it._forward_pre_hooks for it in policy.modules()):
        return "the policy has forward hooks"
    if policy.action_net.weight.dtype is not torch.float32:
        return f"the policy computes in {policy.action_net.weight.dtype}"
    if policy.device.type != "cpu":
        size = sum(each.numel() for each in policy.mlp_extractor.policy_net.parameters())
        if size > _LARGEST_OFF_THE_GPU:
            return f"the policy is large, and on {policy.device}"
    return None


def export(policy: Any, views: list[View]) -> NumpyActor:
    """Return a copy of the actor as it is now. The policy must have no `obstacle`."""
    space, extractor = policy.observation_space, policy.pi_features_extractor
    keys = list(extractor.extractors) if isinstance(space, spaces.Dict) else [None]
    features = [_features(key, space if key is None else space[key], policy) for key in keys]
    layers = [_LAYERS[type(layer)](layer) for layer in _layers(policy)]
    return NumpyActor(views, features, layers, _sampler(policy))


def _unknown_module(policy: Any) -> nn.Module | None:
    extractor = policy.pi_features_extractor
    if type(extractor) is torch_layers.CombinedExtractor:
        for part in extractor.extractors.values():
            if type(part) is not nn.Flatten:
                return part
    elif type(extractor) is not torch_layers.FlattenExtractor:
        return extractor  # type: ignore[no-any-return]
    if type(policy.mlp_extractor) is not torch_layers.MlpExtractor:
        return policy.mlp_extractor  # type: ignore[no-any-return]
    if type(policy.mlp_extractor.policy_net) is not nn.Sequential:
        return policy.mlp_extractor.policy_net
    for layer in _layers(policy):
        if type(layer) not in _LAYERS or (type(layer) is nn.Linear and layer.bias is None):
            return layer
    return None


def _layers(policy: Any) -> list[nn.Module]:
    return [*policy.mlp_extractor.policy_net, policy.action_net]


def _features(key: str | None, space: Space[Any], policy: Any) -> Features:
    if isinstance(space, spaces.Discrete):
        return Features(key, [int(space.n)])
    if isinstance(space, spaces.MultiDiscrete):
        return Features(key, space.nvec.tolist())
    return Features(key, is_image=policy.normalize_images and is_image_space(space))


def _sampler(policy: Any) -> Sampler:
    space = policy.action_space
    if isinstance(space, spaces.Box):
        return numpy_actor.Gaussian(_array(policy.log_std.exp()), space.low, space.high)
    if isinstance(space, spaces.MultiBinary):
        return numpy_actor.Bernoulli(policy.action_net.out_features)
    sizes = [int(space.n)] if isinstance(space, spaces.Discrete) else space.nvec.tolist()
    return numpy_actor.Categorical(list(accumulate(sizes, initial=0)), space.shape)


def _array(tensor: torch.Tensor) -> Any:
    return tensor.detach().cpu().numpy().copy()
