"""The actor: one node's workers, each over shared memory with a table for its own block."""

import os
import pickle
import sys
from collections import deque
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stepwell._schema.table import Schema, Table
from stepwell._shard.messages import ShardSpec
from stepwell._shard.progress import Activity
from stepwell._transport import registry
from stepwell._transport.base import Death
from stepwell._transport.pickling import Pickled
from stepwell._transport.process.link import sleep_until_reply
from stepwell._transport.process.transport import ProcessTransport

WINDOW = 8

# Calls are served one at a time. Waiting for a straggler would keep work from the idle workers.
_LEAST_PATIENCE = 0.01
_LARGEST_INLINE_BYTES = 16 << 10  # Ray has a fixed cost for each array, but then copies it less.


Rows: TypeAlias = list[NDArray[Any]] | NDArray[np.uint8] | bytes | None
"""For a subset, those of each column. For a whole block, the memory of its table, in one piece."""

# Plain tuples, because a node may have dozens of workers and named ones are slow to pickle.
Post: TypeAlias = tuple[int, int, bytes, bool, list[int] | None, Rows]
"""The worker; the request's number and payload; whether it writes rows, and which; and with the
request to attach, what the table starts with."""
Answer: TypeAlias = tuple[int, bytes, list[int] | None, Rows]
"""The request's number, the reply, and the rows that were written."""
Report: TypeAlias = tuple[list[Answer], Activity | None, float, Death | None]
"""With the current call, and for how many seconds it has been running."""


class _Request(NamedTuple):
    number: int
    payload: bytes
    writes_rows: bool
    subset: list[int] | None


def schema_of_block(schema: Schema, size: int) -> Schema:
    """The caller's table is the backup, since it takes only the rows of finished requests."""
    return replace(schema, num_envs=size, with_backup=False)


@dataclass(frozen=True)
class Inheritance:
    """What local workers would have from their caller."""

    context: str | None
    registered: dict[str, Pickled]
    paths: list[str]
    maths_variables: dict[str, str | None]


class _Lane:
    """One worker. It is given a request only once the rows of the last have been read."""

    def __init__(self, transport: ProcessTransport, place: int, spec: ShardSpec) -> None:
        self.child = transport.start(place, spec)
        self.queue: deque[_Request] = deque()
        self.received = self.reported = 0
        self.answers: deque[Answer] = deque(maxlen=WINDOW)
        self.death: Death | None = None
        self.flush = transport.flush
        self._transport = transport
        self._size = len(spec.block)
        self._columns: list[NDArray[Any]] = []

    @property
    def busy(self) -> bool:
        return bool(self.queue) and self.death is None

    def accept(self, number: int, payload: bytes, writes: bool, subset: Any, rows: Any) -> None:
        if number == self.received:  # An interrupted caller may send one twice.
            self.received += 1
            try:
                if rows is not None:
                    payload = self._attachment(payload, rows)
                if not self.queue:
                    self.child.post(number, payload)
            except Exception as error:
                self.death = Death(f"could not be given its request on its node ({error})")
            self.queue.append(_Request(number, payload, writes, subset))

    def advance(self) -> None:
        while self.queue and (reply := self.child.reply(self.queue[0].number, False)) is not None:
            served = self.queue.popleft()
            rows = self._read(served.subset) if served.writes_rows else None
            self.answers.append((served.number, reply or b"", served.subset, rows))
            if self.queue:
                self.child.post(self.queue[0].number, self.queue[0].payload)

    def look_for_death(self) -> None:
        if death := self.child.death():
            self.advance()
            self.death = death

    def has_news(self) -> bool:
        return self.received - len(self.queue) > self.reported

    def report(self, now: float) -> Report:
        answers = [answer for answer in self.answers if answer[0] >= self.reported]
        self.reported = self.received - len(self.queue)
        call = self.child.current_call(self.reported, now) if self.queue else (None, 0.0)
        return answers, *call, self.death

    def close(self, grace: float) -> None:
        self.child.dismiss(grace)
        self._transport.close()

    def _read(self, subset: list[int] | None) -> Rows:
        if subset is not None:
            return [column[subset] for column in self._columns]
        if self._memory.size <= _LARGEST_INLINE_BYTES:
            return self._memory.tobytes()
        return self._memory.copy() if self.queue else self._memory

    def _attachment(self, payload: bytes, rows: list[NDArray[Any]]) -> Any:
        schema = schema_of_block(pickle.loads(payload)[1], self._size)
        buffer, handle = self._transport.allocate(schema)
        self._memory = np.frombuffer(buffer, np.uint8)
        self._columns = list(Table(schema, buffer, range(self._size)).columns.values())
        for column, own in zip(self._columns, rows, strict=True):
            column[...] = own
        return self._transport.encode(("attach", schema, handle))


class Node:
    def __init__(self, inheritance: Inheritance, workers: int) -> None:
        self._context = inheritance.context
        self._workers = workers
        self._lanes: dict[int, _Lane] = {}
        self._places: dict[int, int] = {}
        registry.install(inheritance.registered)
        sys.path += [path for path in inheritance.paths if path not in sys.path]
        for name, value in inheritance.maths_variables.items():
            os.environ.pop(name, None)  # Ray gives an actor as many threads as it has cores.
            os.environ.update({name: value} if value else {})

    def start(self, worker: int, block_index: int, spec: ShardSpec) -> None:
        import loky  # Slow to import, and of no use to the workers.

        place = self._places.setdefault(block_index, len(self._places))
        count = max(self._workers, len(self._places))
        self._lanes[worker] = _Lane(
            ProcessTransport(self._context, count, loky.cpu_count()), place, spec
        )

    def exchange(
        self, posts: list[Post], wanted: dict[int, int], seconds: float
    ) -> dict[int, Report]:
        """Gives out requests, and waits at most `seconds` for them; if there are none, for any.

        `wanted` has, by worker, the number of the first answer that the caller has not got.
        """
        start, lanes = monotonic(), self._lanes
        for worker, *request in posts:
            if worker in lanes:
                lanes[worker].accept(*request)  # type: ignore[arg-type]
        for worker in wanted.keys() & lanes.keys():
            lanes[worker].reported = wanted[worker]
        deadline = start + seconds
        given_work = [lanes[worker] for worker in {post[0] for post in posts} & lanes.keys()]
        watched: list[_Lane] = []
        while True:
            for lane in lanes.values():
                if lane.queue and not lane.death:
                    lane.advance()
                    lane.flush()
            if all([lane.busy for lane in watched]):  # It was no reply that ended the sleep.
                for lane in watched:
                    lane.look_for_death()
            now, busy = monotonic(), [lane for lane in lanes.values() if lane.busy]
            awaited = [lane for lane in given_work or busy if lane.busy]
            if len(busy) < len(lanes):
                deadline = min(deadline, now + max(now - start, _LEAST_PATIENCE))
            news = not posts and any([lane.has_news() for lane in lanes.values()])
            if news or now >= deadline or not awaited:
                for lane in busy:
                    lane.look_for_death()
                return {worker: lane.report(now) for worker, lane in lanes.items()}
            # Once the deadline has been drawn in, only the last to finish matters.
            watched = awaited[-1:] if posts and len(busy) < len(lanes) else busy
            sleep_until_reply(
                [(it.child.link, it.queue[0].number) for it in watched], deadline - now
            )

    def stack(self, worker: int) -> str:
        return self._lanes[worker].child.stack()

    def interrupt(self, worker: int) -> None:
        self._lanes[worker].child.interrupt()

    def dismiss(self, worker: int, grace: float) -> None:
        if worker in self._lanes:
            self._lanes.pop(worker).close(grace)
