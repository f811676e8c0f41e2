"""Keeps the attributes of a model or callback that a run has changed.

The others stay as the script sets them, so a job may be started again with other settings.
"""

import hashlib
import pickle
from collections import deque
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.running_mean_std import RunningMeanStd

from stepwell._training.kernels.steps import IMMUTABLE

_DEEPEST = 20


class Changes:
    """Notes an object's attributes that are data, to tell later which have changed."""

    def __init__(
        self, holder: Any, policy: Any, ignored: set[str], always: tuple[str, ...] = ()
    ) -> None:
        """Those in `always` are kept whatever they hold. No view of the policy's tensors is."""
        self.holder, self._policy, self._ignored, self._always = holder, policy, ignored, always
        self._before: dict[str, bytes] = {}

    def begin(self) -> None:
        """Count the changes from now on."""
        self._before = {name: _digest(value) for name, value in self._data().items()}

    def store(self) -> dict[str, Any]:
        held, before = vars(self.holder), self._before
        changed = {name: it for name, it in self._data().items() if _digest(it) != before.get(name)}
        return changed | {name: held[name] for name in self._always if name in held}

    def load(self, stored: dict[str, Any]) -> None:
        """Set the attributes. A script may refer to a container or an object, so that is filled."""
        held = vars(self.holder)
        for name, value in stored.items():
            own = held.get(name)
            self._before.pop(name, None)
            if own is value or type(own) is not type(value):
                held[name] = value
            elif isinstance(own, list | deque):
                own.clear()
                own.extend(value)
            elif isinstance(own, dict | set):
                own.clear()
                own.update(value)
            elif isinstance(own, ActionNoise | RunningMeanStd):
                vars(own).update(vars(value))
            else:
                held[name] = value

    def _data(self) -> dict[str, Any]:
        tensors = *self._policy.parameters(), *self._policy.buffers()
        taken = {it.untyped_storage().data_ptr() for it in tensors}
        items = vars(self.holder).items()
        return {name: it for name, it in items if name not in self._ignored and is_data(it, taken)}


def is_data(value: Any, taken: Collection[int] = (), depth: int = 0) -> bool:
    """Return whether a value holds only numbers, text, arrays and the usual containers.

    A tensor does not count if `taken` has the address of its memory.
    """
    kind = type(value)
    if kind is np.ndarray:
        return not value.dtype.hasobject
    if kind is torch.Tensor:
        is_plain = value.is_cpu and value.layout is torch.strided and not value.requires_grad
        return is_plain and value.untyped_storage().data_ptr() not in taken
    if kind.__module__ in ("builtins", "collections") and depth < _DEEPEST:
        if isinstance(value, dict):
            return all(is_data(it, taken, depth + 1) for it in value.items())
        if isinstance(value, list | tuple | deque | set | frozenset):
            return all(is_data(it, taken, depth + 1) for it in value)
    return kind in IMMUTABLE or kind is RunningMeanStd


def _digest(value: Any) -> bytes:
    try:
        return hashlib.sha256(pickle.dumps(value, 5)).digest()
    except (pickle.PicklingError, AttributeError):  # A `defaultdict` may have a lambda.
        return hashlib.sha256(repr(value).encode()).digest()


def callbacks_in(given: Any) -> dict[tuple[str, int], Any]:
    """Return the callbacks in `learn`'s argument, by class and by how many of it came before."""
    found: dict[tuple[str, int], Any] = {}
    for callback in _walk(given, set()):
        name = type(callback).__name__
        found[name, sum(other == name for other, _ in found)] = callback
    return found


def _walk(value: Any, seen: set[int]) -> Iterator[Any]:
    for item in value if isinstance(value, list | tuple) else [value]:
        if isinstance(item, BaseCallback) and id(item) not in seen:
            seen.add(id(item))
            yield item
            for name, held in vars(item).items():
                if name != "parent":
                    yield from _walk(held, seen)
