"""Remembers an environment's settings, so that new instances can be brought up to date."""

import pickle
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from stepwell._protocol.payloads import ByReference, Payload
from stepwell._protocol.sizes import size_of

MAX_CALLS_PER_NAME = 128
_BYTES_OF_AN_EMPTY_SETTING = 128


@dataclass(frozen=True)
class Setting:
    """Describes one change to an environment, which its later instances must get too."""

    method: Literal["set_attr", "call", "reset_options"]
    name: str
    payload: Payload
    """The value, a call's `(args, kwargs)`, or the options."""
    topic: Hashable = None
    """Tells apart calls of one method that set different things."""

    @cached_property
    def size(self) -> int:
        """About how many bytes it takes to keep."""
        return _BYTES_OF_AN_EMPTY_SETTING + size_of(self.payload)


_NOTHING = ByReference(None)


def call_arguments(name: str, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> Any:
    """Return a method call's `(args, kwargs)`, and refuse the methods that the pool must run."""
    if name in ("step", "reset", "close"):
        raise ValueError(f"calling {name!r} by name would bypass the pool; use its {name}()")
    if not isinstance(args, Iterable):
        raise TypeError(f"args must be a tuple of the arguments of {name}, such as ({args!r},)")
    return tuple(args), dict(kwargs or {})


def call_setting(
    name: str, args: Sequence[Any], kwargs: Mapping[str, Any] | None, wrap: Callable[[Any], Payload]
) -> Setting:
    """Return the setting that calls a method. `wrap` makes a payload of its arguments."""
    arguments = call_arguments(name, args, kwargs)
    return Setting("call", name, wrap(arguments), _topic(*arguments))


def reset_options_setting(options: Payload | None) -> Setting:
    """Return the setting that gives later resets these options. `None` clears them."""
    return Setting("reset_options", "", options or _NOTHING)


class Settings:
    """Holds one environment's settings, oldest first. A new one replaces the last of its topic."""

    def __init__(self) -> None:
        self._latest: dict[tuple[str, str, Hashable], Setting] = {}
        self._recent: set[tuple[str, str, Hashable]] = set()
        self.reset_options: Payload | None = None

    def __iter__(self) -> Iterator[Setting]:
        """Iterate over the settings that an instance must be given, which omit reset options."""
        return iter(self._latest.values())

    def __copy__(self) -> "Settings":
        duplicate = Settings()
        duplicate._latest, duplicate.reset_options = dict(self._latest), self.reset_options
        duplicate._recent = set(self._recent)
        return duplicate

    def mark(self) -> None:
        """Note that carried state has been taken, which holds the effects of all these settings."""
        self._recent.clear()

    def around_mark(self) -> tuple[list[Setting], list[Setting]]:
        """Return the settings from before the last `mark`, and those from after it."""
        each = list(self)
        older = len(each) - len(self._recent)
        return each[:older], each[older:]

    def add(self, setting: Setting) -> bool:
        """Add a setting, and return whether `MAX_CALLS_PER_NAME` made it push out an older one."""
        if setting.method == "reset_options":
            self.reset_options = None if setting.payload == _NOTHING else setting.payload
            return False
        key = (setting.method, setting.name, setting.topic)
        self._latest.pop(key, None)
        self._latest[key] = setting
        self._recent.add(key)
        if len(self._latest) > MAX_CALLS_PER_NAME:
            same_name = [other for other in self._latest if other[:2] == key[:2]]
            if len(same_name) > MAX_CALLS_PER_NAME:
                del self._latest[same_name[0]]
                self._recent.discard(same_name[0])
                return True
        return False


def are_alike(some: Iterable[Setting], others: Iterable[Setting]) -> bool:
    """Return whether two sequences of settings are known to do the same."""
    try:
        return list(map(_content, some)) == list(map(_content, others))
    except Exception:
        return False


def _content(setting: Setting) -> tuple[str, str, bytes]:
    return setting.method, setting.name, pickle.dumps(setting.payload.open())


def _topic(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Hashable:
    """Return a key that is equal for two calls of a method that set the same thing.

    In `set_level(3)` and `set_param("gravity", 9.8)`, the last argument is taken to be the value,
    and any before it to say what is being set.
    """
    leading = [*args, *[value for value in kwargs.values() if isinstance(value, str)]]
    if not kwargs or isinstance(list(kwargs.values())[-1], str):
        leading = leading[:-1]
    try:
        return pickle.dumps(leading), tuple(sorted(kwargs))
    except Exception:
        return repr(leading), tuple(sorted(kwargs))
