"""Presents the subworkers in another backend's workers to a pool, as a worker for each environment.

The pool so queues, times, replaces and replays one environment as it does any worker.
"""

from bisect import bisect
from collections.abc import Iterable, Iterator, Sequence
from time import monotonic
from typing import Any

from stepwell._backends import losses
from stepwell._backends.base import Backend, Death, Listener, RunningWorker
from stepwell._backends.handle import Future, WorkerHandle, WorkerSlice
from stepwell._backends.inline import InlineBackend
from stepwell._backends.multiplexer import Host, HostedWorker, Multiplexer
from stepwell._backends.process.backend import ProcessBackend
from stepwell._backends.subworkers.labels import find_label
from stepwell._backends.subworkers.subworker import AS_BYTES, AS_THEY_ARE
from stepwell._backends.wakeup import Wakeup
from stepwell._errors import EnvTimeoutError, name_environments
from stepwell._protocol.config import WorkerSpec
from stepwell._protocol.exchange import BLOCKED_LOOP, OVERDUE_CALL, REPLY, Call, Exchange, Item
from stepwell._protocol.replies import Failure, Notices, SharingProblem
from stepwell._protocol.status import Activity

# Where new orders can't end a worker's wait, they are late by at most this.
_RAY_PATIENCE, _INLINE_PATIENCE = 0.01, 0.002
_AWAY_SECONDS = 0.005
_PROMPT_REPLY_SECONDS = 0.05


class RemoteDispatcher(Host):
    """The `Host` of one worker's subworkers. Orders and reports travel in `Exchange` commands.

    Attributes:
        handle: Carries the exchanges, and at the end the worker's `Close`.
    """

    window = 1
    """A crash loses the replies that wait in the worker. With more, it would be unknown which
    command had caused it."""

    def __init__(
        self, backend: "SubworkerBackend", index: int, block: range, worker: RunningWorker
    ) -> None:
        super().__init__()
        self.handle = WorkerHandle(worker, self._on_reply)
        self._backend, self._block = backend, block
        self._part = WorkerSlice(index, [], None, ())
        self._failure: Failure | None = None

    def pass_notices(self, listener: Listener) -> None:
        self.handle.worker.pass_notices(listener)

    def death(self) -> Death | None:
        return self.handle.worker.death()

    def exchange(self, patience: float) -> None:
        command: Any = Exchange(self.orders, patience)
        message, self.orders = self._backend.inner.encode(command), []
        self.handle.submit(Future(self._part, None, message))

    def failure(self, now: float) -> Failure | None:
        """Return a failure if the worker is lost as a whole, and with it every subworker."""
        worker, block = self.handle.worker, self._block
        worker.pass_notices(self._backend.listener)
        if death := worker.death():
            label = find_label(death.dump)
            activity = label and Activity(label[0] - block.start, label[1], (0, 0))
            return losses.died(block, activity, death, "while no one environment was to blame")
        _, seconds = worker.current_call(self.handle.answered, now)
        if self.handle.unanswered and self._backend.deadlines.passed(None, seconds):
            return self._unresponsive("one of them may hold the GIL in native code")
        return self._failure

    def end(self) -> None:
        """End the worker, and keep the reports that it has sent."""
        worker = self.handle.worker
        worker.kill()
        self.handle.collect()
        self.handle.ended, self.owed = True, 0
        worker.terminate(0)

    def _unresponsive(self, cause: str) -> Failure:
        message = f"the worker of {name_environments(self._block)} stopped responding; {cause}"
        return Failure(None, None, EnvTimeoutError(message))

    def _take(self, reports: Sequence[Item]) -> None:
        """Pass reports on. With a window of one, all their rows can be written now, in bulk."""
        env_ids, tables = [], []
        for kind, key, number, content in reports:
            worker = self.workers.get(key)
            if kind == BLOCKED_LOOP:
                self._failure = self._blocked_loop(worker, content)
            elif worker:
                if kind == REPLY and content[2] is not None:
                    env_ids.append(worker.index)
                    tables.append(content[2])
                    content = content[0], None, None
                elif kind == OVERDUE_CALL:
                    self._backend.overdue[worker] = content
                worker.take(kind, number, content)
        if env_ids:
            self._backend.local_copy.write_rows(env_ids, tables)

    def _on_reply(self, future: Future, message: Any) -> None:
        reply = self._backend.inner.decode(message)
        self._take(reply.result or ())
        for event in reply.events:
            if isinstance(event, Failure):
                future.error, self._failure = event.error, event
            elif isinstance(event, Notices):
                self.handle.pass_notices(event, self._backend.listener)
            elif isinstance(event, SharingProblem):
                self._backend.problems.append(event)

    def _blocked_loop(self, worker: HostedWorker | None, call: Call) -> Failure:
        if worker is None:
            return self._unresponsive("something that they started blocks their event loop")
        activity, _, stack = call
        failure = losses.timed_out(worker.block, activity, self._backend.deadlines, stack)
        failure.error.add_note(
            "It blocks the event loop, so it can't be cancelled, and its whole worker is ended. "
            "Await asyncio.to_thread for calls that block."
        )
        return failure


class SubworkerBackend(Multiplexer):
    """The `Backend` for `threads=True` and for async environments. A worker's index is its env_id.

    Attributes:
        inner: The backend of the real workers, of which `specs` describes each.
        overdue: The calls that have passed their deadlines, by subworker.
        problems: What the real workers have reported, for the pool to take.
    """

    def __init__(self, inner: Backend, specs: list[WorkerSpec]) -> None:
        self.inner = inner
        self.listener, self.wrap, self.wrap_factory = inner.listener, inner.wrap, inner.wrap_factory
        self.deadlines = specs[0].config.deadlines
        self.overdue: dict[HostedWorker, Call] = {}
        self.problems: list[SharingProblem] = []
        self._specs = specs
        self._dispatchers: list[RemoteDispatcher] = []
        self._is_inline = isinstance(inner, InlineBackend)
        self._can_end_wait = isinstance(inner, ProcessBackend)
        codec = AS_THEY_ARE if self._is_inline else AS_BYTES
        super().__init__(codec.encode_command)
        self.decode = codec.decode_reply
        self._patience = self.deadlines.inspection_interval
        if not self._can_end_wait:
            limit = _INLINE_PATIENCE if self._is_inline else _RAY_PATIENCE
            self._patience = min(self._patience, limit)
        self._last_look = 0.0

    def start(self, index: int, spec: WorkerSpec) -> HostedWorker:
        """Start a subworker, and first its worker if that is not running."""
        place = bisect(self._specs, index, key=lambda it: it.block.stop)
        if place == len(self._dispatchers) or self._dispatchers[place].handle.ended:
            worker = self.inner.start(place, self._specs[place])
            dispatcher = RemoteDispatcher(self, place, self._specs[place].block, worker)
            self._dispatchers[place : place + 1] = [dispatcher]
        return HostedWorker(self, self._dispatchers[place], index, spec.block, index)

    def split_workers(self, former: Sequence[int]) -> None:
        raise TypeError("a subworker has only one environment")

    def flush(self) -> None:
        for dispatcher in self._running():
            if dispatcher.orders:
                self._send_orders(dispatcher)
        self.inner.flush()

    def wait(
        self, awaited: Iterable[tuple[Any, int]], seconds: float, wakeup: Wakeup | None = None
    ) -> None:
        if not self.answered:
            self._ask_for_reports(self._patience if seconds else 0)
            self._wait_for_replies(self._running(), seconds, wakeup)
        self._last_look = monotonic()

    def with_replies(self) -> list[int]:
        """Return the subworkers that have replies."""
        if monotonic() - self._last_look > _AWAY_SECONDS:
            # A reply that has lain there has only what was ready first. The rest is asked for too.
            self._wait_for_replies(self._running(), 0)
            asked = self._ask_for_reports(0)
            deadline = monotonic() + _PROMPT_REPLY_SECONDS
            for dispatcher in asked:
                self._wait_for_replies([dispatcher], max(deadline - monotonic(), 0))
            self._last_look = monotonic()
        return list(self.answered)

    def losses(self, now: float) -> Iterator[tuple[list[int], Failure]]:
        """Yield each failure, with the subworkers that it costs, which the pool must then end."""
        for dispatcher in self._running():
            if dispatcher.owed and (failure := dispatcher.failure(now)):
                lost = sorted(it.index for it in dispatcher.workers.values())
                dispatcher.end()
                yield lost, failure
        while self.overdue:
            worker, call = self.overdue.popitem()
            if worker.call is call and worker.key in worker.host.workers:
                activity, _, stack = call
                yield (
                    [worker.index],
                    losses.timed_out(worker.block, activity, self.deadlines, stack),
                )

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
        if len(handle.unanswered) > 1 and self._can_end_wait:
            handle.worker.end_wait(handle.answered + len(handle.unanswered) - 1)  # type: ignore[attr-defined]
        if len(handle.unanswered) == handle.worker.window + 1:
            self._wait_for_replies([dispatcher], _PROMPT_REPLY_SECONDS)

    def _ask_for_reports(self, patience: float) -> list[RemoteDispatcher]:
        """Start an exchange with each worker that owes replies and has none, and return those."""
        asked = [it for it in self._running() if it.owed and not it.handle.unanswered]
        for dispatcher in asked:
            dispatcher.exchange(patience)
        return asked

    def _wait_for_replies(
        self, dispatchers: list[RemoteDispatcher], seconds: float, wakeup: Wakeup | None = None
    ) -> None:
        """Wait until any of these workers may have answered an exchange, and take the reports."""
        handles = [it.handle for it in dispatchers if it.handle.unanswered]
        if handles:
            self.inner.flush()
            self.inner.wait([(it.worker, it.answered) for it in handles], seconds, wakeup)
            for handle in handles:
                handle.collect()
