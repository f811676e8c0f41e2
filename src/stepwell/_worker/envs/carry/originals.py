"""Copies and fills the attributes that the option `carry` names, and keeps their parts apart.

A part is an array, a collection or an object. The copy of each has its class and a key: the place
where the instance was built with it, such as `Maze.levels[1]`, or else a number. So a part is only
ever filled into its own counterpart, and what was one object in two places is one again.
"""

import enum
import sys
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any

from stepwell._util.module_values import all_classes
from stepwell._worker.envs.carry import values
from stepwell._worker.envs.carry.known import library_of, named_layers
from stepwell._worker.envs.carry.values import CannotCarryError, attributes, is_plain_object

_MOST_ITEMS = 100_000
_DEEPEST = 20

_of_live_instances: "weakref.WeakSet[Originals]" = weakref.WeakSet()


class Originals:
    """Knows the parts that one instance was built with.

    Attributes:
        refuses_shared: Whether to raise where filling would change another environment too.
            Otherwise such a part is left as it is, since it has outlived the instance.
    """

    def __init__(self, env_id: int) -> None:
        self.refuses_shared = False
        self._env_id = env_id
        self._built: dict[str, Any] = {}
        self._places: dict[int, str] = {}
        self._numbers: dict[int, tuple[int, Any]] = {}
        self._filled: dict[str | int, Any] = {}

    def begin(self, env: Any, names: tuple[str, ...]) -> None:
        """Start one taking or putting. The first must come before the instance is changed."""
        self._numbers, self._filled = {}, {}
        if names and self not in _of_live_instances:
            self._built = {
                place: value
                for place, value in contents(env, names)
                if values.is_part(value) and not isinstance(value, enum.Enum | tuple)
            }
            self._places = {id(part): place for place, part in self._built.items()}
            _of_live_instances.add(self)

    def flatten(self, value: Any) -> Any:
        """Return a copy of an attribute, with the key and class of each part."""
        return values.flatten(value, self._tag)

    def fill(self, current: Any, flat: Any) -> Any:
        """Return the value that `flat` is a copy of."""
        if type(flat) is tuple and flat[0] == "object":
            # Format 2 has no keys. If the value is another original, it must overwrite none.
            for part in [current, *self._built.values()]:
                if type(part) is type(current) and _is_copy_of(part, flat):
                    return part
        return values.fill(current, flat, in_place=True, fill_part=self._fill_part)

    def release(self) -> None:
        _of_live_instances.discard(self)
        self._built, self._places, self._numbers, self._filled = {}, {}, {}, {}

    def _tag(self, part: Any, content: Any) -> Any:
        kind = type(part)
        key: str | int | None = self._places.get(id(part))
        if key is None:
            if hasattr(kind, "__del__"):
                raise CannotCarryError(f"holds a new {kind.__qualname__}, which has a __del__")
            key = self._numbers.setdefault(id(part), (len(self._numbers), part))[0]
        return "part", [key, kind.__module__, kind.__qualname__, content]

    def _fill_part(self, current: Any, key: str | int, module: str, name: str, flat: Any) -> Any:
        if key in self._filled:
            return self._filled[key]
        part = self._built.get(key) if isinstance(key, str) else None
        if type(part).__qualname__ != name:
            part = values.blank(flat, current, lambda: self._class_named(module, name))
        elif any(id(part) in it._places for it in _of_live_instances if it._env_id != self._env_id):
            if self.refuses_shared and not values.same(self.flatten(part)[1][3], flat):
                raise CannotCarryError("is shared with another environment; give each its own")
            return part
        if not isinstance(part, enum.Enum):
            if is_plain_object(part):
                for gone in attributes(part).keys() - flat[1].keys():
                    if not gone.startswith("__"):
                        object.__delattr__(part, gone)
            part = values.fill(part, flat, in_place=True, fill_part=self._fill_part)
        self._filled[key] = part
        return part

    def _class_named(self, module: str, name: str) -> type:
        """Find a class among those that exist. Nothing is imported, as a file may have named it."""
        for kind in [*map(type, self._built.values()), *all_classes().values()]:
            is_it = kind.__qualname__ == name and kind.__module__ == module
            if is_it and not hasattr(kind, "__del__"):
                return kind
        raise CannotCarryError(
            f"holds a {module}.{name}, and no such class exists once the environment is built; "
            "define or import it at the top of the environment's module"
        )


def contents(env: Any, last: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yield what an environment's layers hold, at any depth, with the first place of each.

    That includes their classes' attributes, and the collections and objects that their modules
    define. The attributes named in `last` come last, and whole. Of the others, a collection is not
    entered if that would make more than `_MOST_ITEMS` in all.
    """
    layers = list(named_layers(env))
    seen, room = {id(layer) for _, layer in layers}, _MOST_ITEMS
    roots = [
        (name in last, f"{title}.{name}", value, 0)
        for title, layer in layers
        for own in [*map(vars, type(layer).__mro__[::-1]), attributes(layer)]
        for name, value in list(own.items())
        if not (name.startswith("__") or hasattr(type(value), "__get__"))
    ]
    roots += [
        (False, f"{module}:{name}", value, 0)
        for module in [type(it).__module__ for _, it in layers if not library_of(type(it))]
        for name, value in list(getattr(sys.modules.get(module), "__dict__", {}).items())
        if not name.startswith("__")
        and (type(value) in (list, tuple, dict) or type(value).__module__ == module)
    ]
    stack = sorted(roots, key=lambda root: root[0])[::-1]
    while stack:
        is_whole, place, value, depth = stack.pop()
        if id(value) not in seen:
            yield place, value
            items = attributes(value) if is_plain_object(value) else value
            if issubclass(type(items), dict | list | tuple | deque):
                seen.add(id(value))
                if depth < _DEEPEST and (is_whole or len(items) <= room):
                    room -= len(items)
                    pairs = list(items.items() if isinstance(items, dict) else enumerate(items))
                    stack += [(is_whole, f"{place}[{k!r}]", it, depth + 1) for k, it in pairs[::-1]]
            elif values.is_part(value):
                seen.add(id(value))


def _is_copy_of(value: Any, flat: Any) -> bool:
    try:
        return values.same(values.flatten(value), flat)
    except CannotCarryError:
        return False
