"""One environment object, and the interface behind which it may live in another process."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any, Protocol

from gymnasium import Wrapper
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit
from numpy.random import BitGenerator, Generator

from stepwell._shard.attributes import get_attribute, set_attribute
from stepwell._shard.global_generators import GlobalGenerators
from stepwell._shard.messages import Description, GeneratorState, Loose, Parcel
from stepwell._shard.settings import Setting
from stepwell._shard.team import Team, is_multi_agent

_ADDED_BY_MAKE = TimeLimit, OrderEnforcing, PassiveEnvChecker
_BIT_GENERATORS = {kind.__name__: kind for kind in BitGenerator.__subclasses__()}


class Instance(Protocol):
    @property
    def step(self) -> Callable[[Any], Any]: ...

    def describe(self) -> Description: ...

    def reset(self, seed: int | None, options: Parcel | None) -> tuple[Any, Any]: ...

    def call(self, name: str, arguments: Parcel) -> Any: ...

    def run(self, function: Parcel) -> Any: ...

    def get_attr(self, name: str) -> Any: ...

    def apply(self, setting: Setting) -> Any: ...

    def generator_state(self) -> GeneratorState:
        """That of its `np_random`, where `set_generator_state` can restore it."""

    def set_generator_state(self, state: GeneratorState) -> None: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class Copies:
    """Takes a factory's place, to give each of an environment's `prefetch + 1` instances its own.

    Attributes:
        any_thread: Whether, without workers, steps may run on another thread than resets.
    """

    factories: Sequence[Callable[[], Any]]
    any_thread: bool = False

    def __call__(self) -> Any:
        return self.factories[0]()


class Builder:
    """Runs factories in this process, and refuses to let two indices share an environment."""

    def __init__(
        self,
        vector_rewards: bool,
        generators: GlobalGenerators | None = None,
        clone: Callable[[Any], Any] | None = None,
    ) -> None:
        """The last two are `None` in the caller's process, whose state is not ours to touch."""
        self._vector_rewards = vector_rewards
        self._generators = generators
        self._clone = clone
        self._owners: weakref.WeakValueDictionary[int, LocalInstance] = (
            weakref.WeakValueDictionary()
        )

    def __call__(self, env_id: int, factory: Parcel, copy: int) -> "LocalInstance":
        place = env_id, copy
        env = self._run(factory.open(), copy)
        if self._rival(env, place) and self._clone and isinstance(factory, Loose):
            # A fork's factories were never pickled, so `[lambda: env] * n` still holds one `env`.
            with suppress(Exception):
                env = self._run(self._clone(factory.open()), copy)
        if rival := self._rival(env, place):
            pair = f"environments {rival[0]} and {env_id}"
            if rival[0] == env_id:
                pair = f"environment {env_id} and its spare"
            raise ValueError(f"{pair} are the same instance; each factory must build a new one")
        team = Team(env, self._vector_rewards) if is_multi_agent(env) else None
        instance = LocalInstance(env, team, place, self._generators)
        self._owners[id(env.unwrapped)] = instance
        return instance

    def _run(self, factory: Callable[[], Any], copy: int) -> Any:
        with self._generators.constructing() if self._generators else nullcontext():
            env = factory.factories[copy]() if isinstance(factory, Copies) else factory()
        if not (hasattr(env, "step") and hasattr(env, "unwrapped")):
            raise TypeError(f"the factory returned {env!r}, which is no environment")
        return env

    def _rival(self, env: Any, place: tuple[int, int]) -> tuple[int, int] | None:
        owner = self._owners.get(id(env.unwrapped))
        return owner.place if owner is not None and owner.place != place else None


class LocalInstance:
    def __init__(
        self,
        env: Any,
        team: Team | None,
        place: tuple[int, int],
        generators: GlobalGenerators | None,
    ) -> None:
        """`place` is the environment's index, and which of its copies this is."""
        self.place = place
        self.step: Callable[[Any], Any] = (team or env).step
        self._reset = (team or env).reset
        self._team = team
        self._env = env
        self._core = env.unwrapped
        self._generators = generators

    def describe(self) -> Description:
        if self._team:
            return self._team.describe()
        env = self._env
        has_rewards = env.has_wrapper_attr("reward_space")
        layers = [env]
        while isinstance(layers[-1], Wrapper):
            layers.append(layers[-1].env)
        limits = [layer._max_episode_steps for layer in layers if isinstance(layer, TimeLimit)]
        return Description(
            env.observation_space,
            env.action_space,
            env.get_wrapper_attr("reward_space") if has_rewards else None,
            dict(env.metadata),
            env.render_mode,
            env.unwrapped.spec,
            max_episode_steps=min(limits, default=None),
            wrappers=tuple(
                type(it).__name__ for it in layers[:-1] if type(it) not in _ADDED_BY_MAKE
            ),
        )

    def reset(self, seed: int | None, options: Parcel | None) -> tuple[Any, Any]:
        if seed is None and options is None:
            observation, info = self._reset()
        else:
            if seed is not None and self._generators:
                self._generators.follow(seed, self.place[0])
            observation, info = self._reset(seed=seed, options=options and options.open())
        return observation, info

    def call(self, name: str, arguments: Parcel) -> Any:
        attribute = self.get_attr(name)
        if not callable(attribute):
            return attribute
        args, kwargs = arguments.open()
        return attribute(*args, **kwargs)

    def run(self, function: Parcel) -> Any:
        return function.open()(self._env)

    def get_attr(self, name: str) -> Any:
        return get_attribute(self._env, name)

    def apply(self, setting: Setting) -> Any:
        if setting.method == "call":
            return self.call(setting.name, setting.payload)
        set_attribute(self._env, setting.name, setting.payload.open())
        return None

    def generator_state(self) -> GeneratorState:
        generator = getattr(self._core, "np_random", None)
        return generator.bit_generator.state if type(generator) is Generator else None  # type: ignore[return-value]

    def set_generator_state(self, state: GeneratorState) -> None:
        if state is not None:
            own = self.generator_state()
            if own is None or own["bit_generator"] != state["bit_generator"]:
                self._core.np_random = Generator(_BIT_GENERATORS[state["bit_generator"]]())
            self._core.np_random.bit_generator.state = state

    def close(self) -> None:
        self._env.close()


def bring_up_to_date(instance: Instance, settings: Iterable[Setting]) -> None:
    """For an instance that is about to be reset."""
    for setting in settings:
        try:
            instance.apply(setting)
        except Exception:
            instance.reset(None, None)  # Some make their simulator only in their first reset.
            instance.apply(setting)
