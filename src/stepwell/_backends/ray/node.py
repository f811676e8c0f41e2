"""The Ray actor, which runs one node's workers as processes, each with a table for its block."""

import os
import sys
from collections import deque
from dataclasses import dataclass
from time import monotonic
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stepwell._backends import wire
from stepwell._backends.base import Death
from stepwell._backends.context.state import CallerState
from stepwell._backends.process.allowance import usable_cores
from stepwell._backends.process.backend import ProcessBackend
from stepwell._backends.process.link import sleep_until_reply
from stepwell._buffers.table import Table
from stepwell._protocol import exchange
from stepwell._protocol.commands import Attach
from stepwell._protocol.config import WorkerSpec
from stepwell._protocol.exchange import Item

WINDOW = 8

# Calls are served one at a time. Waiting for a slow worker would keep work from the idle workers.
_LEAST_PATIENCE = 0.01
_LARGEST_INLINE_BYTES = 16 << 10  # Ray has a fixed cost for each array, but then copies it less.


NodeCommand: TypeAlias = tuple[bytes, bool, list[int] | None]
"""An encoded command, whether it writes rows, and which of them (`None` for all)."""


@dataclass(frozen=True)
class CallerSetUp:
    """What an actor must be told so that its workers start as the caller's local ones would."""

    context: str | None
    state: CallerState
    paths: list[str]
    maths_variables: dict[str, str | None]


class _NodeWorker:
    """One worker on a node, with its queue of commands and the reports of the latest.

    It is given a command only once the rows of the one before have been read.
    """

    def __init__(self, key: int, backend: ProcessBackend, place: int, spec: WorkerSpec) -> None:
        self.key = key
        self.process = backend.start(place, spec)
        self.queue: deque[NodeCommand] = deque()
        self.answered = self.reported = 0
        self._answers: deque[list[Item]] = deque(maxlen=WINDOW)
        self.death: Death | None = None
        self.flush = backend.flush
        self._backend = backend
        self._size = len(spec.block)
        self._columns: list[NDArray[Any]] = []

    @property
    def busy(self) -> bool:
        return bool(self.queue) and self.death is None

    def accept(self, kind: int, number: int, command: Any) -> None:
        """Queue the command of an `ATTACH` or a `RUN`, and post it if the worker is idle."""
        if number == self.answered + len(self.queue):  # An interrupted caller may send one twice.
            try:
                if kind == exchange.ATTACH:
                    command = self._attach(*command)
                if not self.queue:
                    self.process.post(number, command[0])
            except Exception as error:
                self.death = Death(f"could not be given its request on its node ({error})")
            self.queue.append(command)

    def advance(self) -> None:
        """Turn each reply that has come into reports, and post the next command."""
        while self.queue and (reply := self.process.reply(self.answered, False)) is not None:
            _, writes_rows, subset = self.queue.popleft()
            has_rows = writes_rows and not wire.is_paused(reply)
            content = reply or b"", subset, self._read(subset) if has_rows else None
            last = exchange.REPLY, self.key, self.answered, content
            self._answers.append([*self.partial_replies(), last])
            self.answered += 1
            if self.queue:
                self.process.post(self.answered, self.queue[0][0])

    def look_for_death(self) -> None:
        """Record the worker's death if it has died, after taking the replies that it left."""
        if death := self.process.death():
            self.advance()
            self.death = death

    def report(self, now: float) -> list[Item]:
        """Return what the caller has yet to hear of this worker, and count it as reported."""
        key, number = self.key, self.answered
        reports = [it for answer in self._answers if answer[0][2] >= self.reported for it in answer]
        self.reported = number
        if self.queue:
            reports.append(
                (exchange.CALL, key, number, (*self.process.current_call(number, now), ""))
            )
        if self.death:
            reports.append((exchange.DEATH, key, number, self.death))
        self.process.pass_notices(lambda it: reports.append((exchange.NOTICE, key, number, it)))
        return reports

    def partial_replies(self) -> list[Item]:
        """Return reports of what the worker has left for the command that is being answered."""
        messages = self.process.partial_replies(self.answered)
        return [(exchange.PARTIAL_REPLY, self.key, self.answered, it) for it in messages]

    def close(self, grace: float) -> None:
        self.process.terminate(grace)
        self._backend.close()

    def _read(self, subset: list[int] | None) -> list[NDArray[Any]] | NDArray[np.uint8] | bytes:
        """Return rows to send, copied if another command could overwrite them before they go."""
        if subset is not None:
            return [column[subset] for column in self._columns]
        if self._memory.size <= _LARGEST_INLINE_BYTES:
            return self._memory.tobytes()
        return self._memory.copy() if self.queue else self._memory

    def _attach(self, attach: NodeCommand, table: bytearray) -> NodeCommand:
        """Allocate this block's table, fill it with these bytes, and return an `Attach` for it."""
        schema = wire.decode_command(attach[0]).schema.of_block(self._size)
        buffer, handle = self._backend.allocate(schema)
        self._memory = np.frombuffer(buffer, np.uint8)
        self._memory[:] = table
        self._columns = list(Table(schema, buffer, range(self._size)).columns.values())
        return self._backend.encode(Attach(schema, handle)), False, None


class Node:
    """The actor on one node. `RemoteNode` calls its methods by name."""

    def __init__(self, set_up: CallerSetUp, workers: int) -> None:
        self._context = set_up.context
        self._workers = workers
        self._node_workers: dict[int, _NodeWorker] = {}
        self._places: dict[int, int] = {}
        self._state = set_up.state
        sys.path += [path for path in set_up.paths if path not in sys.path]
        for name, value in set_up.maths_variables.items():
            os.environ.pop(name, None)  # Ray gives an actor as many threads as it has cores.
            os.environ.update({name: value} if value else {})

    def exchange(self, orders: list[Item], wanted: dict[int, int], seconds: float) -> list[Item]:
        """Give workers their commands, wait at most `seconds`, and return the reports of all.

        It waits for the workers in `orders` or, if that is empty, for any reply.

        `wanted` has, by key, the number of the first reply that the caller has not got.
        """
        start, node_workers = monotonic(), self._node_workers
        for kind, key, number, command in orders:
            if key in node_workers:
                node_workers[key].accept(kind, number, command)
        for key in wanted.keys() & node_workers.keys():
            node_workers[key].reported = wanted[key]
        deadline = start + seconds
        given_work = [node_workers[key] for key in {it[1] for it in orders} & node_workers.keys()]
        watched: list[_NodeWorker] = []
        while True:
            for node_worker in node_workers.values():
                if node_worker.queue and not node_worker.death:
                    node_worker.advance()
                    node_worker.flush()
            if all([it.busy for it in watched]):  # The sleep was not ended by a reply.
                for node_worker in watched:
                    node_worker.look_for_death()
            now, busy = monotonic(), [it for it in node_workers.values() if it.busy]
            awaited = [it for it in given_work or busy if it.busy]
            if len(busy) < len(node_workers):
                deadline = min(deadline, now + max(now - start, _LEAST_PATIENCE))
            has_reply = not orders and any(
                [it.answered > it.reported for it in node_workers.values()]
            )
            if has_reply or now >= deadline or not awaited:
                for node_worker in busy:
                    node_worker.look_for_death()
                return [report for it in node_workers.values() for report in it.report(now)]
            # Once the deadline has been brought forward, only the last to finish matters.
            watched = awaited[-1:] if orders and len(busy) < len(node_workers) else busy
            sleep_until_reply([(it.process.link, it.answered) for it in watched], deadline - now)

    def carry_out(self, order: Item) -> list[Item]:
        """Carry out an order that is not a command. Return what a killed worker has left."""
        kind, key, _, content = order
        reports: list[Item] = []
        if kind == exchange.START:
            self._start(key, *content)
        elif worker := self._node_workers.get(key):
            if kind == exchange.DEPOSIT:
                worker.process.link.deposit(content)
            elif kind == exchange.STOP_ROLLOUTS:
                worker.process.stop_rollouts()
            elif kind == exchange.INTERRUPT:
                worker.process.interrupt()
            else:
                if kind == exchange.KILL:
                    worker.process.kill()
                    reports = worker.partial_replies()
                self._node_workers.pop(key).close(content)
        return reports

    def stack(self, key: int) -> str:
        return self._node_workers[key].process.stack()

    def expect(self, workers: int) -> None:
        """Prepare for another number of workers, once the present ones have been ended."""
        self._workers, self._places = workers, {}

    def _start(self, key: int, index: int, spec: WorkerSpec) -> None:
        """Start a worker process. A replacement takes the place that its block had before."""
        place = self._places.setdefault(index, len(self._places))
        count = max(self._workers, len(self._places))
        backend = ProcessBackend(self._context, count, usable_cores(), self._state)
        self._node_workers[key] = _NodeWorker(key, backend, place, spec)
