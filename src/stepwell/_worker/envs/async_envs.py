"""Gives an environment with `async def` methods the plain ones that the engine calls."""

import asyncio
import inspect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import gymnasium

from stepwell._util.attributes import layers_of
from stepwell._worker.envs.awaiting import wait_for, waiting
from stepwell._worker.envs.builder import Builder, is_async


class _Awaited(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Waits for an async layer, so that plain wrappers such as `TimeLimit` can wrap it."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return waiting(self.env.reset)(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        return waiting(self.env.step)(action)

    def render(self) -> Any:
        return waiting(self.env.render)()

    def close(self) -> None:
        waiting(self.env.close)()


class AsyncBuilder(Builder):
    """Builds async environments, from factories that may be async too. It needs a `PlainCall`."""

    _plain = staticmethod(waiting)

    def _call(self, factory: Callable[[], Any]) -> Any:
        return build_async(factory)


def build_async(factory: Callable[[], Any]) -> Any:
    """Build an async environment, and make its plain wrappers wait for the layers beneath them."""
    env = factory()
    if inspect.iscoroutine(env):
        env = wait_for(env)
    layers = list(layers_of(env))
    depth = next((at for at, layer in enumerate(layers) if is_async(layer)), None)
    if depth is None and hasattr(env, "step"):
        waiting(getattr(env, "close", bool))()
        raise TypeError(
            f"the step and reset of {env} are plain functions, so it would block the event "
            "loop that other environments or its own factory need; make it async, or give it "
            "a plain factory and a pool of its own"
        )
    if depth and isinstance(layers[depth - 1], gymnasium.Wrapper):
        layers[depth - 1].env = _Awaited(layers[depth])
    return env


def close_unused(env: Any) -> None:
    """Close an async environment that was built without a loop. Errors are ignored."""
    with suppress(Exception):
        if inspect.iscoroutine(closing := env.close()):
            if asyncio._get_running_loop():  # As in a notebook. A thread can't run two.
                with ThreadPoolExecutor(1) as other_thread:
                    other_thread.submit(asyncio.run, closing).result()
            else:
                asyncio.run(closing)
