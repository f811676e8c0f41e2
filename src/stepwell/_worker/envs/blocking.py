"""Gives an async environment an event loop of its own, so that code without one can step it."""

import asyncio
import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from stepwell._util.attributes import layers_of
from stepwell._worker.envs.async_envs import build_async
from stepwell._worker.envs.awaiting import PlainCall, waiting
from stepwell._worker.envs.builder import is_async, lacks_event_loop

_MARK = "_has_own_event_loop"


def blocking(make_env: Callable[[], Any]) -> Any:
    """Build an environment whose methods return their results, whether or not it is async."""
    if _loop_is_running():  # A pool has built it as a task.
        return make_env()
    try:
        built = make_env()
    except RuntimeError as error:
        if not lacks_event_loop(error):
            raise
    else:
        is_plain = not inspect.iscoroutine(built) and not any(map(is_async, layers_of(built)))
        if is_plain or has_own_event_loop(built):
            return built

        def make_env() -> Any:
            return built

    runner = asyncio.Runner()
    env = _run(runner, build_async, make_env)
    for name in ("reset", "step", "render"):
        if hasattr(env, name):
            setattr(env, name, partial(_run, runner, getattr(env, name)))
    env.close = partial(_close, runner, getattr(env, "close", bool))
    setattr(env, _MARK, True)
    return env


def has_own_event_loop(env: Any) -> bool:
    """Return whether this is an async environment that `blocking` has built."""
    return bool(inspect.getattr_static(env, _MARK, False))


def _run(runner: asyncio.Runner, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    async def call() -> Any:
        return await PlainCall(partial(waiting(method), *args, **kwargs))

    # The environment may await its own methods.
    return method(*args, **kwargs) if _loop_is_running() else runner.run(call())


def _close(runner: asyncio.Runner, close: Callable[[], Any]) -> Any:
    if _loop_is_running():
        return close()
    with runner:
        return _run(runner, close)


def _loop_is_running() -> bool:
    with suppress(RuntimeError):
        return bool(asyncio.get_running_loop())
    return False
