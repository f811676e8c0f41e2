"""Computes an id for a policy and its task, which is the same in every run of one program.

Whatever can't be looked into makes the id unique, so that in doubt a file is not resumed.
"""

import gc
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from threading import Thread
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from stepwell._util.digests import Digester
from stepwell._util.generators import is_generator
from stepwell._util.module_values import is_own, names_used_by

_HANDLES = frozenset({"_abc", "_contextvars", "_io", "_queue", "_thread", "socket", "ssl"})
"""The modules whose objects that can't be pickled, such as locks, hold nothing of a policy."""

_before_running: dict[str, str] = {}
"""By the id that values had after an evaluation in this process, the one that they had before."""


@contextmanager
def identity(values: Any) -> Iterator[str]:
    """Yield an id for some values, which they keep even if they are changed within the context.

    A policy may have a memory or count its calls, and is then still the same in the next call.
    """
    found = digest_of(values)
    found = _before_running.get(found, found)
    try:
        yield found
    finally:
        _before_running[digest_of(values)] = found


def digest_of(values: Any) -> str:
    """Return 16 hex digits that change with some values, and with the user's code in them."""
    return _DigesterOfCode()(values).hex()[:16]


class _DigesterOfCode(Digester):
    """Digests values together with the user's functions and classes, and all that those refer to.

    That is what cloudpickle would store of a script's, without file names and line numbers.
    """

    def __init__(self) -> None:
        super().__init__()
        self._parts: dict[int, tuple[Any, Any]] = {}

    def __call__(self, value: Any) -> bytes:
        if id(value) not in self._parts and (parts := _parts_of(value)) is not None:
            self._parts[id(value)] = parts, value
        return super().__call__(self._parts.get(id(value), (value,))[0])

    def _digest(self, kind: type, value: Any) -> bytes:
        try:
            return super()._digest(kind, value)
        except Exception:
            return self(kind) if kind.__module__ in _HANDLES else secrets.token_bytes()


def _parts_of(value: Any) -> list[Any] | None:
    """Return what stands for a value, or `None` if its pickle does."""
    kind = type(value)
    if kind is FunctionType:
        parts = [value.__module__, value.__qualname__, value.__defaults__, value.__kwdefaults__]
        parts += [gc.get_referents(*value.__closure__ or ()), vars(value)]
        if _is_users(value.__globals__):
            parts += [value.__code__, _used(value.__globals__, names_used_by(value.__code__), ())]
        return parts
    if kind is CodeType:
        return [value.co_code, value.co_consts, value.co_names]
    if issubclass(kind, type):
        module = getattr(sys.modules.get(value.__module__), "__dict__", {})
        return [value.__qualname__, value.__bases__, _members(value)] if _is_users(module) else None
    if kind is ModuleType:
        return [_members(value)] if _is_users(vars(value)) else None
    if is_generator(value) or issubclass(kind, Thread):
        return [kind]  # The state of either differs from run to run.
    if kind.__name__ == "_lru_cache_wrapper":
        return [value.__wrapped__]
    # SB3's models also hold times, buffers and their training environments.
    if _is_sb3(kind, "base_class", "BaseAlgorithm"):
        return [kind, value.policy, getattr(value, "exploration_rate", None)]
    if _is_sb3(kind, "policies", "BasePolicy"):
        return [kind, str(value), value.state_dict(), value.action_space]
    if kind is not TextIOWrapper and (reduce := cloudpickle.Pickler.dispatch_table.get(kind)):
        return list(reduce(value))
    return None


def _is_users(namespace: dict[str, Any]) -> bool:
    is_imported = namespace.get("__spec__") and namespace.get("__name__") != "__main__"
    return not is_imported or is_own(namespace.get("__file__"))


def _is_sb3(kind: type, module: str, name: str) -> bool:
    return issubclass(
        kind, getattr(sys.modules.get(f"stable_baselines3.common.{module}"), name, ())
    )


def _members(owner: Any) -> dict[str, Any]:
    """Return the entries of a class or module, apart from Python's own records."""
    entries = vars(owner).items()
    return {name: it for name, it in entries if name[-2:] != "__" or type(it) is FunctionType}


def _used(namespace: dict[str, Any], names: set[str], within: tuple[Any, ...]) -> dict[str, Any]:
    """Return the values that have these names, in a namespace and in the user's modules in it."""
    used = {name: namespace[name] for name in sorted(names & namespace.keys())}
    for name, value in used.items():
        if value is sys and "argv" in names:
            used[name] = sys.argv[1:]
        elif type(value) is ModuleType and _is_users(vars(value)):
            used[name] = None if value in within else _used(vars(value), names, (*within, value))
    return used
