"""The options of a pool, and so of every adapter: each with its type, default and check."""

import difflib
import math
import multiprocessing
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import (
    Annotated,
    Any,
    Literal,
    NamedTuple,
    TypeAlias,
    TypedDict,
    cast,
    get_args,
    get_type_hints,
)

from gymnasium import Space
from gymnasium.vector import AutoresetMode

from stepwell._protocol.failures import OnFailure

ResetOptions: TypeAlias = Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None
"""What `reset` takes as `options`: one dict, or one for each environment."""

_Parser = Callable[[Any], Any]
"""Returns the value in its usual form, or raises `ValueError` with what it must be."""


class _Option(NamedTuple):
    default: Any
    parse: _Parser


def _one_of(*choices: Any) -> _Parser:
    def parse(value: Any) -> Any:
        if value not in choices:
            raise ValueError(f"one of {', '.join(map(repr, choices))}")
        return choices[choices.index(value)]

    return parse


def _whole(least: int, *others: Any) -> _Parser:
    def parse(value: Any) -> Any:
        if isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least:
            return int(value)
        if value not in others:
            raise ValueError(" or ".join([f"a whole number from {least} up", *map(repr, others)]))
        return value

    return parse


def _seconds(value: Any) -> float | None:
    if value is None or value == math.inf:
        return None
    if not (isinstance(value, Real) and float(value) > 0):
        raise ValueError("a positive number of seconds or None")
    return float(value)


def _delay(value: Any) -> float:
    if not (isinstance(value, Real) and 0 <= float(value) < math.inf):
        raise ValueError("a number of seconds from 0 up")
    return float(value)


def _fraction(value: Any) -> float:
    if not (isinstance(value, Real) and 0 <= float(value) <= 1):
        raise ValueError("a number from 0 to 1")
    return float(value)


def _autoreset_mode(value: Any) -> AutoresetMode:
    names = _one_of(*[mode.value for mode in AutoresetMode])
    return value if isinstance(value, AutoresetMode) else AutoresetMode(names(value))


def _observation_mode(value: Any) -> Any:
    if isinstance(value, tuple) and [isinstance(space, Space) for space in value] == [True, True]:
        return value
    if value not in ("same", "different"):
        raise ValueError("'same', 'different' or the spaces (batched, single)")
    return value


def _folder(value: Any) -> Path | None:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike) or Path(value).expanduser().is_file():
        raise ValueError("the path of a folder or None")
    return Path(value).expanduser().absolute()


def _names(value: Any) -> tuple[str, ...]:
    names = [value] if isinstance(value, str) else value if value is not None else []
    names = list(names) if isinstance(names, Iterable) else [names]
    if not all(isinstance(it, str) and it.isidentifier() and it[:2] != "__" for it in names):
        raise ValueError('names of attributes, such as ("level",)')
    return tuple(dict.fromkeys(names))


def _mapping(value: Any) -> Any:
    if not (value is None or isinstance(value, Mapping)):
        raise ValueError("a dict or None")
    return value


def _reset_options(value: Any) -> Any:
    for own in value if isinstance(value, list | tuple) else [value]:
        if not (own is None or isinstance(own, Mapping)):
            raise ValueError("a dict, or a list with one for each environment")
    return value


_flag = _one_of(False, True)
_start_method = _one_of(None, "fresh", *multiprocessing.get_all_start_methods())


class PoolOptions(TypedDict, total=False):
    """The keyword options of `Pool`, which the vector envs accept too. Defaults are in brackets.

    Placement:
        workers: How many processes step the environments. `"auto"` starts one per usable core, or
            one per environment if the environments share state. A number turns the check for shared
            state off. `0` steps the environments in the main process, where a debugger works.
            [`"auto"`]
        context: How workers start. By default they are forked where that is safe. Otherwise they
            are new interpreters, and Stepwell checks that their modules hold the same values as
            yours. `"fresh"` always starts new interpreters, without that check. You can also name a
            start method of `multiprocessing`. [`None`]
        pin_workers: If there is a worker for every core, `"auto"` pins each worker to one core
            while it waits for work. `False` never pins. [`"auto"`]
        threads: Whether each environment has a thread of its own in its worker, and is ready as
            soon as it is done. It is for environments that wait. Async ones need no option.
            [`False`]
        backend: `"ray"` spreads the workers over a Ray cluster. [`"local"`]
        ray_options: Options for the actor on each node, such as `num_gpus`, and `wait`, the
            seconds to wait for room. [`None`]

    Failures:
        on_failure: What follows an exception, a crash or a hang. `"raise"` raises an error,
            `"restart"` cuts the lost episodes short, and `"replay"` runs them again, so that the
            trainer sees nothing. [`"raise"`]
        max_restarts: How many failures in a row one environment may have before the first of them
            is raised, or `None` for no limit. [`3`]
        restart_delay: Seconds to wait after the second failure in a row. Each further one doubles
            the wait, up to 60 s. [`1.0`]
        step_timeout: Seconds for one step, call or render of one environment. [`None`: no limit]
        reset_timeout: Seconds for one reset, construction or close. [`None`: no limit]
        close_timeout: Seconds that closing the whole pool may take before it cuts work short, or
            `None` for no limit. [`60`]
        journal: Whether to keep each running episode's seed and actions, which `save` needs.
            `on_failure="replay"` and `failure_dir` turn it on. [`False`]
        failure_dir: A folder in which to write each failing episode, for `stepwell replay`.
            [`None`]

    Episodes:
        autoreset_mode: When a finished environment is reset: `"NextStep"`, `"SameStep"` or
            `"Disabled"`, also as Gymnasium's enum. [`"NextStep"`]
        seeding: `"index"` gives environment `i` the seed `seed + i`, as Gymnasium does. `"episode"`
            derives a seed for every episode. [`"episode"` with `prefetch`, else `"index"`]
        reset_options: The options for automatic resets, and for any `reset` whose `options` are
            missing or empty. Pass one dict, or a list with one dict per environment. [`None`]
        record_episodes: Whether the last info of an episode has its return and length, under
            `"episode"`. [`False`]
        discount: The discount of the return `"dr"` that is recorded there. [`1.0`]

    Instances:
        prefetch: How many spare instances of each environment are reset ahead of need. [`0`]
        recycle_after: After how many episodes an instance is replaced, for simulators that leak.
            [`None`: never]
        carry: The names of attributes that your environment or its wrappers keep between episodes.
            Stepwell restores them after a restart, in a replay, and from a checkpoint or snapshot.
            It does this for the wrappers of Gymnasium, MO-Gymnasium and SB3 without being asked.
            [`()`]

    Output:
        observation_mode: `"different"` allows observation spaces whose bounds differ. A pair gives
            the batched space and the single one. [`"same"`]
        vector_rewards: Whether rewards have a column for each objective of the environment's
            `reward_space`, in its dtype. Otherwise they are float64. It is never guessed. [`False`]
        copy: If false, observations are views that the next step or reset of those environments
            overwrites. They can still be read after `close`. With SB3, RLlib and `evaluate`,
            observations are always copied. [`True`]
        lenient: Whether to accept what SB3's vector environments accept. Spaces may differ in
            bounds and dtypes, and environment 0's are taken for all. A call such as `get_attr` may
            follow a step that is in flight. A closed pool's error is also an `OSError`. [`False`]
    """

    workers: Annotated[int | Literal["auto"], _Option("auto", _whole(0, "auto"))]
    context: Annotated[str | None, _Option(None, _start_method)]
    autoreset_mode: Annotated[AutoresetMode | str, _Option("NextStep", _autoreset_mode)]
    observation_mode: Annotated[
        str | tuple[Space[Any], Space[Any]], _Option("same", _observation_mode)
    ]
    vector_rewards: Annotated[bool, _Option(False, _flag)]
    copy: Annotated[bool, _Option(True, _flag)]
    lenient: Annotated[bool, _Option(False, _flag)]
    seeding: Annotated[
        Literal["index", "episode"] | None, _Option(None, _one_of("index", "episode", None))
    ]
    reset_options: Annotated[ResetOptions, _Option(None, _reset_options)]
    prefetch: Annotated[int, _Option(0, _whole(0))]
    record_episodes: Annotated[bool, _Option(False, _flag)]
    discount: Annotated[float, _Option(1.0, _fraction)]
    on_failure: Annotated[OnFailure, _Option("raise", _one_of(*get_args(OnFailure)))]
    max_restarts: Annotated[int | None, _Option(3, _whole(0, None))]
    restart_delay: Annotated[float, _Option(1.0, _delay)]
    step_timeout: Annotated[float | None, _Option(None, _seconds)]
    reset_timeout: Annotated[float | None, _Option(None, _seconds)]
    close_timeout: Annotated[float | None, _Option(60.0, _seconds)]
    pin_workers: Annotated[Literal["auto", False], _Option("auto", _one_of("auto", False))]
    threads: Annotated[bool, _Option(False, _flag)]
    recycle_after: Annotated[int | None, _Option(None, _whole(1, None))]
    carry: Annotated[Sequence[str], _Option((), _names)]
    journal: Annotated[bool, _Option(False, _flag)]
    failure_dir: Annotated[str | os.PathLike[str] | None, _Option(None, _folder)]
    backend: Annotated[Literal["local", "ray"], _Option("local", _one_of("local", "ray"))]
    ray_options: Annotated[Mapping[str, Any] | None, _Option(None, _mapping)]


_OPTIONS: dict[str, _Option] = {
    name: hint.__metadata__[0]
    for name, hint in get_type_hints(PoolOptions, include_extras=True).items()
}


def resolve(given: Mapping[str, Any]) -> PoolOptions:
    """Return every option of a pool, checked and in its usual form, without building one."""
    for name in given.keys() - _OPTIONS.keys():
        close = difflib.get_close_matches(name, _OPTIONS, 1)
        advice = f"did you mean {close[0]!r}?" if close else f"there are {', '.join(_OPTIONS)}"
        raise TypeError(f"unknown option {name!r}; {advice}")
    options = {}
    for name, option in _OPTIONS.items():
        value = given.get(name, option.default)
        try:
            options[name] = option.parse(value)
        except ValueError as expected:
            raise ValueError(f"{name} must be {expected}, not {value!r}") from None
    options["seeding"] = options["seeding"] or ("episode" if options["prefetch"] else "index")
    options["journal"] |= options["on_failure"] == "replay" or options["failure_dir"] is not None
    _check_together(options)
    return cast(PoolOptions, options)


def _check_together(options: dict[str, Any]) -> None:
    for name in ("step_timeout", "reset_timeout"):
        if options[name] is not None and options["workers"] == 0:
            raise ValueError(f"{name} needs a process to end, so it can't be used with workers=0")
    if options["prefetch"] and options["seeding"] != "episode":
        raise ValueError(
            'prefetch needs seeding="episode": a spare can\'t continue the generator of an episode '
            "that is still running"
        )
    if options["backend"] == "ray" and options["workers"] == 0:
        raise ValueError('workers=0 means the calling process, so it can\'t go with backend="ray"')
    if options["ray_options"] and options["backend"] != "ray":
        raise ValueError('ray_options needs backend="ray"')
