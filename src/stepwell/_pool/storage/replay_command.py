"""Works out the `stepwell replay` command that builds a pool's environment again.

A file must not be able to choose the code that runs. So the command names all that is imported,
and the file holds only the arguments for those names.
"""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from stepwell._envs.builder import Copies
from stepwell._pool.storage.import_names import import_folders, import_name, script_name
from stepwell._pool.storage.plain_data import Encoder, NotPlainError
from stepwell._protocol.replies import Description

PLACEHOLDER = "MODULE:FACTORY"

RECORDERS = frozenset(
    {"HumanRendering", "Monitor", "RecordEpisodeStatistics", "RecordVideo", "RenderCollection"}
)
"""Wrappers that change no action, observation, reward or flag, and that a replay can do without."""


@dataclass(frozen=True)
class NamedCall:
    """Names a function or class as `module:name`, with the arguments that it was given."""

    name: str
    args: list[Any]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class Source:
    """Holds what the command must name to build the environment.

    Attributes:
        lacking: Advice on what the user has to add, if the command is incomplete.
        can_run: Whether the command runs without that addition.
    """

    factory: NamedCall | None = None
    entry_point: str | None = None
    wrappers: Sequence[NamedCall] = ()
    lacking: str = ""
    can_run: bool = True


def find_source(factory: Callable[[], Any], description: Description, has_recipe: bool) -> Source:
    """Choose how the command builds the environment: by its factory, or by its id and wrappers.

    `has_recipe` says whether the file can store the id and its arguments.
    """
    if isinstance(factory, Copies):
        factory = factory.factories[0]
    spec = description.spec if has_recipe else None
    entry_point = None if spec is None or _is_gymnasiums(spec) else import_name(spec.entry_point)
    by_id = spec is not None and (entry_point is not None or _is_gymnasiums(spec))
    wrappers, missing = _wrappers(factory, description)
    call = _named_call(factory)
    if call and call.name.startswith(("gymnasium.envs.registration:", "stepwell.")):
        call = None  # With `make`, the stored arguments could name a module to import.
    # A script's function may read globals that the script changes once it runs.
    in_script = call is not None and call.name.partition(":")[0] == script_name()
    if call and not (in_script and by_id and not missing):
        return Source(call, entry_point)
    if not by_id:
        lacking = (
            f"Replace {PLACEHOLDER} with a function in a module that builds this environment, "
            "as the pool's factory can't be imported, or has arguments that can't be stored."
        )
        return Source(lacking=lacking, can_run=False)
    lacking = (
        f"This leaves out the wrappers {', '.join(missing)}. To keep them, add --env "
        f"{PLACEHOLDER} for a function in a module that builds the wrapped environment."
    )
    return Source(None, entry_point, wrappers, lacking if missing else "")


def command_for(path: Path, source: Source, description: Description) -> str:
    """Return the shell command that replays the file at `path`, with any advice as a comment."""
    named = [("--env", source.factory.name)] if source.factory else []
    named += [("--entry-point", source.entry_point)] if source.entry_point else []
    named += [("--wrapper", wrapper.name) for wrapper in source.wrappers]
    words = [*_program(), "replay", str(path), *[word for pair in named for word in pair]]
    arguments = description.spec.kwargs.values() if description.spec else ()
    if named or source.lacking or any(map(_is_relative_path, arguments)):
        here = os.getcwd()
        words += ["--cwd", here]
        for folder in import_folders([name for _, name in named]):
            words += ["--path", folder] * (folder != here)
    words += [] if source.can_run else ["--env", PLACEHOLDER]
    command = subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)
    return f"{command}  # {source.lacking}" if source.lacking else command


def _program() -> list[str]:
    """Return the words that start Stepwell's command line in this Python.

    A job is often started by the full path of a Python whose commands are not on PATH.
    """
    found = shutil.which("stepwell")
    if found and Path(found).parent.resolve() == Path(sysconfig.get_path("scripts")).resolve():
        return ["stepwell"]
    return [sys.executable, "-m", "stepwell"]


def _is_relative_path(value: Any) -> bool:
    return isinstance(value, str) and not os.path.isabs(value) and os.path.exists(value)


def _is_gymnasiums(spec: EnvSpec) -> bool:
    """Return whether importing Gymnasium registers this id.

    The registry does not say who added an id, so this searches Gymnasium's source.
    """
    own_code = str(spec.entry_point).startswith("gymnasium.envs.")
    return own_code and f'"{spec.id}"' in _gymnasiums_registrations()


@cache
def _gymnasiums_registrations() -> str:
    return Path(gymnasium.envs.__file__).read_text(encoding="utf-8")


def _named_call(function: Any) -> NamedCall | None:
    """Return a function, or a `partial` of one, as a name and arguments, if it can be stored."""
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    while isinstance(function, partial):
        args, kwargs = [*function.args, *args], function.keywords | kwargs
        function = function.func
    return _storable(import_name(function), args, kwargs)


def _storable(name: str | None, args: list[Any], kwargs: dict[str, Any] | None) -> NamedCall | None:
    """Return the call, or `None` if it has no name or its arguments are not plain data."""
    try:
        Encoder().encode([args, kwargs])
    except NotPlainError:
        return None
    return None if name is None or kwargs is None else NamedCall(name, args, kwargs)


def _wrappers(factory: Any, description: Description) -> tuple[list[NamedCall], list[str]]:
    """Return the wrappers to put around the id, innermost first, and the names of those missing.

    If any can't be named or stored, none is returned, and all that matter count as missing.
    """
    needed = [name for name in description.wrappers if name not in RECORDERS]
    if not needed or description.spec is None:
        return [], needed
    registered = gymnasium.registry.get(description.spec.id, description.spec).additional_wrappers
    calls = [_storable(import_name(each.entry_point), [], each.kwargs) for each in registered]
    if _is_of_make_vec(factory):
        calls += map(_named_call, factory.args[1])
    elif not {each.name for each in registered}.issuperset(needed):
        return [], needed
    found = [call for call in calls if call]
    return (found, []) if len(found) == len(calls) else ([], needed)


def _is_of_make_vec(factory: Any) -> bool:
    """Return whether `make_vec` made this factory.

    It binds a function of its own to the spec, the wrappers and the arguments.
    """
    if not (isinstance(factory, partial) and len(factory.args) > 1):
        return False
    ours = getattr(factory.func, "__module__", "").startswith("stepwell.")
    return ours and isinstance(factory.args[0], EnvSpec)
