"""Converts settings and episodes to the plain data that files hold, and back."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from stepwell._pool.storage.carried import load_values
from stepwell._pool.storage.plain_data import Encoder, NotPlainError, typed, whole
from stepwell._protocol.carried import Borrowed
from stepwell._protocol.payloads import Payload
from stepwell._protocol.settings import Setting, call_arguments
from stepwell._protocol.state import Episode, GeneratorState, Start
from stepwell._util.generators import bit_generator_named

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
    return None if stored is None else wrap(typed(stored, dict))


def store_settings(settings: Iterable[Setting]) -> list[Any]:
    return [
        [each.method, each.name, store_value(each.payload, f"the setting {each.name!r}")]
        for each in settings
    ]


def load_settings(stored: Any, wrap: Wrap) -> list[Setting]:
    return [_load_setting(setting, wrap) for setting in typed(stored, list)]


def _load_setting(stored: Any, wrap: Wrap) -> Setting:
    """Return a stored setting, and refuse one that names a special method or attribute."""
    method, name, value = stored
    if method not in ("set_attr", "call") or name.startswith("__"):
        raise ValueError(f"no setting is a {method} of {name!r}")
    if method == "set_attr":
        return Setting(method, name, wrap(value))
    args, kwargs = value
    call = call_arguments(name, typed(args, tuple, list), typed(kwargs, dict))
    return Setting("call", name, wrap(call))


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
    actions, borrowed = typed(stored["actions"], list), typed(stored.get("borrowed"), list, None)
    options = load_options(stored["options"], wrap)
    changes = typed(stored["changes"], list)
    return Episode(
        Start(load_seed(stored["seed"]), _load_generator(stored["generator"]), options),
        load_settings(stored["settings"], wrap),
        [(whole(steps, len(actions)), _load_setting(it, wrap)) for steps, it in changes],
        actions,
        None if stored["digest"] is None else whole(stored["digest"], 2**64 - 1),
        None if borrowed is None else Borrowed(load_values(borrowed[0]), typed(borrowed[1], bool)),
    )


def load_seed(stored: Any) -> int | None:
    return None if stored is None else whole(stored, math.inf)


def _load_generator(stored: Any) -> GeneratorState:
    if stored is None:
        return None
    generator = bit_generator_named(stored["bit_generator"])(0)
    generator.state = stored
    whole(generator.state.get("has_uint32", 0), 1)
    return dict(generator.state)
