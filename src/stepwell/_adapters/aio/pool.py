"""A pool whose environments are leased to asyncio tasks."""

import asyncio
import weakref
from collections.abc import Generator, Iterable
from multiprocessing.util import Finalize
from types import TracebackType
from typing import Any, Self, Unpack

from gymnasium import Space
from gymnasium.vector import AutoresetMode

import stepwell
from stepwell import PoolOptions
from stepwell._adapters.aio.driver import Driver
from stepwell._adapters.aio.lease import Lease
from stepwell._adapters.fixed_options import for_trainer
from stepwell._adapters.logs import NotHiding
from stepwell._util import alarms
from stepwell.adapting import EnvFactory, checked_factories, copy_value, resolve


class Pool:
    """Leases environments to any number of asyncio tasks, and never blocks their event loop.

    Open it with `async with`, or await it and later its `close`.

    Example:
        >>> import asyncio, gymnasium, stepwell.aio
        >>> async def main():
        ...     env_fns = [lambda: gymnasium.make("CartPole-v1")] * 4
        ...     async with stepwell.aio.Pool(env_fns, threads=True) as pool, pool.lease() as env:
        ...         await env.reset(seed=0)
        ...         return (await env.step(1))[1]
        >>> asyncio.run(main())
        1.0

    Args:
        env_fns: Functions that each build one environment.
        **options: See `PoolOptions`. There is no autoreset, and a seed is used as it is given, so
            `autoreset_mode`, `seeding` and `prefetch` can't be changed.
    """

    __module__ = "stepwell.aio"

    def __init__(self, env_fns: Iterable[EnvFactory], **options: Unpack[PoolOptions]) -> None:
        fixed = for_trainer(options, "stepwell.aio.Pool", AutoresetMode.DISABLED)
        if resolve(fixed)["seeding"] != "index":
            raise ValueError(
                "a lease's reset gets its seed as it is given, so stepwell.aio.Pool can't take "
                'prefetch or seeding="episode"'
            )
        if fixed.get("workers") == 0:
            alarms.watch()  # The environments then run on the driver's thread.
        factories = checked_factories(env_fns)
        self.num_envs = len(factories)
        self._arguments = factories, fixed
        self._driver: Driver | None = None

    @property
    def single_observation_space(self) -> Space[Any]:
        """The space of one environment's observations."""
        return self._engine().single_observation_space

    @property
    def single_action_space(self) -> Space[Any]:
        """The space of one environment's actions."""
        return self._engine().single_action_space

    def lease(self) -> Lease:
        """Return a context that waits for a free environment, and holds it until its end."""
        return Lease(self)

    async def broadcast(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method that changes a setting on every environment, and on later instances too.

        An environment that is leased gets the call between two of its lease's.
        """
        args, kwargs = copy_value((args, kwargs))  # Other tasks run before the driver reads them.
        driver = self._open_driver()
        calls = [driver.use(it).call(name, args, kwargs, True) for it in range(self.num_envs)]
        each = [driver.request(env_id, call) for env_id, call in enumerate(calls)]
        return await asyncio.gather(*each)

    def statistics(self) -> stepwell.Statistics:
        """Return counts of failures, and where the time went."""
        return self._engine().statistics()

    async def close(self, timeout: float | None = None) -> None:
        """Close the pool, as `stepwell.Pool.close` does. It goes on even if this is cancelled.

        Calls and leases that are still waiting raise `ClosedEnvironmentError`.
        """
        if self._driver is not None:
            self._driver.stop(timeout)
            await asyncio.wrap_future(self._driver.closed)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        if self._driver is None:
            self._driver = driver = Driver(*self._arguments)
            weakref.finalize(self, driver.stop)
            # At exit this comes before the engine's own closing, which is for the driver's thread.
            at_exit = Finalize(None, driver.stop_and_wait, exitpriority=11)
            driver.closed.add_done_callback(lambda _: at_exit.cancel())
        try:
            await asyncio.wrap_future(self._driver.built)
        except asyncio.CancelledError:
            self._driver.stop()
            raise
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        with NotHiding(error):
            await self.close()

    def __repr__(self) -> str:
        return f"aio.Pool(num_envs={self.num_envs})"

    def _open_driver(self) -> Driver:
        if self._driver is None or not self._driver.built.done():
            raise RuntimeError("the pool is not open yet; use `async with pool`, or `await pool`")
        return self._driver

    def _engine(self) -> stepwell.Pool:
        return self._open_driver().built.result()
