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
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from stepwell._pool.storage.plain_data import Encoder, NotPlainError
from stepwell._protocol.replies import Description
from stepwell._worker.envs.builder import Copies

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


def named_call(factory: Any) -> NamedCall | None:
    """Return a factory, or a `partial` of one, as a name and arguments, if those can be stored."""
    if isinstance(factory, Copies):
        factory = factory.factories[0]
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    while isinstance(factory, partial):
        args, kwargs = [*factory.args, *args], factory.keywords | kwargs
        factory = factory.func
    try:
        Encoder().encode([args, kwargs])
    except NotPlainError:
        return None
    name = _import_name(factory)
    # With `make`, the stored arguments could name a module to import.
    if name is None or name.startswith(("gymnasium.envs.registration:", "stepwell.")):
        return None
    return NamedCall(name, args, kwargs)


def command_for(
    path: Path, factory: NamedCall | None, description: Description, has_recipe: bool
) -> str:
    """Return the shell command that replays the file at `path`, with any advice as a comment.

    `has_recipe` says whether the file holds the environment's id and its arguments.
    """
    spec = description.spec if has_recipe else None
    entry_point = spec and _import_name(spec.entry_point)
    is_unwrapped = RECORDERS.issuperset(description.wrappers)
    words = [*_program(), "replay", str(path)]
    if factory or not (entry_point and is_unwrapped):
        words += ["--env", factory.name if factory else PLACEHOLDER]
    words += ["--entry-point", entry_point] if entry_point else []
    words += ["--cwd", here := os.getcwd()]
    for folder in dict.fromkeys(map(os.path.abspath, sys.path)):
        is_installed = any(map(Path(folder).is_relative_to, [sys.prefix, sys.base_prefix]))
        words += ["--path", folder] if not is_installed and folder != here else []
    command = subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)
    if PLACEHOLDER not in words:
        return command
    return (
        f"{command}  # Replace {PLACEHOLDER} with a function in a module that builds this "
        "environment, or call stepwell.replay(path, env_fn) with any factory."
    )


def _import_name(target: Any) -> str | None:
    """Return the `module:name` that imports a function or class, or `None` if there is none.

    `target` may be such a name already. The script has none, as importing it could run it again.
    """
    if isinstance(target, str):
        return None if target.startswith("__main__:") else target
    module, name = getattr(target, "__module__", ""), getattr(target, "__qualname__", "")
    found = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return f"{module}:{name}" if name and found is target and module != "__main__" else None


def _program() -> list[str]:
    """Return the words that start Stepwell's command line in this Python.

    A job is often started by the full path of a Python whose commands are not on PATH.
    """
    found = shutil.which("stepwell")
    if found and Path(found).parent.resolve() == Path(sysconfig.get_path("scripts")).resolve():
        return ["stepwell"]
    return [sys.executable, "-m", "stepwell"]
