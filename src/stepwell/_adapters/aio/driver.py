"""Runs a pool on a thread of its own, so that nothing the pool does can block an event loop."""

import asyncio
import sys
import threading
from collections import Counter, deque
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from gymnasium.error import ClosedEnvironmentError

from stepwell import PendingCall, Pool
from stepwell._adapters.aio.free_envs import FreeEnvs
from stepwell._adapters.aio.requests import EnvUse, Request
from stepwell._adapters.logs import log_close_error
from stepwell._util import alarms
from stepwell.adapting import EnvFactory, Tree

_Waiter = asyncio.Future[Any] | None
_Outcome = tuple[asyncio.Future[Any], Any, BaseException | None]


class Driver:
    """Builds a pool, runs each environment's requests in their order, and closes the pool.

    A request is carried out even if its waiter is cancelled, and its result goes to no other.

    Attributes:
        built: Gives the pool, or the error of building it.
        closed: Is done once the pool has been closed, with any error of that.
    """

    def __init__(self, env_fns: list[EnvFactory], options: dict[str, Any]) -> None:
        self.built: Future[Pool] = Future()
        self.closed: Future[None] = Future()
        for future in (self.built, self.closed):
            future.set_running_or_notify_cancel()  # So that a cancelled waiter can't cancel them.
        self.free = FreeEnvs()
        self._inbox: deque[tuple[int, Request, _Waiter]] = deque()
        self._queued: list[deque[tuple[Request, _Waiter]]] = [deque() for _ in env_fns]
        """By environment, its requests, of which the first is running."""
        self._running: dict[PendingCall[Any], int] = {}
        self._outcomes: list[_Outcome] = []
        self._pool: Pool | None = None
        self._wakeups: SimpleQueue[None] = SimpleQueue()  # Unlike an event, safe in a finalizer.
        self._resets: Counter[int] = Counter()
        self._recycle_after = options.get("recycle_after")
        if self._recycle_after:  # A reset must not replace the instance that a lease has called.
            options = {**options, "recycle_after": sys.maxsize}
        self._loop_to_wake: asyncio.AbstractEventLoop | None = None
        self._error: BaseException | None = None
        """Why no more requests are taken."""
        self._close_timeout: float | None = None
        self._thread = threading.Thread(
            None, self._run, "stepwell-pool", (env_fns, options), daemon=True
        )
        self._thread.start()

    def use(self, env_id: int) -> EnvUse:
        return EnvUse(self.built.result(), self._observations, env_id)

    def request(self, env_id: int, request: Request) -> asyncio.Future[Any]:
        """Queue a request, and return the future of its result. Call it from an event loop."""
        loop = asyncio.get_running_loop()
        waiter = loop.create_future()
        self._inbox.append((env_id, request, waiter))
        if self._error:
            waiter.cancel()
            raise self._error.with_traceback(None)
        if self._loop_to_wake is not loop:
            # The requests of all tasks that are ready now then travel together.
            self._loop_to_wake = loop
            loop.call_soon(self._wake)
        return waiter

    def release(self, use: EnvUse) -> None:
        """Free an environment once its earlier requests are done."""
        self._inbox.append((use.env_id, self._free(use), None))
        self._wake()

    def stop(self, timeout: float | None = None) -> None:
        """Begin to close the pool. Requests that are not done get an error."""
        if not self._error:
            self._close_timeout, self._error = timeout, ClosedEnvironmentError("the pool is closed")
            self._wake()

    def stop_and_wait(self) -> None:
        self.stop()
        self._thread.join()

    def _wake(self) -> None:
        self._loop_to_wake = None
        self._wakeups.put(None)
        if self._pool:
            self._pool.wake()

    def _free(self, use: EnvUse) -> Request:
        """Close an instance that has had `recycle_after` episodes, and give up its environment."""
        env_id = use.env_id
        self._resets[env_id] += use.resets
        if self._recycle_after and self._resets[env_id] >= self._recycle_after:
            self._resets[env_id] = 0
            yield (future := self.built.result().send_rebuild([env_id]))
            try:
                future.result()
            except Exception as error:
                log_close_error(error)
        self.free.give(env_id)

    def _run(self, env_fns: list[EnvFactory], options: dict[str, Any]) -> None:
        try:
            self._pool = pool = Pool(env_fns, **options)
        except BaseException as error:
            self._end(error)
            self.built.set_exception(error)
            self.closed.set_result(None)
            return
        self._observations = Tree(pool.single_observation_space)
        for env_id in range(pool.num_envs):
            self.free.give(env_id)
        self.built.set_result(pool)
        try:
            self._serve(pool)
        except BaseException as error:
            self._end(error)
        else:
            self._end(ClosedEnvironmentError("the pool is closed"))
        try:
            pool.close(self._close_timeout)
        except BaseException as error:
            self.closed.set_exception(error)
        else:
            self.closed.set_result(None)

    def _serve(self, pool: Pool) -> None:
        while not self._error:
            if self._running:
                ready = [self._running.pop(it) for it in pool.wait(self._running, 1)]
            else:
                self._wakeups.get()
                ready = []
            while not self._wakeups.empty():
                self._wakeups.get()
            while self._inbox and not self._error:
                env_id, request, waiter = self._inbox.popleft()
                if not self._queued[env_id]:
                    ready.append(env_id)
                self._queued[env_id].append((request, waiter))
            with pool.together():
                for env_id in ready:
                    self._advance(env_id)
            self._deliver()

    def _advance(self, env_id: int) -> None:
        """Run an environment's requests until one awaits a future, or none is left."""
        queue = self._queued[env_id]
        while queue:
            request, waiter = queue[0]
            try:
                try:
                    self._running[next(request)] = env_id
                    return
                except StopIteration as stop:
                    result = stop.value
                alarms.check()
            except Exception as error:
                self._settle(waiter, None, error)
            else:
                self._settle(waiter, result, None)
            queue.popleft()

    def _settle(self, waiter: _Waiter, result: Any, error: BaseException | None) -> None:
        if waiter is not None:
            self._outcomes.append((waiter, result, error))

    def _deliver(self) -> None:
        """Give the outcomes to their waiters, with one call to each event loop."""
        by_loop: dict[asyncio.AbstractEventLoop, list[_Outcome]] = {}
        for outcome in self._outcomes:
            by_loop.setdefault(outcome[0].get_loop(), []).append(outcome)
        self._outcomes = []
        for loop, outcomes in by_loop.items():
            with suppress(RuntimeError):  # The loop has been closed.
                loop.call_soon_threadsafe(_set_outcomes, outcomes)

    def _end(self, error: BaseException) -> None:
        """Give this error to every request that is not done, and to all later ones."""
        self._error = error
        self.free.close(error)
        for queue in self._queued:
            while queue:
                self._settle(queue.popleft()[-1], None, error)
        while self._inbox:
            self._settle(self._inbox.popleft()[-1], None, error)
        self._running.clear()
        self._deliver()


def _set_outcomes(outcomes: list[_Outcome]) -> None:
    for waiter, result, error in outcomes:
        if waiter.done():
            continue
        if error is None:
            waiter.set_result(result)
        else:
            waiter.set_exception(error)
