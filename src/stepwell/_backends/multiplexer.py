"""Presents the many workers behind one link to a pool, as if each had a link of its own.

A host is a Ray node, whose workers are processes, or a worker whose environments run on threads or
tasks. Each of its workers has a table of its own, whose rows come with its replies.
"""

import itertools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from stepwell._backends.base import Death, Listener
from stepwell._backends.local_copy import LocalCopy
from stepwell._buffers.table import Schema
from stepwell._protocol import exchange
from stepwell._protocol.commands import Attach, Command
from stepwell._protocol.exchange import NO_CALL, REPLY, RUN, Call, Item
from stepwell._protocol.status import Activity, Status

_SUSPICIOUS_SILENCE = 5.0


class Multiplexer:
    """The base of the backends whose workers run on hosts.

    Attributes:
        answered: The indices of the workers that have replies for the pool to take.
    """

    def __init__(self, encode: Callable[[Command], Any]) -> None:
        self.local_copy = LocalCopy()
        self.answered: set[int] = set()
        self.encoded_attach: Any = None
        self._encode = encode

    def allocate(self, schema: Schema) -> tuple[memoryview, Any]:
        self.encoded_attach = self._encode(Attach(schema, None))
        return self.local_copy.allocate(schema), None

    def encode(self, command: Command) -> Any:
        """Encode any command but `Attach`, which takes the worker's rows when it is posted."""
        return command if type(command) is Attach else self._encode(command)


class Host(ABC):
    """The pool's end of the link to a host. It gives each report to its worker's `take`.

    Attributes:
        window: How many commands each of its workers may have unanswered.
        workers: By key, those that have not been ended. Reports of others are dropped.
        orders: What the next exchange will carry.
        owed: How many of the workers' commands have yet to be answered.
        silence: The seconds spent waiting for it since it last answered, if nothing else times it.
    """

    window: int

    def __init__(self) -> None:
        self.workers: dict[int, HostedWorker] = {}
        self.keys = itertools.count()
        self.orders: list[Item] = []
        self.owed = 0
        self.silence = 0.0

    @abstractmethod
    def pass_notices(self, listener: Listener) -> None:
        """Give `listener` what the workers have logged or asked since the last time."""

    @abstractmethod
    def death(self) -> Death | None:
        """Return how the host was lost, with all its workers, or `None` if it is alive."""

    def control(self, order: Item) -> None:
        """Send an order that is not a command, with the next exchange."""
        self.orders.append(order)

    def stack(self, worker: "HostedWorker") -> str:
        """Return the Python frames that a worker is running, as the host last reported them."""
        return worker.call[2]


class HostedWorker:
    """A `RunningWorker` on a host, which `start` is sent to. It has what the host has reported.

    Attributes:
        replies: The contents of the `REPLY` reports that the pool has yet to take, oldest first.
        own_death: How it died, if it did so without its host.
    """

    def __init__(
        self, backend: Multiplexer, host: Host, index: int, block: range, start: Any
    ) -> None:
        self.host, self.key, self.index, self.block = host, next(host.keys), index, block
        self.window, self.pass_notices = host.window, host.pass_notices
        self.status = Status()
        self.status.clear()
        self.replies: deque[tuple[Any, list[int] | None, Any]] = deque()
        self.call = NO_CALL
        self.own_death: Death | None = None
        self._backend = backend
        self._posted = self._received = 0
        self._partial: dict[int, list[Any]] = {}
        host.workers[self.key] = self
        self._order(exchange.START, start)

    def post(self, number: int, message: Any) -> None:
        if number >= self._posted:
            kind, backend = RUN, self._backend
            if type(message) is Attach:
                table = backend.local_copy.read_bytes(self.block)
                kind, message = exchange.ATTACH, (backend.encoded_attach, table)
            self.host.orders.append((kind, self.key, number, message))
            self.host.owed += 1
            self._posted = number + 1

    def take(self, kind: int, number: int, content: Any) -> None:
        """Store a report. A reply out of turn is a repeat, or will be repeated after a lost one."""
        if kind == exchange.DEATH:
            self.own_death = content
        elif kind not in (REPLY, exchange.PARTIAL_REPLY):
            self._show(content)
        elif number == self._received:
            if self.call is not NO_CALL:
                self._show(NO_CALL)
            if kind == REPLY:
                self.replies.append(content)
                self._received += 1
                self.host.owed -= 1
                self._backend.answered.add(self.index)
            else:
                self._partial.setdefault(number, []).append(content)

    def reply(self, number: int, spin: bool) -> Any:
        """Return the next reply, and only now copy its rows, as the journal reads each step's."""
        if not self.replies:
            return None
        message, subset, rows = self.replies.popleft()
        if rows is not None:
            self._backend.local_copy.write(self.block, subset, rows)
        if not self.replies:
            self._backend.answered.discard(self.index)
        return message

    def partial_replies(self, number: int) -> Sequence[Any]:
        return self._partial.pop(number, ())

    def death(self) -> Death | None:
        return self.own_death or self.host.death()

    def current_call(self, awaited: int, now: float) -> tuple[Activity | None, float]:
        """Return the current call and its seconds so far, as timed on the host.

        Timing it here would add the time that reports spend on their way. If the host itself has
        long been silent, return no call and the length of that silence.
        """
        if self.host.silence > _SUSPICIOUS_SILENCE:
            return None, self.host.silence
        return self.call[:2]

    def stack(self) -> str:
        return self.host.stack(self)

    def stop_rollouts(self) -> None:
        self._order(exchange.STOP_ROLLOUTS)

    def interrupt(self) -> None:
        self._order(exchange.INTERRUPT)

    def kill(self) -> None:
        self._end(exchange.KILL, 0)

    def terminate(self, grace: float) -> None:
        self._end(exchange.TERMINATE, grace)

    def _end(self, kind: int, grace: float) -> None:
        if self.key in self.host.workers:
            self._order(kind, grace)
            del self.host.workers[self.key]
            self.host.owed -= self._posted - self._received
            self._backend.answered.discard(self.index)

    def _order(self, kind: int, content: Any = None) -> None:
        self.host.control((kind, self.key, 0, content))

    def _show(self, call: Call) -> None:
        self.call = call
        self.status.show(call[0])
