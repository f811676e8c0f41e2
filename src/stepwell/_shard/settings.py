"""Remembers `set_attr` and `broadcast`, so that new instances can be brought up to date."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Literal

from stepwell._shard.messages import Parcel

MAX_CALLS_PER_NAME = 128


@dataclass(frozen=True)
class Setting:
    method: Literal["set_attr", "call"]
    name: str
    payload: Parcel
    """The value, or a call's `(args, kwargs)`."""
    topic: Hashable = None
    """Tells apart calls of one method that set different things."""


class Settings:
    """One environment's settings, oldest first. A new one replaces the last of its topic."""

    def __init__(self) -> None:
        self._latest: dict[tuple[str, str, Hashable], Setting] = {}

    def __iter__(self) -> Iterator[Setting]:
        return iter(self._latest.values())

    def add(self, setting: Setting) -> None:
        key = (setting.method, setting.name, setting.topic)
        self._latest.pop(key, None)
        self._latest[key] = setting
        if len(self._latest) > MAX_CALLS_PER_NAME:
            namesakes = [other for other in self._latest if other[:2] == key[:2]]
            if len(namesakes) > MAX_CALLS_PER_NAME:
                del self._latest[namesakes[0]]
