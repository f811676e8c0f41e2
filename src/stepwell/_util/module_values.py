"""Finds the user's own modules, the values at their top level, and all classes."""

import logging
import os
import pathlib
import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from types import CodeType, ModuleType
from typing import Any

_MOST_KEYS = 64
_SCRIPTS = "__main__", "__mp_main__"
_PACKAGE = pathlib.Path(__file__).parents[1]
_NOT_OWN = tuple(
    os.path.join(folder, "")
    for folder in (sysconfig.get_path("stdlib"), _PACKAGE, _PACKAGE.with_name("_stepwell_run"))
)

_last_search: tuple[int, list[Any], list[ModuleType]] = 0, [None], []
"""How many modules there were, the name of the newest, and those that were the user's."""


def is_own(file: Any) -> bool:
    """Return whether a module's file is the user's, and no installed package's or Python's."""
    if not (isinstance(file, str) and file.endswith(".py")) or file.startswith(_NOT_OWN):
        return False
    if "site-packages" in file or "dist-packages" in file:
        return False
    # A module's name does not tell its import root, since packages load some under other names.
    root, inner = os.path.split(file)
    while True:
        with suppress(OSError):
            if inner in _installed_in(root, os.stat(root).st_mtime_ns):
                return False
        root, folder = os.path.split(root)
        if not folder:
            return True
        inner = f"{folder}/{inner}"


@lru_cache(1024)
def _installed_in(root: str, changed_at: int) -> frozenset[str]:
    """Return the Python files that an installer, such as `pip --target`, has put in a folder.

    `changed_at` only keeps the cache from hiding a later installation.
    """
    files: list[str] = []
    for name in os.listdir(root):
        if name.endswith(".dist-info"):
            with suppress(OSError):
                record = pathlib.Path(root, name, "RECORD").read_text("utf-8", "replace")
                files += re.findall(r"(?m)^([^,\n]*\.py),", record)
    return frozenset(files)


def own_modules() -> list[ModuleType]:
    """Return the user's own modules, apart from the script.

    Only the modules since the last search are read. To touch all would copy 10 MB after a fork.
    """
    global _last_search
    count, last, own = _last_search
    newest = list(islice(reversed(sys.modules.items()), max(len(sys.modules) - count + 1, 0)))
    if newest[-1:] == last and all(sys.modules.get(it.__name__) is it for it in own):
        _last_search = count + len(newest) - 1, newest[:1], own + _own_among(newest[-2::-1])
    else:
        loaded = list(sys.modules.items())
        _last_search = len(loaded), loaded[-1:], _own_among(loaded)
    return _last_search[2].copy()


def watched_namespaces() -> list[dict[str, Any]]:
    """Return the namespaces of the user's own modules, and that of the script."""
    return list(map(namespace_of, [*own_modules(), sys.modules["__main__"]]))


def _own_among(loaded: list[tuple[str, Any]]) -> list[ModuleType]:
    return [
        module
        for name, module in loaded
        if issubclass(type(module), ModuleType) and name not in _SCRIPTS
        if is_own(namespace_of(module).get("__file__"))
    ]


def namespace_of(module: ModuleType) -> dict[str, Any]:
    """Return a module's globals, without making a lazy module load itself."""
    namespace: dict[str, Any] = object.__getattribute__(module, "__dict__")
    return namespace


def values_of(namespace: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the name and value of all in a module's namespace, and in the classes it defines.

    A small dict counts as an empty one, and its items as values of their own.
    """
    module = namespace.get("__name__")
    for name, value in attributes_of(str(module), namespace):
        yield name, value
        if issubclass(type(value), type) and vars(value).get("__module__") == module:
            yield from attributes_of(name, vars(value))


def attributes_of(owner: str, namespace: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the names and values in one namespace, but for loggers and Python's own entries."""
    for name, value in list(namespace.items()):
        kind = type(value)
        if type(name) is not str or name[:2] == "__" == name[-2:] or kind is logging.Logger:
            continue
        if kind is dict and len(value) <= _MOST_KEYS and {str}.issuperset(map(type, value)):
            yield f"{owner}.{name}", {}
            for key, item in list(value.items()):
                # Gymnasium's vector envs write this one into their first environment's class.
                if (name, key) != ("metadata", "autoreset_mode"):
                    yield f"{owner}.{name}[{key!r}]", item
        else:
            yield f"{owner}.{name}", value


def names_used_by(code: CodeType) -> set[str]:
    """Return the names of globals and attributes in some code, and in the code nested in it."""
    inner = [names_used_by(each) for each in code.co_consts if type(each) is CodeType]
    return set(code.co_names).union(*inner)


def all_classes() -> dict[int, type]:
    """Return every class by its id. Of several with one name and base, the latest comes first."""
    found: dict[int, type] = {}
    unseen: list[type] = [object]
    while unseen:
        if id(kind := unseen.pop()) not in found:
            found[id(kind)] = kind
            unseen += type.__subclasses__(kind)
    return found
