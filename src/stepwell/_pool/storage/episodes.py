"""Converts settings and episodes to the plain data that files hold, and back."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from stepwell._pool.storage.carried import load_values
from stepwell._pool.storage.plain_data import Encoder, NotPlainError
from stepwell._protocol.carried import Borrowed
from stepwell._protocol.payloads import Payload
from stepwell._protocol.settings import Setting, call_setting
from stepwell._protocol.state import Episode, Start

Wrap = Callable[[Any], Payload]


def store_value(payload: Payload | None, what: str) -> Any:
    """Return a payload's value. If it is not plain data, raise an error that calls it `what`."""
    value = payload and payload.open()
    try:
        Encoder().encode(value)
    except NotPlainError as kind:
        raise NotPlainError(f"{what} holds {kind}") from None
    return value


def load_options(stored: Any, wrap: Wrap) -> Payload | None:
    return None if stored is None else wrap(dict(stored))


def store_settings(settings: Iterable[Setting]) -> list[Any]:
    return [
        [each.method, each.name, store_value(each.payload, f"the setting {each.name!r}")]
        for each in settings
    ]


def load_setting(stored: Any, wrap: Wrap) -> Setting:
    """Return a stored setting, and refuse one that names a special method or attribute."""
    method, name, value = stored
    if method not in ("set_attr", "call") or name.startswith("__"):
        raise ValueError(f"no setting is a {method} of {name!r}")
    if method == "set_attr":
        return Setting(method, name, wrap(value))
    args, kwargs = value
    return call_setting(name, args, kwargs, wrap)


def store_episode(episode: Episode) -> dict[str, Any]:
    times, changed = [each[0] for each in episode.changes], [each[1] for each in episode.changes]
    return {
        "seed": episode.start.seed,
        "generator": episode.start.generator,
        "options": store_value(episode.start.options, "the options of a reset"),
        "settings": store_settings(episode.settings),
        "changes": list(zip(times, store_settings(changed), strict=True)),
        "actions": episode.actions,
        "digest": episode.digest,
        "borrowed": episode.borrowed and list(episode.borrowed),
    }


def load_episode(stored: Any, wrap: Wrap) -> Episode:
    seed, generator, digest = stored["seed"], stored["generator"], stored["digest"]
    borrowed = stored.get("borrowed")
    return Episode(
        Start(whole(seed), generator and dict(generator), load_options(stored["options"], wrap)),
        [load_setting(setting, wrap) for setting in stored["settings"]],
        [(operator.index(steps), load_setting(it, wrap)) for steps, it in stored["changes"]],
        list(stored["actions"]),
        whole(digest),
        Borrowed(load_values(borrowed[0]), bool(borrowed[1])) if borrowed else None,
    )


def whole(stored: Any) -> int | None:
    """Return a stored value if it is `None` or a non-negative int, and raise otherwise."""
    if stored is not None and (type(stored) is not int or stored < 0):
        raise ValueError(f"{stored!r} is no whole number")
    return stored
