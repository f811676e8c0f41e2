"""From the name of an environment on the command line to a factory that workers can run."""

import difflib
import importlib
import importlib.util
import json
import keyword
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import gymnasium
import typer

from stepwell._bench import Workload, one_line
from stepwell._cli.errors import CommandError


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
    """`make` builds one instance, in any process. `env_id` is `None` for a plain factory."""

    name: str
    make: Callable[[], gymnasium.Env[Any, Any]]
    env_id: str | None
    kwargs: Mapping[str, Any]

    @property
    def source(self) -> str:
        """`make`, as Python for the user to copy."""
        make: Any = self.make
        function = "gymnasium.make" if self.env_id else self.name.replace(":", ".")
        arguments = list(map(repr, make.args))
        if all(key.isidentifier() and not keyword.iskeyword(key) for key in make.keywords):
            arguments += [f"{key}={value!r}" for key, value in make.keywords.items()]
        else:
            arguments.append(f"**{make.keywords!r}")
        return f"lambda: {function}({', '.join(arguments)})" if arguments else function

    def workload(self, num_envs: int) -> Workload:
        """Try one instance, and prepare `num_envs` of them for measuring."""
        with self.trying():
            return Workload.probe(self.make, num_envs, env_id=self.env_id, env_kwargs=self.kwargs)

    @contextmanager
    def trying(self) -> Iterator[None]:
        """Turns whatever the environment raises into one line."""
        try:
            yield
        except gymnasium.error.DependencyNotInstalled as error:
            raise CommandError(f"{self.name} needs another package: {error}") from error
        except ModuleNotFoundError as error:
            raise CommandError(f"{self.name} needs {error.name!r}; install it.") from error
        except Exception as error:
            raise CommandError(
                f"Could not build and step {self.name}: {one_line(error)}"
            ) from error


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
    factory = getattr(module, member, None)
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
    """The module that registers `name`, if it needs one, and its full id."""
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
    advice = "If a module registers it, name that too, as in module:id."
    if missing := [suite.distribution for suite in _SUITES if not suite.installed]:
        advice += f" For the ids of {', '.join(missing)}, pip install that package."
    raise CommandError(
        f"No environment is registered as {name!r}. "
        + (_suggestion(name, gymnasium.registry) or advice)
    )


def _registered(name: str) -> str | None:
    """The id that `name` stands for. As in `gymnasium.make`, no version means the newest."""
    if name in gymnasium.registry:
        return name
    versions = [
        spec for spec in gymnasium.registry.values() if spec.id == f"{name}-v{spec.version}"
    ]
    return max(versions, key=lambda spec: spec.version or 0).id if versions else None


def _import(module: str) -> ModuleType:
    if module.endswith(".py") or not all(part.isidentifier() for part in module.split(".")):
        raise CommandError(
            f"{module!r} is not a module name. For `make` in envs/maze.py, write envs.maze:make."
        )
    # An installed command, unlike `python -m`, starts without the current directory on its path.
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise CommandError(
            f"Could not import {module!r}: {error}. "
            "Install it, or run this from the directory that holds it."
        ) from error
    except Exception as error:
        raise CommandError(f"Could not import {module!r}: {one_line(error)}") from error


def _suggestion(name: str, known: Iterable[str]) -> str | None:
    by_folded = {candidate.casefold(): candidate for candidate in known}
    matches = difflib.get_close_matches(name.casefold(), by_folded, cutoff=0.7)
    return f"Did you mean {' or '.join(by_folded[m] for m in matches)}?" if matches else None
