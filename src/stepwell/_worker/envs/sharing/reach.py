"""Finds the objects, and the script's globals, that some objects can reach."""

import gc
import logging
import sys
from collections.abc import Callable
from types import FrameType, FunctionType, ModuleType
from typing import Any

from stepwell._util.module_values import names_used_by

_NOT_SEARCHED = ModuleType, type, FrameType, logging.Logger
_MOST_ITEMS = 1000


def held_by(roots: list[Any], is_wanted: Callable[[Any], bool], depth: int = 4) -> list[Any]:
    """Return the wanted objects among `roots` and what they hold, short of modules and classes."""
    seen: set[int] = set()
    found: list[Any] = []
    for _ in range(depth):
        level = {id(it): it for it in roots if gc.is_tracked(it) and id(it) not in seen}
        seen.update(level)
        found += filter(is_wanted, level.values())
        roots = gc.get_referents(*filter(_is_searched, level.values()))
    return found


def _is_searched(value: Any) -> bool:
    if type(value) is dict and ("__spec__" in value or value is sys.modules):
        return False  # The globals of a function.
    if type(value) in (list, tuple, dict, set):
        return len(value) <= _MOST_ITEMS
    return not issubclass(type(value), _NOT_SEARCHED)


def script_names(roots: list[Any]) -> set[str]:
    """Return the names that the script's code within `roots` uses, as a pickle of it would."""
    script = vars(sys.modules["__main__"])
    names: set[str] = set()
    classes: set[int] = set()

    def is_code(value: Any) -> bool:
        if type(value) is FunctionType:
            return value.__globals__ is script
        return str(_class_of(value).__module__) == "__main__"

    while roots:
        found, roots = held_by(roots, is_code, 8), []
        for each in found:
            if type(each) is FunctionType:
                new = names_used_by(each.__code__) - names
                names |= new
                roots += [script[name] for name in new & script.keys()]
            elif id(kind := _class_of(each)) not in classes:
                classes.add(id(kind))
                roots += *kind.__bases__, *vars(kind).values()
    return names


def _class_of(value: Any) -> Any:
    return value if issubclass(type(value), type) else type(value)
