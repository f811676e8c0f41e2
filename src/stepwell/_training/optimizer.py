"""Takes the steps of a torch optimiser with the kernels, on that optimiser's own state."""

from operator import attrgetter
from typing import Any

import torch
from torch.optim import Adam, RMSprop
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from stepwell._training.kernels.optimizer import Rates, Trained
from stepwell._training.known import UnknownError, is_of_library, require
from stepwell._training.tensors import Arrays, Parameters, tensor_of

_STATE = {Adam: ("exp_avg", "exp_avg_sq"), RMSprop: (None, "square_avg")}
_UNDERSTOOD = {"params", "param_names", "lr", "initial_lr", "foreach"}
_UNDERSTOOD |= {"betas", "alpha", "eps", "weight_decay"}
"""Any other setting of an optimiser must be off."""
_FLAG_AND_HOOKS = attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")


def require_known(optimizer: Any, parameters: Parameters) -> None:
    """Raise `UnknownError` if the kernels might not step these as this optimiser does."""
    if type(optimizer) not in _STATE:
        raise UnknownError(f"the optimiser is {type(optimizer).__name__}")
    require(optimizer, type(optimizer), "step", "zero_grad")
    # The first optimiser of a class wraps its `step`, and so hides any earlier patch.
    if not is_of_library(getattr(optimizer.step, "__wrapped__", optimizer.step)):
        raise UnknownError(f"{type(optimizer).__name__} has its own step")
    tensors = [tensor for tensor, _, _ in parameters]
    if any(_hooks_of(optimizer)) or any(_hooks_of_tensors(tensors)):
        raise UnknownError("the optimiser or a parameter has hooks")
    if len(optimizer.param_groups) != 1:
        raise UnknownError("the optimiser has several groups of parameters")
    (group,) = optimizer.param_groups
    if option := next((it for it in group if it not in _UNDERSTOOD and group[it]), None):
        raise UnknownError(f"the optimiser has the option {option}")
    if sorted(map(id, group["params"])) != sorted(map(id, tensors)):
        raise UnknownError("the optimiser's parameters are not those of the networks")
    if not any(it.requires_grad for it in tensors):
        raise UnknownError("every parameter is frozen")


class FusedOptimizer:
    """Holds the state of Adam or RMSprop as arrays, for the parameters that are not frozen.

    Attributes:
        trained: What `kernels.descend` takes.
    """

    def __init__(self, optimizer: Any, holder: Arrays, parameters: Parameters) -> None:
        """`holder` has made the arrays of `parameters`."""
        require_known(optimizer, parameters)
        self._optimizer, self._holder, self._arrays = optimizer, holder, Arrays()
        self._parameters, self._tensors = parameters, [tensor for tensor, _, _ in parameters]
        self.trained = tuple(self._read(*it) for it in parameters if it[0].requires_grad)
        self._learners = [it for it in self._tensors if it.requires_grad]
        self._outline = self._present_outline()
        watch = self._arrays.watch
        watch.add_object(optimizer)
        watch.add(optimizer.param_groups[0], ignored=_UNDERSTOOD)
        hooks = *_hooks_of(optimizer), *_hooks_of_tensors(self._tensors)
        for namespace in *hooks, optimizer.state, *optimizer.state.values():
            watch.add(namespace)

    def serves(self, optimizer: Any, holder: Arrays) -> bool:
        """Return whether nothing has changed but numbers."""
        is_same = optimizer is self._optimizer and holder is self._holder
        return is_same and self._arrays.watch.holds() and self._present_outline() == self._outline

    def begin(self, max_norm: float | None = None) -> Rates:
        """Bring the arrays up to date, and return the rates for `kernels.descend`."""
        self._arrays.read()
        (group,) = self._optimizer.param_groups
        betas = group["betas"] if "betas" in group else (0, group["alpha"])
        rates = group["lr"], *betas, group["eps"], group["weight_decay"]
        return Rates(*map(float, rates), max_norm)  # type: ignore[call-arg]

    def end(self) -> None:
        """Leave the state as torch's steps would have. The parameters' holder must `write` too."""
        self._arrays.write()
        torch.autograd.graph.increment_version(self._learners)

    def show_gradients(self) -> None:
        """Give each parameter's `grad` a copy of its last gradients."""
        for tensor, _, gradients in self._parameters:
            is_trained = tensor.requires_grad
            tensor.grad = tensor_of(gradients.copy(), tensor.device) if is_trained else None

    def _read(self, tensor: Any, array: Any, gradients: Any) -> Trained:
        state, names = self._optimizer.state[tensor], _STATE[type(self._optimizer)]
        if not state:
            state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
            state.update({name: torch.zeros_like(tensor) for name in names if name})
        each = [name and self._arrays.of(state[name]).reshape(-1) for name in (*names, "step")]
        return Trained(array.reshape(-1), gradients.reshape(-1), *each)  # type: ignore[arg-type]

    def _present_outline(self) -> Any:
        """Return what a `Watch` can't see."""
        groups = [(id(it), *map(id, it["params"])) for it in self._optimizer.param_groups]
        return groups, list(map(_FLAG_AND_HOOKS, self._tensors))


def _hooks_of(optimizer: Any) -> list[Any]:
    own = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    return [*own, _global_optimizer_pre_hooks, _global_optimizer_post_hooks]


def _hooks_of_tensors(tensors: list[Any]) -> list[Any]:
    """Return the tensors' dicts of hooks. A tensor has none before its first hook."""
    return [it for tensor in tensors for it in _FLAG_AND_HOOKS(tensor)[1:] if it is not None]
