"""Runs factories, checks what they return, and makes instances of that."""

import inspect
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from stepwell._protocol.payloads import Payload
from stepwell._util.attributes import (
    core_of,
    layers_of,
)
from stepwell._worker.envs.carry.files import Outputs, going_on_with
from stepwell._worker.envs.global_generators import GlobalGenerators, Stream
from stepwell._worker.envs.instance import LocalInstance


class NeedsEventLoopError(Exception):
    """Says that an environment is async, where it was built without an event loop."""

    def __str__(self) -> str:
        return "the environment is async, and needs an event loop"


class SameInstanceError(ValueError):
    """Says that two factories have returned one environment object."""


def is_async(layer: Any) -> bool:
    """Return whether one layer's `step` or `reset` is an `async def`."""
    return any(inspect.iscoroutinefunction(getattr(layer, it, None)) for it in ("step", "reset"))


def lacks_event_loop(error: RuntimeError) -> bool:
    """Return whether an error is asyncio's, as many clients' constructors raise it."""
    return str(error) == "no running event loop"


@dataclass(frozen=True)
class Copies:
    """Gives each of the `prefetch + 1` instances of a one-environment pool a factory of its own.

    The instances take turns in this order. Such a pool starts no worker on this machine: each
    instance gets a process, or a thread with `workers=0`, and the caller drives them.

        pool = Pool([Copies([make_first, make_second])], prefetch=1)

    Attributes:
        factories: A function that builds each instance.
        any_thread: Whether, with `workers=0`, steps may run on another thread than resets.
    """

    factories: Sequence[Callable[[], Any]]
    any_thread: bool = False

    def __call__(self) -> Any:
        return self.factories[0]()


class Builder:
    """Runs factories in this process, and refuses to let two instances share an environment object.

    `streams` is `None` for a pool in the caller's process, whose state it must not change.

    Attributes:
        on_built: Is given each new environment's layers.
    """

    def __init__(self, vector_rewards: bool, streams: GlobalGenerators | None = None) -> None:
        self.on_built: Callable[[Sequence[Any]], None] | None = None
        self._vector_rewards = vector_rewards
        self._streams = streams
        self._owners: weakref.WeakValueDictionary[int, LocalInstance] = (
            weakref.WeakValueDictionary()
        )

    def __call__(
        self, env_id: int, factory: Payload, copy: int, goes_on_with: Outputs = Outputs.NONE
    ) -> LocalInstance:
        """Build an instance. `copy` says which of the environment's `prefetch + 1` it is.

        `goes_on_with` says which files an earlier instance has written.
        """
        place = env_id, copy
        if self._streams:
            self._streams.spare.activate()  # An import may seed.
        opened = _opened(factory)
        stream = self._streams.new() if self._streams else None
        env = self._run(opened, copy, goes_on_with, stream)
        if other := self._other_owner(env, place):
            pair = f"environments {other[0]} and {env_id}"
            if other[0] == env_id:
                pair = f"environment {env_id} and its spare"
            raise SameInstanceError(
                f"{pair} are the same instance; each factory must build a new one"
            )
        instance = LocalInstance(env, place, self._vector_rewards, stream, self._plain)
        self._owners[id(core_of(env))] = instance
        if self.on_built:
            self.on_built(list(layers_of(env)))
        return instance

    def _run(
        self, factory: Callable[[], Any], copy: int, goes_on_with: Outputs, stream: Stream | None
    ) -> Any:
        with going_on_with(goes_on_with), stream.constructing() if stream else nullcontext():
            env = self._call(factory.factories[copy] if isinstance(factory, Copies) else factory)
        if isinstance(env, type) or not (hasattr(env, "step") and hasattr(env, "reset")):
            raise TypeError(f"the factory returned {env!r}, which is no environment")
        return env

    def _call(self, factory: Callable[[], Any]) -> Any:
        """Return what a factory builds, or raise `NeedsEventLoopError` if either is async."""
        try:
            env = factory()
        except RuntimeError as error:
            if lacks_event_loop(error):
                raise NeedsEventLoopError from error
            raise
        if inspect.iscoroutine(env):
            env.close()
            raise NeedsEventLoopError
        if any(map(is_async, layers_of(env))):
            from stepwell._worker.envs.async_envs import close_unused

            close_unused(env)
            raise NeedsEventLoopError
        return env

    @staticmethod
    def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
        """Return a function that gives the result of `function`, even if that is async."""
        return function

    def _other_owner(self, env: Any, place: tuple[int, int]) -> tuple[int, int] | None:
        """Return the place of another instance that already holds `env`, if there is one."""
        owner = self._owners.get(id(core_of(env)))
        return owner.place if owner is not None and owner.place != place else None


def _opened(factory: Payload) -> Any:
    """Unpack a factory, and add advice to the error if this process can't import it."""
    try:
        return factory.open()
    except (ImportError, AttributeError) as error:
        error.add_note(
            "A worker is a fresh interpreter, and imports what the factory refers to by its name. "
            "Put that in a module on sys.path."
        )
        raise
