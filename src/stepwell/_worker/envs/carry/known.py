"""Lists what the wrappers of Gymnasium, MO-Gymnasium and SB3 keep from one episode to the next.

Their other wrappers keep nothing, or set all of it in `reset`. Classes are known by name, so that
no library has to be imported.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from stepwell._util.attributes import layers_of, own_attribute

LIBRARIES = "gymnasium", "mo_gymnasium", "stable_baselines3"


class Known(NamedTuple):
    """The attributes of one wrapper, by the part of `Carried` that holds them."""

    values: tuple[str, ...] = ()
    records: tuple[str, ...] = ()
    logs: tuple[str, ...] = ()
    counter: str | None = None
    """The attribute that counts what has been added to the logs, if they drop old entries."""


_REWARD = Known(("return_rms", "discounted_reward", "_update_running_mean"))
_FRAMES = Known(("_obs_buffer",))
MONITOR = Known(
    records=("total_steps", "current_reset_info"),
    logs=("episode_returns", "episode_lengths", "episode_times"),
)
VIDEO = Known(records=("episode_id", "step_id"))
NOTHING = Known()

_BY_NAME = {
    "NormalizeObservation": Known(("obs_rms", "_update_running_mean")),
    "NormalizeReward": _REWARD,
    "MONormalizeReward": _REWARD,
    "LinearReward": Known(("w",)),
    "MaxAndSkipObservation": _FRAMES,
    "MOMaxAndSkipObservation": _FRAMES,
    "MaxAndSkipEnv": _FRAMES,
    "RecordEpisodeStatistics": Known(
        records=("episode_count",),
        logs=("time_queue", "return_queue", "length_queue"),
        counter="episode_count",
    ),
    "RecordVideo": VIDEO,
    "Monitor": MONITOR,
}

KNOWN_VALUES = frozenset(name for known in _BY_NAME.values() for name in known.values)
ESSENTIAL = frozenset(["obs_rms", "return_rms", "step_id"])
"""The attributes whose loss spoils a run or its files. The rest are worth their cost only in a pool
that is meant to replace its instances."""


def library_of(kind: type) -> str | None:
    """Return which of `LIBRARIES` defines a class, if any does."""
    package = kind.__module__.partition(".")[0]
    return package if package in LIBRARIES else None


def known_for(layer: object) -> Known:
    """Return what a layer keeps, as one of the known wrappers or a subclass of one."""
    return _known_for_class(type(layer))  # type: ignore[arg-type]


@lru_cache(256)
def _known_for_class(kind: type) -> Known:
    names = (base.__name__ for base in kind.__mro__ if library_of(base))
    return next((_BY_NAME[name] for name in names if name in _BY_NAME), NOTHING)


def named_layers(env: Any) -> Iterator[tuple[str, Any]]:
    """Yield each layer, innermost first, with its class's name, and a number if that repeats."""
    layers = list(layers_of(env))
    # An adapter between libraries holds the user's environment, and calls itself unwrapped.
    if not library_of(type(layers[-1])):
        for inner in [own_attribute(layers[-1], name) for name in ("_env", "env")]:
            if hasattr(type(inner), "step"):
                layers += [it for it in layers_of(inner) if id(it) not in map(id, layers)]
    counts: dict[str, int] = {}
    for layer in reversed(layers):
        name = type(layer).__name__
        counts[name] = count = counts.get(name, 0) + 1
        yield name if count == 1 else f"{name}#{count}", layer
