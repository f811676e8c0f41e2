"""Reads torch's modules as the kernels' layers, or raises `UnknownError`."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from torch import nn

from stepwell._training.features import Flattened, Joined
from stepwell._training.kernels.network import MOST_LAYERS, Activation, Floats, Layer, Network
from stepwell._training.known import UnknownError, require
from stepwell._training.tensors import Arrays, Parameters

_ACTIVATIONS = {
    nn.Identity: (Activation.IDENTITY, ""),
    nn.Tanh: (Activation.TANH, ""),
    nn.ReLU: (Activation.RELU, ""),
    nn.LeakyReLU: (Activation.LEAKY_RELU, "negative_slope"),
    nn.ELU: (Activation.ELU, "alpha"),
    nn.Sigmoid: (Activation.SIGMOID, ""),
    nn.SiLU: (Activation.SILU, ""),
}
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_LARGEST_OFF_THE_GPU = 1_000_000
"""The most parameters for which the CPU is assumed to be faster than a GPU."""


class Weights(Arrays):
    """Holds the parameters of a module as arrays.

    Attributes:
        parameters: Those that have been read.
    """

    def __init__(self, root: nn.Module) -> None:
        super().__init__()
        self.parameters: Parameters = []
        self._namespaces: list[dict[str, Any]] = []
        self._root = root

    def watch_modules(self, targets: Iterable[nn.Module] = ()) -> None:
        """Begin to watch all the modules, which must have no hooks. Targets keep their mode."""
        of_targets = {module for target in targets for module in target.modules()}
        hooks = [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]
        for module in self._root.modules():
            require(module, nn.Module, "train")
            self._namespaces += [vars(module)] * (module not in of_targets)
            hooks += [getattr(module, name) for name in _HOOKS]
            self.watch.add_object(module, ignored={"training"})
            self.watch.add(module._modules)
            self.watch.add(module._parameters)
        if any(hooks):
            raise UnknownError("a module of the policy has hooks")
        for each in hooks:
            self.watch.add(each)

    def require_small_or_on_cpu(self, size: int) -> None:
        """Raise `UnknownError` if a GPU is likely to train this many parameters faster."""
        device = self.parameters[0][0].device
        if device.type != "cpu" and size > _LARGEST_OFF_THE_GPU:
            raise UnknownError(f"the policy is large, and on {device}")

    def write(self) -> None:
        super().write()
        if not self.watch.tensors_hold():  # See `hold_memory`.
            for tensor, array, _ in self.parameters:
                tensor.data.copy_(torch.from_numpy(array))

    def set_training(self, is_training: bool) -> None:
        """Set the mode as the module's `train` does, in a fiftieth of the time."""
        for namespace in self._namespaces:
            namespace["training"] = is_training

    def parameter(self, tensor: Any) -> tuple[Floats, Floats]:
        """Return a parameter's array, and one for its gradients."""
        if type(tensor) is not nn.Parameter:
            raise UnknownError("a weight is computed, as by a parametrization")
        if any([tensor is known for known, _, _ in self.parameters]):
            raise UnknownError("two layers share a parameter")
        array = self.of(tensor)
        self.parameters.append((tensor, array, gradients := np.zeros(array.shape, np.float32)))
        return array, gradients

    def parameters_of(self, module: nn.Module) -> Parameters:
        """Return a module's parameters in its own order, all of which must have been read."""
        by_id = {id(each[0]): each for each in self.parameters}
        if any(id(it) not in by_id for it in module.parameters()):
            raise UnknownError(f"{type(module).__name__} has parameters besides its networks'")
        return [by_id[id(it)] for it in module.parameters()]

    def network(self, first: Any, *more: nn.Module) -> Network:
        """Return the layers of a `Sequential`, and after them those of any more `Linear`."""
        require(first, nn.Sequential, "forward")
        for module in more:
            require(module, nn.Linear)
        layers: list[Layer] = []
        for module in *first, *more:
            if isinstance(module, nn.Linear) and module.bias is not None:
                require(module, nn.Linear, "forward")
                weights, of_weights = self.parameter(module.weight)
                biases, of_biases = self.parameter(module.bias)
                layers.append(Layer(weights, biases, Activation.IDENTITY, 0, of_weights, of_biases))
            elif type(module) in _ACTIVATIONS and layers and not layers[-1].activation:
                require(module, type(module), "forward")
                activation, name = _ACTIVATIONS[type(module)]
                parameter = float(getattr(module, name, 0))
                layers[-1] = layers[-1]._replace(activation=activation, parameter=parameter)
            else:
                raise UnknownError(f"the policy has a {type(module).__name__}")
        if len(layers) > MOST_LAYERS // 2:
            raise UnknownError(f"a network has {len(layers)} layers")
        return tuple(layers)


def features_of(extractors: Iterable[tuple[Any, Any]]) -> Flattened | Joined:
    """Return the one flattening that all these pairs of a policy and its extractor do."""
    first, *others = [_features_of(*it) for it in extractors]
    if any(repr(it) != repr(first) for it in others):  # Equal dicts may differ in their order.
        raise UnknownError("the actor and the critic have different features")
    return first


def _features_of(policy: Any, extractor: Any) -> Flattened | Joined:
    space = policy.observation_space
    if not isinstance(space, spaces.Dict):
        require(extractor, FlattenExtractor, "forward")
        return _flattened(extractor.flatten, space, policy.normalize_images)
    require(extractor, CombinedExtractor, "forward")
    parts = extractor.extractors.items()
    return Joined({key: _flattened(it, space[key], policy.normalize_images) for key, it in parts})


def _flattened(module: Any, space: Any, normalizes_images: bool) -> Flattened:
    require(module, nn.Flatten, "forward")
    if (module.start_dim, module.end_dim) != (1, -1):
        raise UnknownError("a Flatten keeps other axes than the first")
    if isinstance(space, spaces.Discrete):
        return Flattened((), classes=(int(space.n),))
    if isinstance(space, spaces.MultiDiscrete) and space.nvec.ndim == 1:
        return Flattened(space.shape, classes=tuple(space.nvec.tolist()))
    if isinstance(space, spaces.Box | spaces.MultiBinary) and space.shape:
        return Flattened(space.shape, normalizes_images and is_image_space(space))
    raise UnknownError(f"an observation is of {space}")
