"""Remembers an environment's settings, so that new instances can be brought up to date."""

import pickle
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from stepwell._protocol.payloads import ByReference, Payload
from stepwell._protocol.sizes import MAX_KEPT_BYTES, size_of

_CALLS_ALL_KEPT = 1024
_BYTES_OF_AN_EMPTY_SETTING = 128


@dataclass(frozen=True)
class Setting:
    """Describes one change to an environment, which its later instances must get too."""

    method: Literal["set_attr", "call", "reset_options"]
    name: str
    payload: Payload
    """The value, a call's `(args, kwargs)`, or the options."""
    topic: Hashable = None
    """For a call whose value is a number or an array, its other arguments."""
    is_tentative: bool = False
    """Whether it is from `call`, and so is a setting only if it changes the instance."""
    has_arguments: bool = True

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


def topic_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Hashable:
    """Return a key that is equal for calls that differ only in a last number or array, or `None`.

    Any other value may set only a part, as a dict does, or say what is being set, as text does.
    """
    *leading, value = *args, *kwargs.values()
    is_whole = isinstance(value, int | float | np.number | np.bool_ | np.ndarray)
    if (
        is_whole
        and len(kwargs) <= 1
        and all(isinstance(it, str | int | np.integer) for it in leading)
    ):
        return *leading, *kwargs, len(kwargs)
    return None


def reset_options_setting(options: Payload | None) -> Setting:
    """Return the setting that gives later resets these options. `None` clears them."""
    return Setting("reset_options", "", options or _NOTHING)


class Settings:
    """Holds one environment's settings, oldest first.

    A new one replaces the last of its topic, unless a call that is kept for good has come between
    them, since that may have used the old value.

    Attributes:
        obstacle: Why new instances can't be given the settings, once those are too many to keep.
    """

    def __init__(self) -> None:
        self._latest: dict[Hashable, Setting] = {}
        self._recent: set[Hashable] = set()
        self._names: frozenset[str] = frozenset()
        self._kept_for_good = 0
        self._repeated_bytes = 0
        self.obstacle: str | None = None
        self.reset_options: Payload | None = None

    def __iter__(self) -> Iterator[Setting]:
        """Iterate over the settings that an instance must be given, which omit reset options."""
        if self.obstacle:
            raise RuntimeError(f"an environment can't be rebuilt or saved, as {self.obstacle}")
        return iter(self._latest.values())

    def __bool__(self) -> bool:
        return bool(self._names)

    def __copy__(self) -> "Settings":
        duplicate = Settings()
        vars(duplicate).update(vars(self), _latest=dict(self._latest), _recent=set(self._recent))
        return duplicate

    def mark(self) -> None:
        """Note that carried state has been taken, which holds the effects of all these settings."""
        self._recent.clear()

    def around_mark(self) -> tuple[list[Setting], list[Setting]]:
        """Return the settings from before the last `mark`, and those from after it."""
        each = list(self)
        older = len(each) - len(self._recent)
        return each[:older], each[older:]

    def add(self, setting: Setting) -> None:
        if setting.method == "reset_options":
            self.reset_options = None if setting.payload == _NOTHING else setting.payload
        elif not self.obstacle:
            key = self._kept_for_good, setting.method, setting.name, setting.topic
            if not self._replaces(setting):
                key, self._kept_for_good = (*key[:3], None), self._kept_for_good + 1
            if self._latest.pop(key, None) is None and setting.name in self._names:
                self._repeated_bytes += setting.size
            self._names |= {setting.name}
            self._latest[key] = setting
            self._recent.add(key)
            if self._repeated_bytes > MAX_KEPT_BYTES:
                self._latest, self._recent = {}, set()
                self.obstacle = (
                    f"its calls, such as that of {setting.name}, have passed the limit of "
                    f"{MAX_KEPT_BYTES >> 20} MiB; use set_attr, which keeps only the latest value"
                )

    def _replaces(self, setting: Setting) -> bool:
        if setting.method == "call" and setting.topic is None:
            return False
        # Only `broadcast` promises a whole value. But a schedule of `set_rate(x)` has no end.
        is_schedule = self._kept_for_good >= _CALLS_ALL_KEPT and setting.name.startswith("set")
        return is_schedule or not setting.is_tentative


def are_alike(some: Iterable[Setting], others: Iterable[Setting]) -> bool:
    """Return whether two sequences of settings are known to do the same."""
    try:
        return list(map(_content, some)) == list(map(_content, others))
    except Exception:
        return False


def _content(setting: Setting) -> tuple[str, str, bytes]:
    return setting.method, setting.name, pickle.dumps(setting.payload.open())
