"""Defines the interface to an environment object, wherever it lives, and operates a local one."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, Protocol

from gymnasium import Env, Wrapper
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit
from numpy.random import Generator

from stepwell._buffers.agent_spaces import AnyValue
from stepwell._protocol.payloads import Payload
from stepwell._protocol.replies import Description
from stepwell._protocol.settings import Setting
from stepwell._protocol.state import GeneratorState
from stepwell._util.attributes import (
    call_attribute,
    core_of,
    get_attribute,
    set_attribute,
)
from stepwell._util.generators import bit_generator_named
from stepwell._worker.envs import mujoco_rendering
from stepwell._worker.envs.agents import AgentsAdapter, is_multi_agent, is_turn_based
from stepwell._worker.envs.carry.originals import Originals
from stepwell._worker.envs.global_generators import Stream
from stepwell._worker.envs.parallel_agents import ParallelEnvAdapter
from stepwell._worker.envs.turn_based import TurnBasedAdapter

_ADDED_BY_MAKE = TimeLimit, OrderEnforcing, PassiveEnvChecker


class Instance(Protocol):
    """Operates one environment object, which may be on another thread or in another process."""

    @property
    def step(self) -> Callable[[Any], Any]: ...

    def describe(self) -> Description: ...

    def reset(self, seed: int | None, options: Payload | None) -> tuple[Any, Any]: ...

    def run(self, function: Callable[[Any, Any], Any], argument: Payload) -> Any:
        """Return `function(env, argument)`, called where the environment object is."""

    def carry(self, function: Callable[[Any, Any, Originals], Any], request: Any) -> Any:
        """Return `function(env, request, originals)`, which takes or puts carried state."""

    def apply(self, setting: Setting) -> Any:
        """Set an attribute or call a method, as the setting says, and return any result."""

    def generator_state(self) -> GeneratorState:
        """Return the state of the environment's `np_random`, or `None` if it can't be restored."""

    def set_generator_state(self, state: GeneratorState, seed: int | None = None) -> None:
        """Set the state of `np_random`, and seed the global generators' stream with any `seed`."""

    def close(self) -> None: ...


class LocalInstance:
    """Implements `Instance` for an environment object that is called directly.

    Attributes:
        place: The `env_id`, and which of that environment's copies this is.
    """

    def __init__(
        self,
        env: Any,
        place: tuple[int, int],
        vector_rewards: bool,
        stream: Stream | None,
        plain: Callable[[Callable[..., Any]], Callable[..., Any]],
    ) -> None:
        """`plain` is applied to every function that may be one of the environment's own."""
        agents: AgentsAdapter | None = None
        if is_multi_agent(env):
            adapter = TurnBasedAdapter if is_turn_based(env) else ParallelEnvAdapter
            agents = adapter(env, vector_rewards, plain)
        self.place = place
        self.step: Callable[[Any], Any] = agents.step if agents else plain(env.step)
        if stream:
            self.step = stream.bind(self.step)
        self._reset: Callable[..., Any] = agents.reset if agents else plain(env.reset)
        self._agents = agents
        self._plain = plain
        self._env = env
        self._core = core_of(env)
        self._stream = stream
        self._activate: Callable[[], object] = stream.activate if stream else bool
        self._originals = Originals(place[0])
        mujoco_rendering.register(self._core)

    def describe(self) -> Description:
        if self._agents:
            return self._agents.describe()
        env = self._env
        reward_space = None
        with suppress(AttributeError):
            reward_space = get_attribute(env, "reward_space")
        layers = [env]
        while isinstance(layers[-1], Wrapper):
            layers.append(layers[-1].env)
        limits = [layer._max_episode_steps for layer in layers if isinstance(layer, TimeLimit)]
        return Description(
            _space(env, "observation_space"),
            _space(env, "action_space"),
            reward_space,
            dict(getattr(env, "metadata", {})),
            getattr(env, "render_mode", None),
            self._core.spec if isinstance(self._core, Env) else None,
            max_episode_steps=min(limits, default=None),
            wrappers=tuple(it.__name__ for it in map(type, layers[:-1]) if _is_users(it)),
        )

    def reset(self, seed: int | None, options: Payload | None) -> tuple[Any, Any]:
        self._activate()
        if seed is None and options is None:
            observation, info = self._reset()
        else:
            if seed is not None and self._stream:
                self._stream.follow(seed, self.place[0])
            given = {"seed": seed, "options": options and options.open()}
            if not isinstance(self._env, Env):  # Its `reset` may lack one of them.
                given = {name: value for name, value in given.items() if value is not None}
            observation, info = self._reset(**given)
        return observation, info

    def run(self, function: Callable[[Any, Any], Any], argument: Payload) -> Any:
        self._activate()
        return self._plain(function)(self._env, argument.open())

    def carry(self, function: Callable[[Any, Any, Originals], Any], request: Any) -> Any:
        return function(self._env, request, self._originals)

    def apply(self, setting: Setting) -> Any:
        self._activate()
        if setting.method == "call":
            args, kwargs = setting.payload.open()
            return self._plain(call_attribute)(self._env, (setting.name, args, kwargs))
        set_attribute(self._env, setting.name, setting.payload.open())
        return None

    def generator_state(self) -> GeneratorState:
        generator = getattr(self._core, "np_random", None)
        return generator.bit_generator.state if type(generator) is Generator else None  # type: ignore[return-value]

    def set_generator_state(self, state: GeneratorState, seed: int | None = None) -> None:
        if seed is not None and self._stream:
            self._stream.follow(seed, self.place[0])
        if state is not None:
            own = self.generator_state()
            if own is None or own["bit_generator"] != state["bit_generator"]:
                self._core.np_random = Generator(bit_generator_named(state["bit_generator"])())
            self._core.np_random.bit_generator.state = state

    def close(self) -> None:
        self._activate()
        self._originals.release()
        if hasattr(self._env, "close"):
            with mujoco_rendering.closing(self._core):
                if inspect.iscoroutine(closing := self._plain(self._env.close)()):
                    import asyncio  # Only `close` is async, so there is no loop.

                    asyncio.run(closing)


def _is_users(wrapper: type) -> bool:
    return wrapper not in _ADDED_BY_MAKE and not wrapper.__module__.startswith("stepwell._worker.")


def _space(env: Any, name: str) -> Any:
    """Return one of an environment's spaces, or the stand-in if it declares none."""
    space = getattr(env, name, None)
    return AnyValue() if space is None else space


def bring_up_to_date(instance: Instance, settings: Iterable[Setting]) -> None:
    """Apply the settings to an instance that is about to be reset."""
    for setting in settings:
        try:
            instance.apply(setting)
        except Exception:
            instance.reset(None, None)  # Some make their simulator only in their first reset.
            instance.apply(setting)
