"""Remembers the arrays, collections and objects that an instance's attributes were built with.

One that the environment has changed in place must be filled in place, since something else may
refer to it. One that the environment has replaced must be left alone: the factory may give it to
every instance.
"""

import pickle
import weakref
from typing import Any

from stepwell._envs.carry.values import CannotCarryError, fill, flatten

_of_live_instances: "weakref.WeakSet[Originals]" = weakref.WeakSet()


class Originals:
    """Copies and fills the attributes of one instance that the option `carry` names."""

    def __init__(self, env_id: int) -> None:
        self._env_id = env_id
        self._by_label: dict[str, dict[int, Any]] = {}

    def flatten(self, label: str, value: Any) -> Any:
        """Return a copy of an attribute, which says what in it has been replaced."""
        originals = self._by_label.get(label)
        if originals is not None:
            return flatten(value, lambda part: id(part) in originals)
        _of_live_instances.add(self)
        seen = self._by_label[label] = {}
        return flatten(value, lambda part: seen.setdefault(id(part), part) is part)

    def fill(self, label: str, current: Any, flat: Any) -> Any:
        """Return the attribute's new value, or raise if another environment's would change too."""
        if label not in self._by_label:
            self.flatten(label, current)
        if not self._by_label[label]:  # A number or a string, which nothing can share.
            return fill(current, flat, in_place=True)
        others = [
            it._by_label.get(label, ()) for it in _of_live_instances if it._env_id != self._env_id
        ]
        shared = [
            it for key, it in self._by_label[label].items() if any(key in own for own in others)
        ]
        before = flatten(shared)
        filled = fill(current, flat, in_place=True)
        if shared and pickle.dumps(flatten(shared)) != pickle.dumps(before):
            fill(shared, before, in_place=True)
            raise CannotCarryError("is shared with another environment; give each its own")
        return filled

    def release(self) -> None:
        self._by_label.clear()
