"""The caller's ends of a node and of its workers."""

from collections import deque
from typing import Any

import ray
from numpy.typing import NDArray

from stepwell._shard.progress import Activity, Progress
from stepwell._transport.base import Death
from stepwell._transport.ray.node import WINDOW, Answer, Post, Report

_ERRAND_SECONDS = 30.0
_SUSPICIOUS_SILENCE = 5.0


class RemoteNode:
    def __init__(self, actor: Any, node_id: str, heartbeat: float) -> None:
        self.node_id = node_id
        self.workers: dict[int, RemoteWorker] = {}
        self.outbox: list[Post] = []
        self.calls: deque[Any] = deque()
        self.loss: Death | None = None
        self.silence = 0.0
        """Seconds that have been spent waiting for it since it last answered."""
        self._actor = actor
        self._heartbeat = heartbeat

    def flush(self) -> None:
        """One call, for all that has been posted to its workers."""
        if self.outbox:
            self._exchange(self.outbox, {})
            self.outbox = []

    def listen(self, wanted: dict[int, int]) -> None:
        """Makes sure that a call is on its way, to bring answers that earlier ones did not."""
        self.flush()
        if not self.calls:
            self._exchange([], wanted)

    def receive(self, seconds: float) -> None:
        """Takes in the answer to the oldest call, if it comes in time."""
        try:
            reports: dict[int, Report] = ray.get(self.calls[0], timeout=seconds)
        except ray.exceptions.GetTimeoutError:
            self.silence += seconds
        except ray.exceptions.RayError as error:
            self._lose(type(error).__name__)
        else:
            self.silence = 0.0
            for key, report in reports.items():
                if key in self.workers:
                    self.workers[key].take(report)
            self.calls.popleft()

    def ask(self, method: str, *arguments: Any) -> Any:
        """`None` if the node is lost."""
        if self.reachable():
            try:
                call = getattr(self._actor, method).remote(*arguments)
                return ray.get(call, timeout=_ERRAND_SECONDS)
            except ray.exceptions.RayTaskError:
                raise
            except ray.exceptions.RayError as error:
                self._lose(type(error).__name__)
        return None

    def reachable(self) -> bool:
        # Any use of a handle after `ray.shutdown`, which also runs at exit, would start Ray anew.
        if self.loss is None and not ray.is_initialized():
            self.loss = Death("was lost when Ray was shut down")
            self.calls.clear()
        return self.loss is None

    def close(self) -> None:
        self._lose("the pool closed")

    def _exchange(self, posts: list[Post], wanted: dict[int, int]) -> None:
        if self.reachable():
            self.calls.append(self._actor.exchange.remote(posts, wanted, self._heartbeat))

    def _lose(self, cause: str) -> None:
        if self.reachable():
            self.loss = Death(f"was lost with its Ray actor on node {self.node_id[:8]} ({cause})")
            self.calls.clear()
            ray.kill(self._actor)


class RemoteWorker:
    """Copies the rows of each finished request into the caller's table."""

    window = WINDOW

    def __init__(self, node: RemoteNode, key: int, block: range, table: list[NDArray[Any]]) -> None:
        """`table` is shared with the transport, which puts the columns in it once there are any."""
        self.node = node
        self.key = key
        self.progress = Progress()
        self.progress.clear()
        self.answers: dict[int, Answer] = {}
        self._block = slice(block.start, block.stop)
        self._table = table
        self._posted = 0
        self._latest = Report([], None, 0.0, None)
        node.workers[key] = self

    def post(self, number: int, payload: Any) -> None:
        if number < self._posted:
            return
        method, subset, data = ("step", None, payload) if type(payload) is bytes else payload
        rows = [column[self._block] for column in self._table] if method == "attach" else None
        writes_rows = method in ("step", "reset", "restore")
        self.node.outbox.append(Post(self.key, number, data, writes_rows, subset, rows))
        self._posted = number + 1

    def take(self, report: Report) -> None:
        self.answers.update({answer.number: answer for answer in report.answers})
        self._latest = report._replace(answers=[])
        self.progress.show(report.activity)

    def reply(self, number: int, spin: bool) -> Any:
        answer = self.answers.get(number)
        if answer is None:
            return None
        self.answers.pop(number - 1, None)
        if answer.rows is not None:
            where = slice(None) if answer.subset is None else answer.subset
            for column, rows in zip(self._table, answer.rows, strict=True):
                column[self._block][where] = rows
            self.answers[number] = answer._replace(rows=None)  # Frees Ray's shared memory.
        return answer.payload

    def death(self) -> Death | None:
        if self._latest.death is None and not self.node.reachable():
            self.progress.show(None)  # Whichever environment was running is not to blame.
        return self._latest.death or self.node.loss

    def current_call(self, awaited: int, now: float) -> tuple[Activity | None, float]:
        """As timed on the node, since news that has been on its way would overstate it."""
        if self.node.silence > _SUSPICIOUS_SILENCE:
            return None, self.node.silence
        return self._latest.activity, self._latest.seconds

    def stack(self) -> str:
        return self.node.ask("stack", self.key) or ""

    def interrupt(self) -> None:
        self.node.ask("interrupt", self.key)

    def halt(self) -> None:
        self.dismiss(0)

    def dismiss(self, grace: float) -> None:
        if self.node.workers.pop(self.key, None):
            self.node.ask("dismiss", self.key, grace)
