"""Notices a change to the state that a process's environments share through modules and classes."""

import sys
from collections.abc import Iterable, Iterator
from time import perf_counter
from types import FunctionType, ModuleType
from typing import Any

from stepwell._util.digests import Digester
from stepwell._util.module_values import (
    attributes_of,
    namespace_of,
    values_of,
    watched_namespaces,
)
from stepwell._worker.envs.sharing.reach import script_names

_HELD = "an object that their factories hold"
_SLOW_SECONDS = 0.002
_MADE_BY_IMPORTS = ModuleType, FunctionType, type


class ModuleWatch:
    """Compares the user's modules, and those of the environments' layers, with the last look.

    Where the `factories` are inherited, so is all the script's data, which may be large. Then only
    the part counts that a fresh worker could have got: what its classes and the factories name.
    """

    def __init__(self, factories: list[Any]) -> None:
        classes = [it for it in _script().values() if issubclass(type(it), type)]
        self._named = script_names(factories + classes) if factories else None
        self._held: dict[str, Any] = {}
        self._classes: dict[type, None] = {}
        self._digests: dict[str, dict[str, bytes]] = {}
        self._slow: set[str] = set()
        self._of_factory: set[Any] = set()
        self._reached: set[Any] = set()
        """The modules that anything watched takes code from."""

    def follow(self, factory: Any) -> None:
        """Watch the modules that a factory refers to, even those that a test runner has loaded."""
        (digest := Digester(_own_names(), reads_arrays=False))(factory)
        self._of_factory, self._reached = digest.modules, self._reached | digest.modules

    def hold(self, values: Iterable[Any]) -> None:
        """Watch these objects of the factories' too."""
        for value in values:
            owner = f"held {id(value)}"
            if owner not in self._held and not issubclass(type(value), _MADE_BY_IMPORTS):
                self._held[owner] = value
                self._digests[owner] = {_HELD: Digester(_own_names())(value)}

    def add(self, layers: Iterable[Any]) -> None:
        """Watch the classes of these layers, and the modules that define them."""
        for layer in layers:
            self._classes |= dict.fromkeys(type(layer).__mro__)

    def change(self, is_thorough: bool) -> str | None:
        """Return the name of a value that has changed since it was last seen, if there is one.

        A look that is not thorough reads only the modules of the factory and the layers, and
        there leaves the values that are slow to read.
        """
        digest, changed = Digester(_own_names()), []
        for owner, values in self._owners(is_thorough):
            before, now = self._digests.get(owner), {}
            for name, value in values:
                if before and not is_thorough and name in self._slow and name in before:
                    now[name] = before[name]
                    continue
                start = perf_counter()
                now[name] = digest(value)
                if perf_counter() - start > _SLOW_SECONDS:
                    self._slow.add(name)
                if before is None or before.get(name) == now[name]:
                    continue
                if name in before or not issubclass(type(value), _MADE_BY_IMPORTS):
                    changed.append(name)
            changed += sorted((before or now).keys() - now.keys())
            self._digests[owner] = now
        self._reached |= digest.modules
        return changed[0] if changed else None

    def _owners(self, is_thorough: bool) -> Iterator[tuple[str, Iterator[tuple[str, Any]]]]:
        """Yield a name for each namespace that is watched, and its values."""
        namespaces = {
            name: it
            for it in watched_namespaces()
            # pytest loads every test module, and nothing imports those in the course of a step.
            if (name := str(it.get("__name__"))) in self._reached or not _is_test_module(it)
            if is_thorough or name in self._of_factory
        }
        for kind in self._classes:
            name, module = kind.__module__, sys.modules.get(kind.__module__)
            if name.partition(".")[0] in sys.stdlib_module_names and name not in namespaces:
                continue
            own = namespace_of(module) if module else {}
            namespaces[name] = own
            if own.get(kind.__qualname__) is not kind:
                # It was defined in a function, or came by value with the globals that it uses.
                label = f"{name}.{kind.__qualname__}"
                yield f"class {id(kind)}", attributes_of(label, vars(kind))
                methods = (it for it in vars(kind).values() if type(it) is FunctionType)
                if brought := [it.__globals__ for it in methods if it.__globals__ is not own]:
                    namespaces[f"globals of {id(kind)}"] = brought[0]
        for name, namespace in namespaces.items():
            if namespace is _script() and self._named is not None:
                namespace = {
                    key: it
                    for key, it in namespace.items()
                    if key in self._named or key == "__name__" or issubclass(type(it), type)
                }
            yield name, values_of(namespace)
        for owner, value in self._held.items() if is_thorough else ():
            yield owner, iter([(_HELD, value)])


def _script() -> dict[str, Any]:
    return namespace_of(sys.modules["__main__"])


def _own_names() -> set[str]:
    return {str(it.get("__name__")) for it in watched_namespaces()}


def _is_test_module(namespace: dict[str, Any]) -> bool:
    return type(namespace.get("__loader__")).__module__.startswith("_pytest.")
