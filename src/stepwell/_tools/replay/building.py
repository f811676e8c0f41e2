"""Builds the environment of a failure file, from what the command line names."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import TimeLimit

from stepwell._adapters.env_proxy import is_wrapped
from stepwell._pool.storage.failure_file import FailureFile, Recipe
from stepwell._pool.storage.replay_command import PLACEHOLDER, RECORDERS
from stepwell._tools.environments import find, refuses_arguments, resolve
from stepwell._tools.errors import CommandError

_LIMIT = "max_episode_steps"


@dataclass(frozen=True)
class Naming:
    """The options of `stepwell replay` that say which environment to build."""

    env: str | None
    entry_point: str | None
    wrappers: Sequence[str]
    kwargs: dict[str, Any]
    renders: bool

    def left_out(self, stored: FailureFile) -> list[str]:
        """Return the recorded wrappers that these options don't supply."""
        if self.env or self.wrappers or stored.recipe is None:
            return []
        return [name for name in map(str, stored.recipe.wrappers) if name not in RECORDERS]


def build(stored: FailureFile, naming: Naming, say: Callable[[str], None]) -> Any:
    """Build a failure file's environment with the named wrappers. Remarks go to `say`."""
    env = _unwrapped(stored, naming, say)
    recorded = list(stored.wrappers)
    for name in naming.wrappers:
        call = next((each for each in recorded if each.name == name), None)
        if call is None:
            env = find(name)(env)
        else:
            recorded.remove(call)  # One class may wrap twice, with other arguments.
            env = find(name)(*call.args, env, **call.kwargs)
    return env


def _unwrapped(stored: FailureFile, naming: Naming, say: Callable[[str], None]) -> Any:
    recipe, name = stored.recipe, naming.env
    rendering: dict[str, Any] = {"render_mode": "rgb_array"} if naming.renders else {}
    if name == PLACEHOLDER:
        raise CommandError(f"Replace {name} with a function that builds the environment.")
    if naming.entry_point and recipe is None:
        raise CommandError("The file has no id for --entry-point; pass --env module:factory.")
    if name is None:
        # A colon would name a module to import, and a file must not get code run.
        if recipe is None or ":" in recipe.env_id:
            raise CommandError("The file names no environment id; pass --env module:factory.")
        if naming.entry_point:
            return gymnasium.make(
                _spec(recipe, find(naming.entry_point)), **naming.kwargs | rendering
            )
        try:
            return resolve(recipe.env_id, recipe.kwargs | naming.kwargs | rendering).make()
        except CommandError as error:
            advice = f"If a module of yours registers it, pass --env module:{recipe.env_id}."
            raise CommandError(f"{error} {advice}") from None

    if resolve(name).env_id:
        return resolve(name, (recipe.kwargs if recipe else {}) | naming.kwargs | rendering).make()
    factory = find(name)
    if recipe and naming.entry_point:
        spec = _spec(recipe, find(naming.entry_point))
        gymnasium.registry.setdefault(recipe.env_id, spec)
    own = naming.kwargs | _accepted(factory, rendering, by_name=True)
    if stored.factory and stored.factory.name == name:
        return factory(*stored.factory.args, **stored.factory.kwargs | own)
    return _with_recorded_arguments(stored, factory, own, say)


def _with_recorded_arguments(
    stored: FailureFile, factory: Any, own: dict[str, Any], say: Callable[[str], None]
) -> Any:
    """Call a factory that the pool did not use, with the recorded arguments that it takes.

    It may have the others built in.
    """
    recipe = stored.recipe
    recorded = dict(recipe.kwargs) if recipe else {}
    limit = recorded.pop(_LIMIT, -1)
    recorded |= stored.factory.kwargs if stored.factory else {}
    taken = _accepted(factory, recorded, by_name=False)
    taken |= _accepted(factory, {_LIMIT: limit} if limit != -1 else {}, by_name=True)
    try:
        env = factory(**taken | own)
    except TypeError as error:
        if not (taken and refuses_arguments(error)):
            raise
        env, taken = factory(**own), {}
    if unused := [key for key in recorded if key not in taken | own]:
        say(f"The factory does not take these recorded arguments: {', '.join(unused)}.")
    if limit != -1 and isinstance(env, gymnasium.Env) and not is_wrapped(TimeLimit, env):
        env = TimeLimit(env, limit)
    return env


def _spec(recipe: Recipe, entry_point: Any) -> EnvSpec:
    kwargs = dict(recipe.kwargs)
    limit = kwargs.pop(_LIMIT, -1)
    return EnvSpec(
        recipe.env_id,
        entry_point,
        max_episode_steps=None if limit == -1 else limit,
        disable_env_checker=not recipe.checked,
        kwargs=kwargs,
    )


def _accepted(function: Any, kwargs: dict[str, Any], by_name: bool) -> dict[str, Any]:
    """Return the keywords that `function` takes. With `by_name`, its `**kwargs` do not count."""
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:
        return {}
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values()) and not by_name
    return {key: value for key, value in kwargs.items() if takes_any or key in parameters}
