"""Gives workers the caller's warning filters, without importing the categories that they name."""

import builtins
import warnings
from functools import cache
from typing import Any, TypeAlias

Filter: TypeAlias = tuple[str, Any, tuple[tuple[str, str], ...], Any, int]
"""An entry of `warnings.filters`, with the module and name of each category in their place."""


def capture() -> list[Filter]:
    """Return this process's warning filters, with their categories given by name."""
    return list(map(_by_name, _current()))


def apply(filters: list[Filter]) -> None:
    """Put the caller's filters in its order, behind any that only this process has added.

    Repeat after imports, since a module puts its own filters first, and the caller's script came
    after that.
    """
    ours = [entry for entry in _current() if _by_name(entry) not in filters]
    theirs = [(action, text, _categories(names), *rest) for action, text, names, *rest in filters]
    if _current() != ours + theirs:
        warnings.resetwarnings()
        _current().extend(ours + theirs)


def _current() -> Any:
    """Return the list of filters that is in force, not a copy of it."""
    # From Python 3.14 on, `catch_warnings` may keep its filters in a context variable.
    return getattr(warnings, "_get_filters", lambda: warnings.filters)()


def _by_name(entry: Any) -> Filter:
    action, text, category, module, line = entry
    categories = category if isinstance(category, tuple) else (category,)
    return action, text, tuple(map(_name, categories)), module, line


def _categories(names: tuple[tuple[str, str], ...]) -> Any:
    return _category(*names[0]) if len(names) == 1 else tuple(_category(*it) for it in names)


def _name(category: type) -> tuple[str, str]:
    return category.__module__, category.__qualname__


class _MatchesByName(type):
    """The metaclass of a stand-in category, which matches any class of the same module and name."""

    def __subclasscheck__(cls, other: type) -> bool:
        return _name(cls) in map(_name, other.__mro__)


@cache
def _category(module: str, name: str) -> Any:
    """Return a built-in warning category, or a stand-in for any other."""
    if module == "builtins" and hasattr(builtins, name):
        return getattr(builtins, name)
    return _MatchesByName(name, (Warning,), {"__module__": module, "__qualname__": name})
