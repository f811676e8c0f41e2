"""Tells whether an object behaves as its library wrote it, and whether it has changed since."""

import operator
from collections.abc import Collection, Iterable
from typing import Any

from stable_baselines3.common.callbacks import ConvertCallback

from stepwell._training import kernels

_LIBRARIES = "stable_baselines3.", "sb3_contrib.", "torch."


class UnknownError(Exception):
    """Something is not on the list of what is known to be right. The message is for the log."""


def is_unchanged(method: Any, original: Any) -> bool:
    """Return whether a bound method is this function of a library's, which nobody has patched."""
    return getattr(method, "__func__", None) is original and is_of_library(original)


def is_of_library(function: Any) -> bool:
    # A decorator takes the name and module of what it wraps, but has globals of its own.
    home: str = getattr(function, "__globals__", {}).get("__name__", "")
    return home.startswith(_LIBRARIES)


def changed_method(value: object, base: type, names: Iterable[str]) -> str | None:
    """Return the first of these methods in which `value` differs from the library's `base`."""
    for name in names:
        if not is_unchanged(getattr(value, name), getattr(base, name)):
            return name
    return None


def require(value: object, base: type, *methods: str) -> None:
    """Raise `UnknownError` unless `value` is a `base` with the library's own `methods`."""
    if not isinstance(value, base):
        raise UnknownError(f"there is a {type(value).__name__} in place of a {base.__name__}")
    if name := changed_method(value, base, methods):
        raise UnknownError(f"{type(value).__name__} has its own {name}")


def is_silent(callback: Any) -> bool:
    """Return whether this is the callback that SB3 makes when it is given none."""
    return type(callback) is ConvertCallback and callback.callback is None


class Watch:
    """Notes what some dicts, classes and tensors hold, to tell quickly whether they still do."""

    def __init__(self) -> None:
        self._namespaces: list[Any] = []
        self._values: list[tuple[Any, ...]] = []
        self._classes: set[type] = {object}
        self._address_of: list[Any] = []
        self._addresses: list[int] = []

    def add(self, namespace: dict[Any, Any] | type, ignored: Collection[str] = ()) -> None:
        items = (vars(namespace) if isinstance(namespace, type) else namespace).items()
        self._namespaces.append(namespace)
        self._values.append(tuple([... if key in ignored else value for key, value in items]))

    def add_object(self, value: object, ignored: Collection[str] = ()) -> None:
        """Watch an object's attributes, and the methods of its classes."""
        self.add(vars(value), ignored)
        for kind in set(type(value).__mro__) - self._classes:
            self._classes.add(kind)
            self.add(kind)

    def add_tensor(self, tensor: Any) -> None:
        """Watch where a tensor's memory is. What it holds may change."""
        self._address_of.append(tensor.data_ptr)
        self._addresses.append(tensor.data_ptr())

    def holds(self) -> bool:
        return kernels.still_hold(self._namespaces, self._values) and self.tensors_hold()

    def tensors_hold(self) -> bool:
        return list(map(operator.call, self._address_of)) == self._addresses
