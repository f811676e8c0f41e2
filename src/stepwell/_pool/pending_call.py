"""The public future of work that a pool has been sent, and the wait for several of them."""

import math
import weakref
from collections.abc import Callable
from itertools import repeat
from operator import attrgetter
from time import monotonic
from types import SimpleNamespace
from typing import Any, Generic, TypeVar

from stepwell._backends.handle import Future
from stepwell._backends.wakeup import Wakeup
from stepwell._pool.worker_group import WorkerGroup

_Result = TypeVar("_Result")
_DONE = SimpleNamespace(done=True)
_UNKNOWN: Any = object()
_may_be_done = attrgetter("_only.done")


class PendingCall(Generic[_Result]):
    """The future of work in the workers, as `Pool.send` and the other `send_` methods return it.

    Dropping it does not stop the work. The results of a step or reset are taken once, by `result`
    or by `Pool.recv`, and its environments are in flight until then.
    """

    __module__ = "stepwell"
    __slots__ = ("_finish", "_futures", "_only", "_result", "_waiter")

    def __init__(
        self, waiter: "Waiter", futures: list[Any], finish: Callable[[Any, float | None], _Result]
    ) -> None:
        """`finish` is given the futures and a timeout, and returns the result."""
        self._waiter, self._futures, self._finish = waiter, futures, finish
        self._only: Any = futures[0] if len(futures) == 1 else _DONE
        """Rules out most of many calls quickly, by not being done."""
        self._result: _Result = _UNKNOWN

    def done(self) -> bool:
        """Return whether the work has finished or failed, so that `result` would not wait."""
        return self._is_done() or self._waiter.poll(self)

    def result(self, timeout: float | None = None) -> _Result:
        """Wait for the work, and return or raise what the method without `send` would have.

        Raises:
            TimeoutError: It took over `timeout` seconds. The result can be asked for again.
            NoAsyncCallError: `recv` or `discard` has taken some of these environments.
        """
        with self._waiter.guard:
            if self._result is _UNKNOWN:
                self._waiter.begin(is_waiting=not self._is_done())
                self._result = self._finish(self._futures, timeout)
                self._only = _DONE  # A rollout's future would keep its store from being used again.
            return self._result

    def _is_done(self) -> bool:
        is_done = True
        for future in self._futures:
            if not future.done:
                is_done = False
            elif future.error:
                return True
        return is_done


class Waiter:
    """Starts the work that a pool is sent, and waits for its futures.

    Attributes:
        held: Within `Pool.together`, the commands that have yet to be submitted.
    """

    def __init__(self, group: WorkerGroup, closed_error: Callable[[], Exception]) -> None:
        self.guard, self.closed_error = group.guard, closed_error
        self.held: list[Future] | None = None
        self._group = group
        self._wakeup: Wakeup | None = None
        self._is_woken = self._is_closed = False

    def submit(self, futures: list[Future]) -> None:
        if self.held is None:
            self._group.submit(futures)
            self._group.leave_running(futures)
        else:
            self.held += futures

    def begin(self, is_waiting: bool = True) -> None:
        """Check that the pool is open, and submit what is held, as a wait may be for that."""
        if self._is_closed:
            raise self.closed_error()
        if is_waiting and self.held:
            self.submit_held([])

    def submit_held(self, then: list[Future] | None) -> None:
        held, self.held = self.held, then
        if not held or self._is_closed:
            return
        try:
            self._group.submit(held)
            self._group.leave_running(held)
        except BaseException as error:
            for future in held:  # Their sends have returned, and nothing else would end a wait.
                if not future.done:
                    future.error, future.done = error, True
            raise

    def poll(self, call: PendingCall[Any]) -> bool:
        """Take the replies that are there, and return whether the call is then done."""
        if self._is_closed:
            return True
        with self.guard:
            self.begin()
            self._group.wait_until(lambda: True, None)
        return call._is_done()

    def wait(
        self, calls: list[PendingCall[_Result]], count: int, timeout: float | None
    ) -> list[PendingCall[_Result]]:
        """Do as `Pool.wait` says."""
        if not {self}.issuperset(map(getattr, calls, repeat("_waiter"), repeat(None))):
            raise ValueError("wait takes only the futures that this pool's send methods returned")
        self.begin()
        if self._wakeup is None:
            self._wakeup = Wakeup()
            weakref.finalize(self, self._wakeup.close).atexit = False
        wakeup, done = self._wakeup, calls[:0]
        deadline = math.inf if timeout is None else monotonic() + timeout

        def is_over() -> bool:
            done[:] = filter(PendingCall._is_done, filter(_may_be_done, calls))
            if len(done) >= count or any([it.error for call in done for it in call._futures]):
                return True
            if self._is_closed:  # By a signal handler.
                raise self.closed_error()
            wakeup.clear()
            if self._is_woken:
                self._is_woken = False
                return True
            # This comes before the group's timeout, whose error a signal handler may raise too.
            return monotonic() >= deadline

        self._group.wait_until(is_over, timeout, wakeup)
        return done

    def wake(self) -> None:
        self._is_woken = True
        if self._wakeup:
            self._wakeup.set()

    def close(self) -> None:
        self._is_closed = True
        if self._wakeup:
            self._wakeup.close()


def results_of(futures: list[Future]) -> tuple[Any, ...]:
    """Return the values that these futures hold, in the order of the call's environments."""
    results: list[Any] = [None] * sum(len(future.part.env_ids) for future in futures)
    for future in futures:
        for position, result in zip(future.part.positions, future.result, strict=True):
            results[position] = result
    return tuple(results)
