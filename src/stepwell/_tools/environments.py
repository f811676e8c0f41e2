"""Turns the name of an environment on the command line into a factory that workers can run."""

import difflib
import importlib
import importlib.util
import json
import keyword
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, reduce
from types import ModuleType
from typing import Any

import gymnasium
import typer

from stepwell._tools.errors import FAILED, CommandError, Fault, fault_of, one_line
from stepwell._tools.workload import UnsuitableError

_WRONG_CALL = r"unexpected keyword argument|required .*argument|takes no arguments|multiple values"


@dataclass(frozen=True)
class _Suite:
    """A package that registers its ids when imported, and what those ids look like."""

    module: str
    distribution: str
    id_pattern: str

    def claims(self, env_id: str) -> bool:
        return re.search(self.id_pattern, env_id) is not None

    @property
    def installed(self) -> bool:
        return importlib.util.find_spec(self.module) is not None


_SUITES = (
    _Suite("ale_py", "ale-py", r"^ALE/|NoFrameskip-v"),
    _Suite("minihack", "minihack", r"^MiniHack-"),
    _Suite("minigrid", "minigrid", r"^(MiniGrid|BabyAI)-"),
    _Suite(
        "mo_gymnasium",
        "mo-gymnasium",
        r"^(mo-|deep-sea-treasure|minecart|four-room|fruit-tree|fishwood|breakable-bottles"
        r"|resource-gathering|water-reservoir)",
    ),
)


@dataclass(frozen=True)
class Environment:
    """An environment that the command line has named.

    `make` builds one instance, in any process. `env_id` is `None` for a plain factory.
    """

    name: str
    make: Callable[[], gymnasium.Env[Any, Any]]
    env_id: str | None
    kwargs: Mapping[str, Any]

    @property
    def source(self) -> str:
        """The Python source of `make`, for the user to copy."""
        make: Any = self.make
        function = "gymnasium.make" if self.env_id else self.name.replace(":", ".")
        if not all(part.isidentifier() for part in function.split(".")):
            module, _, member = self.name.partition(":")
            function = f"importlib.import_module({module!r}).{member}"
        arguments = list(map(repr, make.args))
        if all(key.isidentifier() and not keyword.iskeyword(key) for key in make.keywords):
            arguments += [f"{key}={value!r}" for key, value in make.keywords.items()]
        else:
            arguments.append(f"**{make.keywords!r}")
        return f"lambda: {function}({', '.join(arguments)})" if arguments else function

    @contextmanager
    def trying(self) -> Iterator[None]:
        """Turn whatever the environment raises into a `CommandError` of one line."""
        try:
            yield
        except Exception as error:
            raise _mistake(self.name, error) or unusable(self.name, fault_of(error)) from error


@contextmanager
def advising(name: str) -> Iterator[None]:
    """Turn an error that lies in the command or the installation into a `CommandError`."""
    try:
        yield
    except Exception as error:
        if advice := _mistake(name, error):
            raise advice from None
        raise


def _mistake(name: str, error: Exception) -> CommandError | None:
    """Return advice for an error that lies in the command or the installation, else `None`."""
    if isinstance(error, CommandError):
        return error
    if isinstance(error, gymnasium.error.DependencyNotInstalled):
        return CommandError(f"{name} needs another package: {error}")
    if isinstance(error, ModuleNotFoundError):
        return CommandError(f"{name} needs {error.name or str(error)!r}; install it.")
    if isinstance(error, UnsuitableError):
        return CommandError(f"{name} can't be stepped: {error}")
    if refuses_arguments(error):
        # Gymnasium goes on to list every argument of the id.
        reason = str(error).partition(" was raised from the environment creator")[0]
        return CommandError(f"Could not build {name}: {reason}. Arguments go in --env-kwargs.")
    return None


def refuses_arguments(error: Exception) -> bool:
    """Return whether a factory or constructor was itself called with the wrong arguments."""
    if not (isinstance(error, TypeError) and re.search(_WRONG_CALL, str(error))):
        return False
    callers = {frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)}
    return callers.isdisjoint({"__init__", "step", "reset", "close"})


def unusable(name: str, fault: Fault) -> CommandError:
    """Return the error that ends a command whose environment can't be built and stepped."""
    message = f"Could not build and step {name}: {fault.summary}"
    return CommandError(message, status=FAILED, where=fault.where)


def resolve(name: str, kwargs: Mapping[str, Any] | None = None) -> Environment:
    """Find a registered id, or for `module:name` an id or else a factory in that module.

    Raises:
        CommandError: There is no such environment. The message suggests a name or a package.
    """
    kwargs = dict(kwargs or {})
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    if ":" not in name:
        return _from_id(name, *_search_suites(name), kwargs)

    module_name, _, member = name.partition(":")
    module = _import(module_name)
    factory = _member(module, member)
    # Before an id without its version, or a user's class Pendulum would be taken for Gymnasium's.
    if callable(factory) and member not in gymnasium.registry:
        return Environment(name, partial(factory, **kwargs), None, kwargs)
    if env_id := _registered(member):
        return _from_id(name, module_name, env_id, kwargs)
    factories = [key for key, value in vars(module).items() if callable(value)]
    raise CommandError(
        f"{member!r} is neither a registered id nor a factory in {module_name!r}. "
        + (_suggestion(member, [*gymnasium.registry, *factories]) or "Check its spelling.")
    )


def find(name: str) -> Any:
    """Return the function or class that `module:name` stands for."""
    module_name, _, member = name.partition(":")
    if not callable(found := _member(_import(module_name), member)):
        raise CommandError(f"{name!r} is no function or class. Write it as module:name.")
    return found


def import_from_here() -> None:
    """Put the current directory on the path, which an installed command starts without."""
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())


def _member(module: Any, name: str) -> Any:
    return reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module)


def parse_env_kwargs(text: str) -> dict[str, Any]:
    try:
        kwargs = json.loads(text)
    except json.JSONDecodeError:
        kwargs = None
    if not isinstance(kwargs, dict):
        raise typer.BadParameter(
            f"""{text!r} is not a JSON object such as '{{"is_slippery": false}}'.""",
            param_hint="'--env-kwargs'",
        )
    return kwargs


def _from_id(name: str, module: str | None, env_id: str, kwargs: dict[str, Any]) -> Environment:
    defaults: dict[str, Any] = {}
    if str(gymnasium.spec(env_id).entry_point).startswith("mo_gymnasium."):
        # As in MO-Gymnasium's own `make`: the checker objects to vector rewards.
        defaults["disable_env_checker"] = True
    # Naming the module makes a fresh interpreter import it, and so register the id.
    full_id = f"{module}:{env_id}" if module else env_id
    return Environment(name, partial(gymnasium.make, full_id, **defaults | kwargs), env_id, kwargs)


def _search_suites(name: str) -> tuple[str | None, str]:
    """Return the module that registers `name`, if it needs one, and its full id."""
    likely = [suite for suite in _SUITES if suite.claims(name)]
    installed = [suite.module for suite in likely or _SUITES if suite.installed]
    for module in installed:
        if _registered(name):
            break
        _import(module)
    if env_id := _registered(name):
        package = str(gymnasium.spec(env_id).entry_point).partition(".")[0]
        return package if package in installed else None, env_id

    if likely and not installed:
        package = likely[0].distribution
        raise CommandError(f"{name} needs {package}. Install it with: pip install {package}")
    advice = f"If a module of yours registers it, name that too, as in module:{name}."
    if suggestion := _suggestion(name, gymnasium.registry):
        raise CommandError(f"No environment is registered as {name!r}. {suggestion} {advice}")
    if missing := [suite.distribution for suite in _SUITES if not suite.installed]:
        advice += f" For the ids of {', '.join(missing)}, pip install that package."
    raise CommandError(f"No environment is registered as {name!r}. {advice}")


def _registered(name: str) -> str | None:
    """Return the id that `name` stands for. As in `gymnasium.make`, no version means the newest."""
    if name in gymnasium.registry:
        return name
    versions = [
        spec for spec in gymnasium.registry.values() if spec.id == f"{name}-v{spec.version}"
    ]
    return max(versions, key=lambda spec: spec.version or 0).id if versions else None


def _import(module: str) -> ModuleType:
    if module.endswith(".py") or not re.fullmatch(r"[^./\\]+(\.[^./\\]+)*", module):
        raise CommandError(
            f"{module!r} is not a module name. For `make` in envs/maze.py, write envs.maze:make."
        )
    import_from_here()
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise CommandError(
            f"Could not import {module!r}: {error}. "
            "Install it, or run this from the directory that holds it."
        ) from error
    except (Exception, SystemExit) as error:
        message = f"Could not import {module!r}: {one_line(error)}"
        raise CommandError(message, where=fault_of(error).where) from error


def _suggestion(name: str, known: Iterable[str]) -> str | None:
    by_folded = {candidate.casefold(): candidate for candidate in known}
    matches = difflib.get_close_matches(name.casefold(), by_folded, cutoff=0.7)
    return f"Did you mean {' or '.join(by_folded[m] for m in matches)}?" if matches else None
