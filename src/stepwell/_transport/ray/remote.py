"""The caller's ends of a node and of its workers."""

from collections import deque
from typing import Any

import ray

from stepwell._shard.progress import Activity, Progress
from stepwell._transport.base import Death
from stepwell._transport.ray.mirror import Mirror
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
        if self.reachable() and not self.calls:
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

    def __init__(self, node: RemoteNode, key: int, block: range, mirror: Mirror) -> None:
        self.node = node
        self.key = key
        self.progress = Progress()
        self.progress.clear()
        self.answers: dict[int, Answer] = {}
        self._block = block
        self._mirror = mirror
        self._posted = 0
        self._call: tuple[Activity | None, float] = None, 0.0
        self._death: Death | None = None
        node.workers[key] = self

    def post(self, number: int, payload: Any) -> None:
        if number < self._posted:
            return
        method, subset, data = ("step", None, payload) if type(payload) is bytes else payload
        rows = self._mirror.read(self._block) if method == "attach" else None
        writes_rows = method in ("step", "reset", "restore")
        self.node.outbox.append((self.key, number, data, writes_rows, subset, rows))
        self._posted = number + 1

    def take(self, report: Report) -> None:
        answers, activity, seconds, self._death = report
        for answer in answers:
            self.answers[answer[0]] = answer
        self._call = activity, seconds
        self.progress.show(activity)

    def reply(self, number: int, spin: bool) -> Any:
        if number not in self.answers:
            return None
        _, payload, subset, rows = self.answers[number]
        self.answers.pop(number - 1, None)
        if rows is not None:
            self._mirror.write(self._block, subset, rows)
            self.answers[number] = number, payload, None, None  # Frees Ray's shared memory.
        return payload

    def death(self) -> Death | None:
        if self._death is None and self.node.loss:
            self.progress.show(None)  # Whichever environment was running is not to blame.
        return self._death or self.node.loss

    def current_call(self, awaited: int, now: float) -> tuple[Activity | None, float]:
        """As timed on the node, since news that has been on its way would overstate it."""
        if self.node.silence > _SUSPICIOUS_SILENCE:
            return None, self.node.silence
        return self._call

    def stack(self) -> str:
        return self.node.ask("stack", self.key) or ""

    def interrupt(self) -> None:
        self.node.ask("interrupt", self.key)

    def halt(self) -> None:
        self.dismiss(0)

    def dismiss(self, grace: float) -> None:
        if self.node.workers.pop(self.key, None):
            self.node.ask("dismiss", self.key, grace)
