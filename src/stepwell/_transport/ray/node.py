"""The actor: one node's workers, each over shared memory with a table for its own block."""

import os
import pickle
import sys
from collections import deque
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any, NamedTuple

from numpy.typing import NDArray

from stepwell._schema.table import Table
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


class Post(NamedTuple):
    worker: int
    number: int
    payload: bytes
    writes_rows: bool
    subset: list[int] | None
    rows: list[NDArray[Any]] | None
    """With the request to attach: what each column of the table starts with."""


class Answer(NamedTuple):
    number: int
    payload: bytes
    subset: list[int] | None
    rows: list[NDArray[Any]] | None


class Report(NamedTuple):
    answers: list[Answer]
    activity: Activity | None
    seconds: float
    death: Death | None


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
        self.queue: deque[Post] = deque()
        self.received = self.reported = 0
        self.answers: deque[Answer] = deque(maxlen=WINDOW)
        self.death: Death | None = None
        self._transport = transport
        self._size = len(spec.block)
        self._columns: list[NDArray[Any]] = []

    @property
    def busy(self) -> bool:
        return bool(self.queue) and self.death is None

    def accept(self, post: Post) -> None:
        if post.number == self.received:  # An interrupted caller may send one twice.
            self.received += 1
            self.queue.append(post)
            try:
                if post.rows is not None:
                    self.queue[-1] = post = self._attachment(post)
                if len(self.queue) == 1:
                    self.child.post(post.number, post.payload)
            except Exception as error:
                self.death = Death(f"could not be given its request on its node ({error})")

    def advance(self) -> None:
        self.death = self.child.death()
        while self.queue and (reply := self.child.reply(self.queue[0].number, False)) is not None:
            post, rows = self.queue.popleft(), None
            if post.writes_rows:
                rows = [
                    each if post.subset is None else each[post.subset] for each in self._columns
                ]
                if self.queue and post.subset is None:
                    rows = [each.copy() for each in rows]
            self.answers.append(Answer(post.number, reply or b"", post.subset, rows))
            if self.queue:
                self.child.post(self.queue[0].number, self.queue[0].payload)

    def has_news(self) -> bool:
        return self.received - len(self.queue) > self.reported

    def report(self, now: float) -> Report:
        answers = [answer for answer in self.answers if answer.number >= self.reported]
        self.reported = self.received - len(self.queue)
        call = self.child.current_call(self.reported, now) if self.queue else (None, 0.0)
        return Report(answers, *call, self.death)

    def close(self, grace: float) -> None:
        self.child.dismiss(grace)
        self._transport.close()

    def _attachment(self, post: Post) -> Post:
        # The caller's table is the backup, since it takes only the rows of finished requests.
        schema = replace(pickle.loads(post.payload)[1], num_envs=self._size, with_backup=False)
        buffer, handle = self._transport.allocate(schema)
        self._columns = list(Table(schema, buffer, range(self._size)).columns.values())
        for column, rows in zip(self._columns, post.rows or (), strict=True):
            column[...] = rows
        return post._replace(payload=self._transport.encode(("attach", schema, handle)), rows=None)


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
        for post in posts:
            if post.worker in lanes:
                lanes[post.worker].accept(post)
        for worker in wanted.keys() & lanes.keys():
            lanes[worker].reported = wanted[worker]
        deadline = start + seconds
        given_work = [lanes[worker] for worker in {post.worker for post in posts} & lanes.keys()]
        while True:
            for lane in lanes.values():
                if lane.busy:
                    lane.advance()
            now, busy = monotonic(), [lane for lane in lanes.values() if lane.busy]
            if len(busy) < len(lanes):
                deadline = min(deadline, now + max(now - start, _LEAST_PATIENCE))
            news = not posts and any([lane.has_news() for lane in lanes.values()])
            if news or now >= deadline or not any([lane.busy for lane in given_work or busy]):
                return {worker: lane.report(now) for worker, lane in lanes.items()}
            awaited = [(lane.child.link, lane.queue[0].number) for lane in busy]
            sleep_until_reply(awaited, deadline - now)

    def stack(self, worker: int) -> str:
        return self._lanes[worker].child.stack()

    def interrupt(self, worker: int) -> None:
        self._lanes[worker].child.interrupt()

    def dismiss(self, worker: int, grace: float) -> None:
        if worker in self._lanes:
            self._lanes.pop(worker).close(grace)
