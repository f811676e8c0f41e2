"""Presents the subworkers in another backend's workers to a pool, as a worker for each environment.

The pool so queues, times, replaces and replays one environment as it does any worker.
"""

import itertools
from bisect import bisect
from collections.abc import Iterable, Iterator, Sequence
from time import monotonic
from typing import Any

from stepwell._backends.base import Backend
from stepwell._backends.handle import WorkerHandle
from stepwell._backends.inline import InlineBackend
from stepwell._backends.local_copy import LocalCopy
from stepwell._backends.process.backend import ProcessBackend
from stepwell._backends.subworkers.remote import RemoteDispatcher, RemoteSubworker
from stepwell._backends.subworkers.subworker import AS_BYTES, AS_THEY_ARE
from stepwell._backends.wakeup import Wakeup
from stepwell._buffers.table import Schema
from stepwell._protocol.commands import Attach, Command
from stepwell._protocol.config import WorkerSpec
from stepwell._protocol.replies import Failure, SharingProblem

# Where new orders can't end a worker's wait, they are late by at most this.
_RAY_PATIENCE, _INLINE_PATIENCE = 0.01, 0.002
_AWAY_SECONDS = 0.005
_PROMPT_REPLY_SECONDS = 0.05


class SubworkerBackend:
    """The `Backend` for `threads=True` and for async environments. A worker's index is its env_id.

    Attributes:
        inner: The backend of the real workers, of which `specs` describes each.
        answered: The subworkers that have replies for the pool to take.
        overdue: By subworker, the failure of one whose call has passed its deadline.
        problems: What the real workers have reported, for the pool to take.
    """

    def __init__(self, inner: Backend, specs: list[WorkerSpec]) -> None:
        self.inner = inner
        self.listener, self.wrap, self.wrap_factory = inner.listener, inner.wrap, inner.wrap_factory
        self.deadlines = specs[0].config.deadlines
        self.local_copy = LocalCopy()
        self.answered: set[int] = set()
        self.overdue: dict[int, Failure] = {}
        self.problems: list[SharingProblem] = []
        self.encoded_attach: Any = None
        self._specs = specs
        self._dispatchers: list[RemoteDispatcher] = []
        self._keys = itertools.count()
        self._is_inline = isinstance(inner, InlineBackend)
        self._can_nudge = isinstance(inner, ProcessBackend)
        self._codec = AS_THEY_ARE if self._is_inline else AS_BYTES
        self.decode = self._codec.decode_reply
        self._patience = self.deadlines.inspection_interval
        if not self._can_nudge:
            limit = _INLINE_PATIENCE if self._is_inline else _RAY_PATIENCE
            self._patience = min(self._patience, limit)
        self._last_look = 0.0

    def start(self, index: int, spec: WorkerSpec) -> RemoteSubworker:
        """Start a subworker, and first its worker if that is not running."""
        place = bisect(self._specs, index, key=lambda it: it.block.stop)
        if place == len(self._dispatchers) or self._dispatchers[place].handle.ended:
            worker = self.inner.start(place, self._specs[place])
            dispatcher = RemoteDispatcher(self, place, self._specs[place].block, worker)
            self._dispatchers[place : place + 1] = [dispatcher]
        return RemoteSubworker(self._dispatchers[place], next(self._keys), spec.block)

    def split_workers(self, former: Sequence[int]) -> None:
        raise TypeError("a subworker has only one environment")

    def allocate(self, schema: Schema) -> tuple[memoryview, Any]:
        self.encoded_attach = self._codec.encode_command(Attach(schema, None))
        return self.local_copy.allocate(schema), None

    def encode(self, command: Command) -> Any:
        return command if type(command) is Attach else self._codec.encode_command(command)

    def flush(self) -> None:
        for dispatcher in self._running():
            if dispatcher.orders:
                self._send_orders(dispatcher)
        self.inner.flush()

    def wait(
        self, awaited: Iterable[tuple[Any, int]], seconds: float, wakeup: Wakeup | None = None
    ) -> None:
        if not self.answered:
            self._ask_for_news(self._patience if seconds else 0)
            self._wait_for_replies(self._running(), seconds, wakeup)
        self._last_look = monotonic()

    def with_replies(self) -> list[int]:
        """Return the subworkers that have replies."""
        if monotonic() - self._last_look > _AWAY_SECONDS:
            # A reply that has lain there has only what was ready first. The rest is asked for too.
            self._wait_for_replies(self._running(), 0)
            asked = self._ask_for_news(0)
            deadline = monotonic() + _PROMPT_REPLY_SECONDS
            for dispatcher in asked:
                self._wait_for_replies([dispatcher], max(deadline - monotonic(), 0))
            self._last_look = monotonic()
        return list(self.answered)

    def losses(self, now: float) -> Iterator[tuple[list[int], Failure]]:
        """Yield each failure, with the subworkers that it costs, which the pool must then end."""
        for dispatcher in self._running():
            if dispatcher.owed and (failure := dispatcher.failure(now)):
                lost = sorted(it.env_id for it in dispatcher.subworkers.values())
                dispatcher.end()
                yield lost, failure
        while self.overdue:
            index, failure = self.overdue.popitem()
            yield [index], failure

    def leave(self) -> list[WorkerHandle]:
        """Return the handles of the real workers, for the pool to end them through `inner`."""
        for dispatcher in self._running():
            if dispatcher.orders and not dispatcher.handle.worker.death():
                dispatcher.exchange(0)
        dispatchers, self._dispatchers = self._dispatchers, []
        self.local_copy.clear()
        return [dispatcher.handle for dispatcher in dispatchers]

    def close(self) -> None:
        self.inner.close()

    def _running(self) -> list[RemoteDispatcher]:
        return [dispatcher for dispatcher in self._dispatchers if not dispatcher.handle.ended]

    def _send_orders(self, dispatcher: RemoteDispatcher) -> None:
        """Send orders so that they start now, even if the caller goes away to do other work."""
        handle = dispatcher.handle
        handle.collect()
        dispatcher.exchange(0 if self._is_inline or not dispatcher.owed else self._patience)
        if len(handle.unanswered) > 1 and self._can_nudge:
            handle.worker.nudge(handle.answered + len(handle.unanswered) - 1)  # type: ignore[attr-defined]
        if len(handle.unanswered) == handle.worker.window + 1:
            self._wait_for_replies([dispatcher], _PROMPT_REPLY_SECONDS)

    def _ask_for_news(self, patience: float) -> list[RemoteDispatcher]:
        """Start an exchange with each worker that owes replies and has none, and return those."""
        asked = [it for it in self._running() if it.owed and not it.handle.unanswered]
        for dispatcher in asked:
            dispatcher.exchange(patience)
        return asked

    def _wait_for_replies(
        self, dispatchers: list[RemoteDispatcher], seconds: float, wakeup: Wakeup | None = None
    ) -> None:
        """Wait until any of these workers may have answered an exchange, and take their news."""
        handles = [it.handle for it in dispatchers if it.handle.unanswered]
        if handles:
            self.inner.flush()
            self.inner.wait([(it.worker, it.answered) for it in handles], seconds, wakeup)
            for handle in handles:
                handle.collect()
