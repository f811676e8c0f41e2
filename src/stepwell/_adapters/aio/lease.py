"""Holds one environment of a pool for one asyncio task."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, Self, TypeVar

from stepwell._adapters.aio.requests import EnvUse, Request
from stepwell.adapting import copy_value

if TYPE_CHECKING:
    from stepwell._adapters.aio.pool import Pool

_Result = TypeVar("_Result")


class Lease:
    """Holds one environment of a pool for the body of an `async with`, as `Pool.lease` returns it.

    Its methods give what the environment's own would. There is no autoreset. A call that is
    cancelled still runs to its end or its deadline, before any later call and before another lease
    gets the environment.

    A failure raises the environment's own error under `on_failure="raise"`, and `EpisodeLostError`
    under `"restart"`. Under `"replay"` the call goes on, unless the episode can't be replayed.
    """

    __module__ = "stepwell.aio"

    def __init__(self, pool: "Pool") -> None:
        self._pool = pool
        self._use: EnvUse | None = None
        self._is_entered = self._has_ended = False

    @property
    def env_id(self) -> int:
        """The environment's index in the pool."""
        return self._checked_use().env_id

    async def reset(
        self, *, seed: int | None = None, options: Mapping[str, Any] | None = None
    ) -> tuple[Any, Any]:
        """Start an episode, and return its first observation and info."""
        return await self._request(EnvUse.reset, seed, options)

    async def step(self, action: Any) -> tuple[Any, Any, Any, Any, Any]:
        """Take one step, and return the observation, reward, terminated, truncated and info."""
        return await self._request(EnvUse.step, action)

    async def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call any other method, async or not. An attribute that is no method is returned."""
        if name in ("reset", "step", "close"):
            raise ValueError(f"call can't be used for {name}, which the pool must know of")
        return await self._request(EnvUse.call, name, args, kwargs, False)

    async def __aenter__(self) -> Self:
        if self._is_entered:
            raise RuntimeError("a lease is for one `async with`; call pool.lease() for another")
        self._is_entered = True
        driver = self._pool._open_driver()
        request = driver.free.ask()
        try:
            if not request.done():
                await asyncio.wrap_future(request)
        except BaseException:
            driver.free.withdraw(request)
            raise
        self._use = driver.use(request.result())
        return self

    async def __aexit__(self, *exception: object) -> None:
        use, self._has_ended = self._checked_use(), True
        self._pool._open_driver().release(use)

    def _request(self, method: Callable[..., Request], *arguments: Any) -> Awaitable[_Result]:
        use = self._checked_use()
        driver = self._pool._open_driver()
        arguments = copy_value(arguments)  # Other tasks run before the driver reads them.
        return driver.request(use.env_id, method(use, *arguments))

    def _checked_use(self) -> EnvUse:
        if self._use is None:
            raise RuntimeError("this lease has no environment yet; use `async with pool.lease()`")
        if self._has_ended:
            raise RuntimeError(
                f"this lease of environment {self._use.env_id} has ended, and another task may "
                "have that now; use it only within its `async with`"
            )
        return self._use
