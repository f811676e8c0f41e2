"""Remembers an environment's settings, so that new instances can be brought up to date."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Literal

from stepwell._shard.messages import Loose, Parcel

MAX_CALLS_PER_NAME = 128


@dataclass(frozen=True)
class Setting:
    method: Literal["set_attr", "call", "reset_options"]
    name: str
    payload: Parcel
    """The value, a call's `(args, kwargs)`, or the options."""
    topic: Hashable = None
    """Tells apart calls of one method that set different things."""


_NOTHING = Loose(None)


def reset_options_setting(options: Parcel | None) -> Setting:
    return Setting("reset_options", "", options or _NOTHING)


class Settings:
    """One environment's settings, oldest first. A new one replaces the last of its topic."""

    def __init__(self) -> None:
        self._latest: dict[tuple[str, str, Hashable], Setting] = {}
        self.reset_options: Parcel | None = None

    def __iter__(self) -> Iterator[Setting]:
        """Those that an instance must be given."""
        return iter(self._latest.values())

    def add(self, setting: Setting) -> None:
        if setting.method == "reset_options":
            self.reset_options = None if setting.payload == _NOTHING else setting.payload
            return
        key = (setting.method, setting.name, setting.topic)
        self._latest.pop(key, None)
        self._latest[key] = setting
        if len(self._latest) > MAX_CALLS_PER_NAME:
            namesakes = [other for other in self._latest if other[:2] == key[:2]]
            if len(namesakes) > MAX_CALLS_PER_NAME:
                del self._latest[namesakes[0]]
