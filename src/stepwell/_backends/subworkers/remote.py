"""The pool's stand-ins for a worker that has subworkers, and for each of those."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from stepwell._backends import losses
from stepwell._backends.base import Death, Listener, RunningWorker
from stepwell._backends.handle import Future, WorkerHandle, WorkerSlice
from stepwell._backends.subworkers.labels import find_label
from stepwell._errors import EnvTimeoutError, name_environments
from stepwell._protocol import exchange
from stepwell._protocol.commands import Attach
from stepwell._protocol.exchange import Exchange, Item, SlowCall
from stepwell._protocol.replies import Failure, Notices, SharingProblem
from stepwell._protocol.status import Activity, Status

if TYPE_CHECKING:
    from stepwell._backends.subworkers.backend import SubworkerBackend

_NO_SLOW_CALL = SlowCall()


class RemoteDispatcher:
    """Sends one worker the orders for its subworkers, and hands its news to their stand-ins.

    Attributes:
        handle: Carries the exchanges, and at the end the worker's `Close`.
        orders: What the next exchange will carry.
        owed: How many of the subworkers' commands have yet to be answered.
    """

    def __init__(
        self, backend: "SubworkerBackend", index: int, block: range, worker: RunningWorker
    ) -> None:
        self.backend = backend
        self.handle = WorkerHandle(worker, self._on_reply)
        self.subworkers: dict[int, RemoteSubworker] = {}
        self.orders: list[Item] = []
        self.owed = 0
        self._block = block
        self._part = WorkerSlice(index, [], None, ())
        self._failure: Failure | None = None

    def exchange(self, patience: float) -> None:
        command: Any = Exchange(self.orders, patience)
        message, self.orders = self.backend.inner.encode(command), []
        self.handle.submit(Future(self._part, None, message))

    def failure(self, now: float) -> Failure | None:
        """Return a failure if the worker is lost as a whole, and with it every subworker."""
        worker, block = self.handle.worker, self._block
        worker.pass_notices(self.backend.listener)
        if death := worker.death():
            label = find_label(death.dump)
            activity = label and Activity(label[0] - block.start, label[1], (0, 0))
            return losses.died(block, activity, death, "while no one environment was to blame")
        _, seconds = worker.current_call(self.handle.answered, now)
        if self.handle.unanswered and self.backend.deadlines.passed(None, seconds):
            return self._unresponsive("one of them may hold the GIL in native code")
        return self._failure

    def end(self) -> None:
        """End the worker, and keep the news that it has sent."""
        worker = self.handle.worker
        worker.kill()
        self.handle.collect()
        self.handle.ended, self.owed = True, 0
        worker.terminate(0)

    def _unresponsive(self, cause: str) -> Failure:
        message = f"the worker of {name_environments(self._block)} stopped responding; {cause}"
        return Failure(None, None, EnvTimeoutError(message))

    def _take_news(self, news: Sequence[Item]) -> None:
        """Give news to the stand-ins that remain, and write their rows to the pool's table."""
        env_ids, tables = [], []
        for kind, key, content in news:
            subworker = self.subworkers.get(key)
            if kind == exchange.BLOCKED_LOOP:
                self._failure = self._blocked_loop(subworker, content)
            elif subworker and kind != exchange.REPLY:
                subworker.take(kind, content)
            elif subworker:
                subworker.take_reply(content[0])
                if content[1] is not None:
                    env_ids.append(subworker.env_id)
                    tables.append(content[1])
        if env_ids:
            self.backend.local_copy.write_rows(env_ids, tables)

    def _on_reply(self, future: Future, message: Any) -> None:
        reply = self.backend.inner.decode(message)
        self._take_news(reply.result or ())
        for event in reply.events:
            if isinstance(event, Failure):
                future.error, self._failure = event.error, event
            elif isinstance(event, Notices):
                self.handle.worker.pass_notices(self.backend.listener)
                for notice in event.overflow:
                    self.backend.listener(notice)
            elif isinstance(event, SharingProblem):
                self.backend.problems.append(event)

    def _blocked_loop(self, subworker: "RemoteSubworker | None", call: SlowCall) -> Failure:
        if subworker is None:
            return self._unresponsive("something that they started blocks their event loop")
        failure = losses.timed_out(
            subworker.block, call.activity, self.backend.deadlines, call.stack
        )
        failure.error.add_note(
            "It blocks the event loop, so it can't be cancelled, and its whole worker is ended. "
            "Await asyncio.to_thread for calls that block."
        )
        return failure


class RemoteSubworker:
    """A subworker as a `RunningWorker`."""

    window = 1
    """A crash loses the replies that wait in the worker. With more, it would be unknown which
    command had caused it."""

    def __init__(self, dispatcher: RemoteDispatcher, key: int, block: range) -> None:
        self.block, self.env_id = block, block.start
        self.status = Status()
        self.status.clear()
        self._dispatcher, self._backend, self._key = dispatcher, dispatcher.backend, key
        self._posted = self._received = 0
        self._reply: Any = None
        self._partial: dict[int, list[Any]] = {}
        self._call = _NO_SLOW_CALL
        dispatcher.subworkers[key] = self
        self._order(exchange.START, block.start)

    def post(self, number: int, message: Any) -> None:
        if number >= self._posted:
            self._posted = number + 1
            self._dispatcher.owed += 1
            if type(message) is Attach:
                table = self._backend.local_copy.read_bytes(self.block)
                self._order(exchange.ATTACH, (self._backend.encoded_attach, table))
            else:
                self._dispatcher.orders.append((exchange.RUN, self._key, message))

    def take(self, kind: int, content: Any) -> None:
        """Store a partial reply, or the report of a slow call."""
        if kind == exchange.PARTIAL_REPLY:
            self._partial.setdefault(self._received, []).append(content)
        self._show(content if kind == exchange.SLOW_CALL else _NO_SLOW_CALL)

    def take_reply(self, message: Any) -> None:
        if self._call is not _NO_SLOW_CALL:
            self._show(_NO_SLOW_CALL)
        self._reply = message
        self._received += 1
        self._dispatcher.owed -= 1
        self._backend.answered.add(self.env_id)

    def reply(self, number: int, spin: bool) -> Any:
        message, self._reply = self._reply, None
        self._backend.answered.discard(self.env_id)
        return message

    def partial_replies(self, number: int) -> Sequence[Any]:
        return self._partial.pop(number, ())

    def pass_notices(self, listener: Listener) -> None:
        self._dispatcher.handle.worker.pass_notices(listener)

    def death(self) -> Death | None:
        return self._dispatcher.handle.worker.death()

    def current_call(self, awaited: int, now: float) -> tuple[Activity | None, float]:
        return self._call.activity, self._call.seconds

    def stack(self) -> str:
        return self._call.stack

    def stop_rollouts(self) -> None:
        self._order(exchange.STOP_ROLLOUTS)

    def interrupt(self) -> None:
        self._order(exchange.INTERRUPT)

    def kill(self) -> None:
        """Abandon the subworker: cancel its task or leave its thread, and drop its later news."""
        if self._dispatcher.subworkers.pop(self._key, None):
            self._dispatcher.owed -= self._posted - self._received
            self._backend.overdue.pop(self.env_id, None)
            self._backend.answered.discard(self.env_id)
            self._order(exchange.ABANDON)

    def terminate(self, grace: float) -> None:
        self.kill()

    def _order(self, kind: int, content: Any = None) -> None:
        self._dispatcher.orders.append((kind, self._key, content))

    def _show(self, call: SlowCall) -> None:
        self._call, backend = call, self._backend
        self.status.show(call.activity)
        backend.overdue.pop(self.env_id, None)
        if call.activity and backend.deadlines.passed(call.activity.stage, call.seconds):
            failure = losses.timed_out(self.block, call.activity, backend.deadlines, call.stack)
            backend.overdue[self.env_id] = failure
