"""Runs a pool on a thread of its own, so that nothing the pool does can block an event loop."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple

from gymnasium.error import ClosedEnvironmentError

from stepwell._adapters.aio.free_envs import FreeEnvs
from stepwell._backends.process.link import readable
from stepwell._backends.wakeup import Wakeup
from stepwell._envs import alarms
from stepwell._pool.one_by_one import OneByOnePool, Prepared

_LONGEST_SLEEP = 3600.0

_Outcome = tuple[asyncio.Future[Any], Any, BaseException | None]


class _Request(NamedTuple):
    env_id: int
    prepare: Callable[[OneByOnePool], Prepared | None]
    """Returns `None` if there is no command to run."""
    waiter: asyncio.Future[Any] | None


class Driver:
    """Builds a pool, runs each environment's requests in their order, and closes the pool.

    A request is carried out even if its waiter is cancelled, and its result goes to no other.

    Attributes:
        built: Gives the pool, or the error of building it.
        closed: Is done once the pool has been closed, with any error of that.
    """

    def __init__(self, build: Callable[[], OneByOnePool]) -> None:
        self.built: Future[OneByOnePool] = Future()
        self.closed: Future[None] = Future()
        for future in (self.built, self.closed):
            future.set_running_or_notify_cancel()  # So that a cancelled waiter can't cancel them.
        self.free = FreeEnvs()
        self._inbox: deque[_Request] = deque()
        self._queued: dict[int, deque[_Request]] = {}
        """By environment that is busy, its requests, of which the first is running."""
        self._running: dict[int, Prepared] = {}
        self._outcomes: list[_Outcome] = []
        self._wakeup = Wakeup()
        self._loop_to_wake: asyncio.AbstractEventLoop | None = None
        self._error: BaseException | None = None
        """Why no more requests are taken."""
        self._patience: float | None = None
        self._thread = threading.Thread(None, self._run, "stepwell-pool", (build,), daemon=True)
        self._thread.start()

    def request(
        self, env_id: int, prepare: Callable[[OneByOnePool], Prepared]
    ) -> asyncio.Future[Any]:
        """Queue a request, and return the future of its result. Call it from an event loop."""
        loop = asyncio.get_running_loop()
        waiter = loop.create_future()
        self._inbox.append(_Request(env_id, prepare, waiter))
        if self._error:
            waiter.cancel()
            raise self._error.with_traceback(None)
        if self._loop_to_wake is not loop:
            # The requests of all tasks that are ready now then travel together.
            self._loop_to_wake = loop
            loop.call_soon(self._wake)
        return waiter

    def release(self, env_id: int) -> None:
        """Free an environment once its earlier requests are done."""
        self._inbox.append(_Request(env_id, lambda pool: pool.prepare_recycling(env_id), None))
        self._inbox.append(_Request(env_id, lambda pool: self.free.give(env_id), None))
        self._wakeup.set()

    def stop(self, patience: float | None = None) -> None:
        """Begin to close the pool. Requests that are not done get an error."""
        if not self._error:
            self._patience, self._error = patience, ClosedEnvironmentError("the pool is closed")
            self._wakeup.set()

    def stop_and_wait(self) -> None:
        self.stop()
        self._thread.join()

    def _wake(self) -> None:
        self._loop_to_wake = None
        self._wakeup.set()

    def _run(self, build: Callable[[], OneByOnePool]) -> None:
        try:
            pool = build()
        except BaseException as error:
            self._end(error)
            self._wakeup.close()
            self.built.set_exception(error)
            self.closed.set_result(None)
            return
        for env_id in range(pool.num_envs):
            self.free.give(env_id)
        self.built.set_result(pool)
        try:
            self._serve(pool)
        except BaseException as error:
            self._end(error)
        else:
            self._end(ClosedEnvironmentError("the pool is closed"))
        self._wakeup.close()
        try:
            pool.close(self._patience)
        except BaseException as error:
            self.closed.set_exception(error)
        else:
            self.closed.set_result(None)

    def _serve(self, pool: OneByOnePool) -> None:
        while not self._error:
            ready = [it for it, prepared in self._running.items() if prepared.future.done]
            for env_id in ready:
                self._settle(self._queued[env_id].popleft(), self._running.pop(env_id).result)
            while self._inbox:
                request = self._inbox.popleft()
                if request.env_id not in self._queued:
                    self._queued[request.env_id] = deque()
                    ready.append(request.env_id)
                self._queued[request.env_id].append(request)
            self._start(pool, ready)
            self._deliver()
            if self._running:
                pool.wait_until(self._has_work, self._wakeup)
            elif not self._has_work():
                readable([self._wakeup.reader], _LONGEST_SLEEP)

    def _has_work(self) -> bool:
        self._wakeup.clear()
        is_asked = bool(self._inbox or self._error)
        return is_asked or any([prepared.future.done for prepared in self._running.values()])

    def _start(self, pool: OneByOnePool, env_ids: list[int]) -> None:
        """Start the next request of each of these environments, none of which is running one."""
        futures = []
        for env_id in env_ids:
            queue = self._queued[env_id]
            while queue and env_id not in self._running:
                try:
                    prepared = queue[0].prepare(pool)
                except Exception as error:
                    self._refuse(queue.popleft(), error)
                    continue
                if prepared:
                    self._running[env_id] = prepared
                    futures.append(prepared.future)
                else:
                    queue.popleft()
            if not queue:
                del self._queued[env_id]
        if futures:
            pool.start(futures)

    def _settle(self, request: _Request, result: Callable[[], Any]) -> None:
        try:
            value = result()
            alarms.check()
        except Exception as error:
            self._refuse(request, error)
        else:
            if request.waiter is not None:
                self._outcomes.append((request.waiter, value, None))

    def _refuse(self, request: _Request, error: BaseException) -> None:
        if isinstance(error, StopIteration):  # A future refuses it, as a coroutine does.
            error, cause = RuntimeError("the environment raised StopIteration"), error
            error.__cause__ = cause
        if request.waiter is not None:
            self._outcomes.append((request.waiter, None, error))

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
        for queue in (*self._queued.values(), self._inbox):
            while queue:
                self._refuse(queue.popleft(), error)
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
