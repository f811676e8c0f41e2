"""The Ray actor, which runs one node's workers as processes, each with a table for its block."""

import os
import sys
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stepwell._backends import wire
from stepwell._backends.base import Death
from stepwell._backends.context.state import CallerState
from stepwell._backends.process.allowance import usable_cores
from stepwell._backends.process.backend import ProcessBackend
from stepwell._backends.process.link import sleep_until_reply
from stepwell._buffers.table import Table
from stepwell._protocol.commands import Attach
from stepwell._protocol.config import WorkerSpec
from stepwell._protocol.status import Activity

WINDOW = 8

# Calls are served one at a time. Waiting for a slow worker would keep work from the idle workers.
_LEAST_PATIENCE = 0.01
_LARGEST_INLINE_BYTES = 16 << 10  # Ray has a fixed cost for each array, but then copies it less.


Rows: TypeAlias = list[NDArray[Any]] | NDArray[np.uint8] | bytes | None
"""Rows on their way: an array for each column, or a whole block's table in one piece."""

# Plain tuples, because a node may have dozens of workers and named ones are slow to pickle.
Post: TypeAlias = tuple[int, int, bytes, bool, list[int] | None, Rows]
"""A command for a node: the worker's key; the command's number and message; whether it writes
rows, and which; and with `Attach`, the rows that the table starts with."""
Answer: TypeAlias = tuple[int, bytes, list[int] | None, Rows, Sequence[bytes]]
"""A finished command: its number, the reply, the rows that were written, and partial replies."""
Report: TypeAlias = tuple[list[Answer], Activity | None, float, Death | None, list[bytes]]
"""A worker's answers, its current call and that call's seconds so far, its death, and notices."""


class _QueuedCommand(NamedTuple):
    """An encoded command that awaits its reply, and the rows to send back with that."""

    number: int
    message: bytes
    writes_rows: bool
    subset: list[int] | None


@dataclass(frozen=True)
class Inheritance:
    """What an actor must be told so that its workers start as the caller's local ones would."""

    context: str | None
    state: CallerState
    paths: list[str]
    maths_variables: dict[str, str | None]


class _NodeWorker:
    """One worker on a node, with its queue of commands and its latest answers.

    It is given a command only once the rows of the one before have been read.
    """

    def __init__(self, backend: ProcessBackend, place: int, spec: WorkerSpec) -> None:
        self.process = backend.start(place, spec)
        self.queue: deque[_QueuedCommand] = deque()
        self.received = self.reported = 0
        self.answers: deque[Answer] = deque(maxlen=WINDOW)
        self.death: Death | None = None
        self.flush = backend.flush
        self._backend = backend
        self._size = len(spec.block)
        self._columns: list[NDArray[Any]] = []

    @property
    def busy(self) -> bool:
        return bool(self.queue) and self.death is None

    def accept(self, number: int, message: bytes, writes: bool, subset: Any, rows: Any) -> None:
        """Queue a command, and post it if the worker is idle. Only `Attach` comes with `rows`."""
        if number == self.received:  # An interrupted caller may send one twice.
            self.received += 1
            try:
                if rows is not None:
                    message = self._attach_message(message, rows)
                if not self.queue:
                    self.process.post(number, message)
            except Exception as error:
                self.death = Death(f"could not be given its request on its node ({error})")
            self.queue.append(_QueuedCommand(number, message, writes, subset))

    def advance(self) -> None:
        """Turn each reply that has come into an answer, and post the next command."""
        while self.queue and (reply := self.process.reply(self.queue[0].number, False)) is not None:
            served = self.queue.popleft()
            rows = self._read(served.subset) if served.writes_rows else None
            partial = [*self.process.partial_replies(served.number)]
            self.answers.append((served.number, reply or b"", served.subset, rows, partial))
            if self.queue:
                self.process.post(self.queue[0].number, self.queue[0].message)

    def look_for_death(self) -> None:
        """Record the worker's death if it has died, after taking the replies that it left."""
        if death := self.process.death():
            self.advance()
            self.death = death

    def has_news(self) -> bool:
        """Return whether there is an answer that has not been reported."""
        return self.received - len(self.queue) > self.reported

    def report(self, now: float) -> Report:
        """Return what the caller has yet to hear of this worker, and count it as reported."""
        answers = [answer for answer in self.answers if answer[0] >= self.reported]
        self.reported = self.received - len(self.queue)
        call = self.process.current_call(self.reported, now) if self.queue else (None, 0.0)
        notices: list[bytes] = []
        self.process.pass_notices(notices.append)
        return answers, *call, self.death, notices

    def kill(self) -> dict[int, list[bytes]]:
        """Kill the worker, and return the partial replies that it left, by their command."""
        self.process.kill()
        oldest = [self.queue[0].number] if self.queue else []
        return {number: [*self.process.partial_replies(number)] for number in oldest}

    def close(self, grace: float) -> None:
        self.process.terminate(grace)
        self._backend.close()

    def _read(self, subset: list[int] | None) -> Rows:
        """Return rows to send, copied if another command could overwrite them before they go."""
        if subset is not None:
            return [column[subset] for column in self._columns]
        if self._memory.size <= _LARGEST_INLINE_BYTES:
            return self._memory.tobytes()
        return self._memory.copy() if self.queue else self._memory

    def _attach_message(self, message: bytes, rows: list[NDArray[Any]]) -> Any:
        """Allocate this block's table, fill it with `rows`, and return an `Attach` for it."""
        schema = wire.decode_command(message).schema.of_block(self._size)
        buffer, handle = self._backend.allocate(schema)
        self._memory = np.frombuffer(buffer, np.uint8)
        self._columns = list(Table(schema, buffer, range(self._size)).columns.values())
        for column, own in zip(self._columns, rows, strict=True):
            column[...] = own
        return self._backend.encode(Attach(schema, handle))


class Node:
    """The actor on one node. `RemoteNode` calls its methods by name.

    Their argument `worker` is a key that is new for every worker, replacements included.
    """

    def __init__(self, inheritance: Inheritance, workers: int) -> None:
        self._context = inheritance.context
        self._workers = workers
        self._node_workers: dict[int, _NodeWorker] = {}
        self._places: dict[int, int] = {}
        self._state = inheritance.state
        sys.path += [path for path in inheritance.paths if path not in sys.path]
        for name, value in inheritance.maths_variables.items():
            os.environ.pop(name, None)  # Ray gives an actor as many threads as it has cores.
            os.environ.update({name: value} if value else {})

    def start(self, worker: int, block_index: int, spec: WorkerSpec) -> None:
        """Start a worker process. A replacement takes the place that its block had before."""
        place = self._places.setdefault(block_index, len(self._places))
        count = max(self._workers, len(self._places))
        self._node_workers[worker] = _NodeWorker(
            ProcessBackend(self._context, count, usable_cores(), self._state), place, spec
        )

    def exchange(
        self, posts: list[Post], wanted: dict[int, int], seconds: float
    ) -> dict[int, Report]:
        """Give workers their commands, wait at most `seconds`, and return a report of each.

        It waits for the workers in `posts` or, if that is empty, for any answer.

        `wanted` has, by worker, the number of the first answer that the caller has not got.
        """
        start, node_workers = monotonic(), self._node_workers
        for worker, *command in posts:
            if worker in node_workers:
                node_workers[worker].accept(*command)  # type: ignore[arg-type]
        for worker in wanted.keys() & node_workers.keys():
            node_workers[worker].reported = wanted[worker]
        deadline = start + seconds
        given_work = [
            node_workers[key] for key in {post[0] for post in posts} & node_workers.keys()
        ]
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
            news = not posts and any([it.has_news() for it in node_workers.values()])
            if news or now >= deadline or not awaited:
                for node_worker in busy:
                    node_worker.look_for_death()
                return {key: it.report(now) for key, it in node_workers.items()}
            # Once the deadline has been brought forward, only the last to finish matters.
            watched = awaited[-1:] if posts and len(busy) < len(node_workers) else busy
            sleep_until_reply(
                [(it.process.link, it.queue[0].number) for it in watched], deadline - now
            )

    def stack(self, worker: int) -> str:
        return self._node_workers[worker].process.stack()

    def deposit(self, worker: int, answer: bytes) -> None:
        """Give a worker the caller's answer to its question."""
        self._node_workers[worker].process.link.deposit(answer)

    def expect(self, workers: int) -> None:
        """Prepare for another number of workers, once the present ones have been ended."""
        self._workers, self._places = workers, {}

    def stop_rollouts(self, worker: int) -> None:
        self._node_workers[worker].process.stop_rollouts()

    def kill(self, worker: int) -> dict[int, list[bytes]]:
        return self._node_workers[worker].kill()

    def interrupt(self, worker: int) -> None:
        self._node_workers[worker].process.interrupt()

    def terminate(self, worker: int, grace: float) -> None:
        if worker in self._node_workers:
            self._node_workers.pop(worker).close(grace)
