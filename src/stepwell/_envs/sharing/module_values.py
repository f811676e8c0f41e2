"""Reads the plain data in the user's own modules, in a form that can be compared and shown."""

import argparse
import dataclasses
import enum
import logging
import os
import pathlib
import sys
import sysconfig
import zlib
from collections.abc import Collection, Iterator, Mapping
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from stepwell._envs.sharing.digests import Digester

Path: TypeAlias = tuple[str, ...]
"""The parts of an expression, such as `("cfg", ".PHYSICS", "['g']")`."""
Values: TypeAlias = dict[Path, str]
"""Each value as text, or as one of the four texts below."""

ABSENT, OPAQUE, MAPPING, NAMESPACE = "absent", "an object", "a dict", "a namespace"

_REFERENCE = "<defined as "
_MOST_ITEMS, _DEEPEST, _LONGEST_TEXT = 256, 6, 80
_SCALARS = (type(None), int, float, complex, str, bytes, range, np.generic, pathlib.PurePath)
_MOST_KEYS = 64
_SCRIPTS = "__main__", "__mp_main__"
_NOT_OWN = tuple(
    os.path.join(folder, "")
    for folder in (sysconfig.get_path("stdlib"), str(pathlib.Path(__file__).parents[2]))
)


def is_own(file: Any) -> bool:
    """Return whether a module's file is the user's, and no installed package's or Python's."""
    if not (isinstance(file, str) and file.endswith(".py")) or file.startswith(_NOT_OWN):
        return False
    return "site-packages" not in file and "dist-packages" not in file


def own_modules() -> list[ModuleType]:
    """Return the user's own modules, apart from the script."""
    return [
        module
        for name, module in list(sys.modules.items())
        if issubclass(type(module), ModuleType) and name not in _SCRIPTS
        if is_own(namespace_of(module).get("__file__"))
    ]


def namespace_of(module: ModuleType) -> dict[str, Any]:
    namespace: dict[str, Any] = object.__getattribute__(module, "__dict__")  # Loads no lazy module.
    return namespace


def digests(module: ModuleType) -> dict[str, bytes]:
    """Return a digest of each value of a module and of its classes, by names like `cfg.G`."""
    digest = Digester()
    return {name: digest(value) for name, value in values_of(namespace_of(module))}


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


def read(module: ModuleType) -> Values:
    """Return the public values of a module and of its classes."""
    return Reader().read(namespace_of(module))


def is_reference(text: str) -> bool:
    """Return whether a value is a function or a class, which is known by its name."""
    return text.startswith(_REFERENCE)


def counts_up(before: str | None, after: str | None) -> bool:
    """Return whether both values are whole numbers, of which the second is the larger."""
    return bool(before and after and (before + after).isdecimal() and int(before) < int(after))


@dataclasses.dataclass(frozen=True)
class Reader:
    """Reads a module's values as text, going into dicts, dataclasses and its own classes.

    It goes by `type(value)` throughout, since `isinstance` can run a lazy object's code.
    """

    private: bool = False
    """Whether names that begin with an underscore are read too."""

    def read(self, namespace: Mapping[str, Any]) -> Values:
        """Return the text of each value in a module's namespace, by its path."""
        return {path: text for path, text, _ in self.walk(namespace)}

    def walk(self, namespace: Mapping[str, Any]) -> Iterator[tuple[Path, str, Any]]:
        """Yield the path, text and object of each value in a module's namespace."""
        return self._attributes((str(namespace.get("__name__")),), namespace)

    def _attributes(self, path: Path, owner: Mapping[str, Any]) -> Iterator[tuple[Path, str, Any]]:
        hidden = "__" if self.private else "_"
        for name, value in list(owner.items()):
            if isinstance(name, str) and not name.startswith(hidden):
                yield from self._value((*path, f".{name}"), value)

    def _value(self, path: Path, value: Any) -> Iterator[tuple[Path, str, Any]]:
        kind, has_room = type(value), len(path) < _DEEPEST
        if issubclass(kind, dict) and has_room and dict.__len__(value) <= _MOST_ITEMS:
            yield path, MAPPING, value
            for key, item in list(dict.items(value)):
                if label := _text(key):
                    yield from self._value((*path, f"[{label}]"), item)
        elif kind in (SimpleNamespace, argparse.Namespace) and has_room:
            yield path, NAMESPACE, value
            yield from self._attributes(path, vars(value))
        elif dataclasses.is_dataclass(kind) and has_room:
            yield path, NAMESPACE, value
            fields = {it.name: getattr(value, it.name, None) for it in dataclasses.fields(kind)}
            yield from self._attributes(path, fields)
        else:
            yield path, _shortened(_text(value) or OPAQUE), value
            is_class = issubclass(kind, type) and not issubclass(kind, enum.EnumType)
            if is_class and has_room and value.__module__ == path[0]:
                yield from self._attributes(path, vars(value))


def _text(value: Any, depth: int = 0) -> str | None:
    """Return the text of a value that is compared as a whole, or `None` if it is not plain."""
    kind = type(value)
    if issubclass(kind, enum.Enum):
        return f"{kind.__name__}.{value.name}"
    if issubclass(kind, int) and value.bit_length() > 1024:
        return hex(value)  # Python refuses to print the longest in decimal.
    if issubclass(kind, _SCALARS):
        return repr(value)
    if kind is FunctionType or issubclass(kind, type):
        return f"{_REFERENCE}{value.__module__}.{value.__qualname__}>"
    if kind is np.ndarray and value.size <= _MOST_ITEMS and not value.dtype.hasobject:
        return f"array({value.tolist()})"
    if issubclass(kind, list | tuple | set | frozenset | dict) and depth < _DEEPEST:
        return _collection_text(value, depth + 1) if len(value) <= _MOST_ITEMS else None
    return None


def _collection_text(value: Collection[Any], depth: int) -> str | None:
    items: list[Any] = []
    for item in list(value.items() if isinstance(value, dict) else value):
        if (text := _text(item, depth)) is None:
            return None
        items.append(text)
    if isinstance(value, list | tuple):
        return f"[{', '.join(items)}]" if isinstance(value, list) else f"({', '.join(items)})"
    return f"{{{', '.join(sorted(items))}}}"


def _shortened(text: str) -> str:
    """Cut a long text short, and add a checksum so that different texts still differ."""
    if len(text) <= _LONGEST_TEXT:
        return text
    return f"{text[:_LONGEST_TEXT]}... ({zlib.crc32(text.encode(errors='replace')):08x})"
