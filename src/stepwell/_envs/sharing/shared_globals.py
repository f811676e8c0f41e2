"""Detects environments that keep state in a module or a class, which their whole worker shares."""

from collections.abc import Iterable, Iterator
from itertools import chain
from types import FunctionType
from typing import Any

from stepwell._envs.sharing import module_values
from stepwell._envs.sharing.module_values import ABSENT, MAPPING, OPAQUE, Path, Values

_READER = module_values.Reader(private=True)


class SharedGlobals:
    """Compares the plain data of the user's own modules with what it was at the last look."""

    def __init__(self) -> None:
        self._script_classes: dict[str, type] = {}
        self._values: Values = {}
        self._constructions = 0

    def after_construction(self, layers: Iterable[Any]) -> str | None:
        """Describe a value that the second constructor overwrote, unless it counts instances."""
        self._constructions += 1
        for kind in chain.from_iterable(type(layer).__mro__ for layer in layers):
            if kind.__module__ == "__main__":
                self._script_classes[kind.__name__] = kind
        if self._constructions > 2:
            return None
        first = self._values
        changes = self._look(())
        return _describe([it for it in changes if it[0] in first and not _counts(*it[1:])])

    def start_again(self) -> None:
        """Take the present values as those to compare with."""
        self._look(())

    def change(self, results: Iterable[Any]) -> str | None:
        """Describe a value that has changed since the last look, if there is one.

        A global that is among `results` is ignored: results are copied, so environments may reuse
        them.
        """
        return _describe(self._look(results))

    def _look(self, results: Iterable[Any]) -> list[tuple[Path, str, str]]:
        """Read the values again, and return the path, old text and new text of each change."""
        before, now, buffers = self._values, {}, set()
        returned = {id(each) for each in results if hasattr(each, "__setitem__")}
        for path, text, value in chain.from_iterable(map(_READER.walk, self._namespaces())):
            if id(value) in returned or path[:-1] in buffers:
                buffers.add(path)
            else:
                now[path] = text
        self._values = now
        modules = {path[0] for path in before}
        return [
            (path, before.get(path, ABSENT), text)
            for path, text in now.items()
            if before.get(path, ABSENT) != text
            and path[0] in modules
            and _is_state(path, before, now)
        ]

    def _namespaces(self) -> Iterator[dict[str, Any]]:
        yield from map(module_values.namespace_of, module_values.own_modules())
        # The script's classes came by value, and their methods brought the globals that they use.
        script: dict[str, Any] = {"__name__": "__main__", **self._script_classes}
        for kind in self._script_classes.values():
            for member in vars(kind).values():
                if type(member) is FunctionType and member.__module__ == "__main__":
                    script = member.__globals__ | script
        yield script


def _is_state(path: Path, before: Values, now: Values) -> bool:
    """Return whether a changed value is state, and not the work of a cache or a lazy import.

    Those add keys to a dict, and build objects.
    """
    if now[path] in (OPAQUE, MAPPING) or module_values.is_reference(now[path]):
        return False
    return path in before or len(path) == 2 or module_values.is_reference(before.get(path[:-1], ""))


def _counts(first: str, second: str) -> bool:
    """Return whether two constructors left what a count or a list of instances would hold."""
    if module_values.counts_up(first, second):
        return first != "0" and int(second) == int(first) + 1
    return second.startswith(f"{first[:-1]}, ")


def _describe(changes: list[tuple[Path, str, str]]) -> str | None:
    if not changes:
        return None
    path, before, after = changes[0]
    return f"change the global {''.join(path)} (from {before} to {after})"
