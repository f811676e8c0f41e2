"""Keeps torch's optimisers from importing `torch._dynamo`, the front end of `torch.compile`.

They import it only to hide their methods from the compiler, which can't be in use before that
import. It takes 70 MB, and makes a process with forked workers copy 55 MB of what they shared.
"""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import MethodType
from typing import Any

import torch
from torch.optim import Optimizer

from stepwell._training.known import is_unchanged

_HIDDEN = [
    inspect.unwrap(getattr(Optimizer, name))
    for name in ("add_param_group", "load_state_dict", "state_dict", "zero_grad")
]


@contextmanager
def without_dynamo(model: Any = None) -> Iterator[None]:
    """Let optimisers be made, saved and loaded without the import, and a `model`'s take steps."""
    changes: list[tuple[dict[str, Any], str, Any]] = []
    if "torch._dynamo" not in sys.modules:
        # `__dynamo_disable` is where torch keeps a function's hidden version.
        changes += [(vars(it), "__dynamo_disable", it) for it in _HIDDEN]
        for optimizer in () if model is None else _optimizers_of(model):
            if step := _plain_step(optimizer):
                changes.append((vars(optimizer), "step", MethodType(step, optimizer)))
    try:
        for namespace, name, value in changes:
            namespace[name] = value
        yield
    finally:
        for namespace, name, value in changes:
            if namespace.get(name) is value:
                namespace.pop(name, None)  # Another thread may have done so.


def _optimizers_of(model: Any) -> list[Any]:
    holders = model, model.policy, *model.policy.children()
    return [it for own in holders for it in vars(own).values() if Optimizer in type(it).__mro__]


def _plain_step(optimizer: Any) -> Any:
    """Return a `step` that needs no import, or `None` unless the optimiser's is torch's own."""
    step = type(optimizer).step
    if "step" in vars(optimizer) or not is_unchanged(optimizer.step, step):
        return None
    return None if optimizer.defaults.get("differentiable") else _rewrapped(step)


@cache
def _rewrapped(step: Any) -> Any:
    """Rebuild torch's two layers: the outer runs hooks, and the inner turns autograd off."""
    inner: Any = getattr(step, "__wrapped__", None)
    if not (inspect.isfunction(inner) and inner.__code__.co_name == "_use_grad"):
        return None
    return Optimizer.profile_hook_step(torch.no_grad()(vars(inner)["__wrapped__"]))
