"""Reads carried state from an environment's layers, and writes it to them.

`Instance.carry` calls `take` and `put` where the environment object is.
"""

from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from stepwell._protocol.carried import Carried, Log, Values, attribute_of
from stepwell._worker.envs.carry import files
from stepwell._worker.envs.carry.known import (
    KNOWN_VALUES,
    MONITOR,
    VIDEO,
    Known,
    known_for,
    named_layers,
)
from stepwell._worker.envs.carry.originals import Originals
from stepwell._worker.envs.carry.values import CannotCarryError, fill, flatten

_ABSENT: Any = object()


class Take(NamedTuple):
    """Says what to take from an instance."""

    names: tuple[str, ...]
    """The option `carry`."""
    have: Mapping[str, int]
    """By label, how many entries of a log are known already."""


class Put(NamedTuple):
    """Says what to give an instance, and why."""

    carried: Carried
    replays: bool = False
    """Whether it is about to run an episode again, which may have been recorded."""
    follows_a_loss: bool = False
    """Whether it takes over from an instance whose episode was cut short."""
    repeats_an_ending: bool = False
    adds_to_logs: bool = False
    """Whether the logs hold only the entries that its lists lack."""


def take(env: Any, request: Take, originals: Originals) -> tuple[Carried, dict[str, str]]:
    """Return an environment's state, and by label why any attribute had to be left out."""
    values: Values = {}
    records: Values = {}
    logs: dict[str, Log] = {}
    problems: dict[str, str] = {}
    originals.begin(env, request.names)
    for title, layer in named_layers(env):
        known = known_for(layer)
        for name in request.names:
            if name not in (*known.values, *known.records, *known.logs):
                _copy(layer, title, name, values, problems, originals)
        for name in known.values:
            _copy(layer, title, name, values, problems)
        for name in known.records:
            _copy(layer, title, name, records, problems)
        for name in known.logs:
            label = f"{title}.{name}"
            try:
                logs[label] = _added(layer, name, known, request.have.get(label, 0))
            except (AttributeError, TypeError) as problem:  # A subclass may have changed it.
                problems[label] = f"can't be read: {problem}"
        if known is MONITOR and hasattr(layer, "results_writer"):
            take_file(layer, title, records, logs, request.have)
    return Carried(values, records, logs), problems


def note_built(env: Any, names: tuple[str, ...], originals: Originals) -> None:
    """Remember the parts of an environment that has had no setting and no reset."""
    originals.begin(env, names)


def put(env: Any, request: Put, originals: Originals) -> None:
    """Fill in what the environment has layers for, or raise `TypeError` if that does not fit."""
    carried = request.carried
    stored = {**(carried.values or {}), **(carried.records or {})}
    originals.begin(env, tuple({*map(attribute_of, carried.values or ())} - KNOWN_VALUES))
    originals.refuses_shared = request.replays
    for title, layer in named_layers(env):
        known, prefix = known_for(layer), f"{title}."
        own = {attribute_of(label): stored[label] for label in stored if label.startswith(prefix)}
        for name in own.keys() - {"path", "t_start"} if known is MONITOR else own:
            try:
                current = None if (held := _own(layer, name)) is _ABSENT else held
                if name in known.values or name in known.records:
                    _set(layer, name, fill(current, own[name], in_place=False))
                else:
                    _set(layer, name, originals.fill(current, own[name]))
            except CannotCarryError as problem:
                raise refusal(prefix + name, str(problem)) from None
        for name in known.logs:
            if log := carried.logs.get(prefix + name):
                entries = getattr(layer, name)
                if not request.adds_to_logs:
                    entries.clear()
                entries.extend(fill(None, log.entries, in_place=False))
        if known is MONITOR and hasattr(layer, "results_writer"):
            written = put_file(layer, title, stored, carried.logs)
            if request.replays and files.path_of(layer):
                files.skip_rows(layer, written, request.repeats_an_ending)
                files.hold_rows(layer)
        elif known is VIDEO and request.follows_a_loss:
            files.skip_written_videos(layer)


def take_from(names: tuple[str, ...], env: Any) -> Carried:
    """Return the whole state of an environment whose parts nobody has noted."""
    for _title, layer in named_layers(env):
        if known_for(layer) is MONITOR:
            files.protect(layer)
    return take(env, Take(names, {}), Originals(-1))[0]


def put_into(carried: Carried, env: Any) -> None:
    """Fill in what `take_from` has returned. The episodes that follow are new ones."""
    put(env, Put(carried), Originals(-1))


def refusal(label: str, problem: str) -> TypeError:
    """Return the error for an attribute that can't be carried."""
    return TypeError(f"{label} can't be carried, as it {problem}")


def confirm_replay(env: Any, _: None) -> None:
    """Have the monitors write what they have held back during a replay, which turned out right."""
    for _title, layer in named_layers(env):
        if known_for(layer) is MONITOR and hasattr(layer, "results_writer"):
            files.release_rows(layer)


def take_file(
    monitor: Any, title: str, records: Values, logs: dict[str, Log], have: Mapping[str, int]
) -> None:
    """Add a monitor's file to `records` and `logs`, with the time from which its rows count."""
    records[f"{title}.t_start"] = monitor.t_start
    records[f"{title}.path"] = path = files.path_of(monitor)
    if path:
        logs[f"{title}.file"] = files.read_from(path, have.get(f"{title}.file", 0))


def put_file(monitor: Any, title: str, records: Values, logs: Mapping[str, Log]) -> bytes:
    """Have a monitor go on with the file that `take_file` read. Return the rows written since."""
    path, log = files.path_of(monitor), logs.get(f"{title}.file")
    if f"{title}.t_start" not in records or records.get(f"{title}.path") != path:
        return b""
    if path:
        files.take_over(monitor, monitor.t_start == records[f"{title}.t_start"])
    written = files.restore_file(monitor, bytes(log.entries)) if path and log else b""
    if written is not None:
        monitor.t_start = records[f"{title}.t_start"]
    return written or b""


def outputs_of(carried: Carried | None) -> files.Outputs:
    """Return the kinds of file that an environment with this state writes."""
    outputs = files.Outputs.NONE
    if carried and "file" in map(attribute_of, carried.logs):
        outputs |= files.Outputs.MONITOR
    if carried and "step_id" in map(attribute_of, carried.records or ()):
        outputs |= files.Outputs.VIDEOS
    return outputs


def all_names(env: Any, _: None) -> list[str]:
    """Return the names of the attributes of all layers."""
    return [name for _, layer in named_layers(env) for name in getattr(layer, "__dict__", ())]


def _own(layer: Any, name: str) -> Any:
    """Return an attribute that the layer itself holds, and that can be set, or `_ABSENT`."""
    described = getattr(type(layer), name, None)
    if not (isinstance(described, property) and described.fset is None):
        with suppress(AttributeError):
            return object.__getattribute__(layer, name)
    return _ABSENT


def _set(layer: Any, name: str, value: Any) -> None:
    object.__setattr__(layer, name, value)  # PettingZoo's wrappers pass `setattr` on.


def _copy(
    layer: Any,
    title: str,
    name: str,
    into: Values,
    problems: dict[str, str],
    originals: Originals | None = None,
) -> None:
    if (value := _own(layer, name)) is not _ABSENT:
        label = f"{title}.{name}"
        try:
            into[label] = originals.flatten(value) if originals else flatten(value)
        except CannotCarryError as problem:
            problems[label] = str(problem)


def _added(layer: Any, name: str, known: Known, have: int) -> Log:
    """Return the entries that a wrapper's list has gained after its first `have`."""
    entries: list[Any] | deque[Any] = getattr(layer, name)
    stop = max(getattr(layer, known.counter) if known.counter else 0, len(entries))
    count = stop - have if 0 <= stop - have <= len(entries) else len(entries)
    newest: Iterable[Any] = islice(reversed(entries), count)
    return Log(stop - count, stop, flatten(list(newest)[::-1]), getattr(entries, "maxlen", None))
