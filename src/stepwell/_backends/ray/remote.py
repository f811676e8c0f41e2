"""The caller's stand-ins for a node's actor and for each of its workers."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import ray

from stepwell._backends.base import Death, Listener
from stepwell._backends.local_copy import LocalCopy
from stepwell._backends.ray.node import WINDOW, Answer, Post, Report
from stepwell._protocol.status import Activity, Status

_ASK_SECONDS = 30.0
_SUSPICIOUS_SILENCE = 5.0


class RoutedCommand(NamedTuple):
    """An encoded command, with what its node must know in order to send the right rows back."""

    message: bytes
    writes_rows: bool
    rows: list[int] | None
    attaches: bool


class RemoteNode:
    """Sends commands to one node's actor, and hands its reports to the workers' stand-ins.

    Attributes:
        outbox: The commands that the next `flush` will send.
        calls: The calls of `Node.exchange` whose results have not been taken, oldest first.
        loss: How the node was lost, or `None` while it can be reached.
    """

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
        """Send all that has been posted to this node's workers, in one call."""
        if self.outbox:
            self._exchange(self.outbox, {})
            self.outbox = []

    def listen(self, wanted: dict[int, int]) -> None:
        """Make sure that a call is under way, to bring the answers that earlier ones did not."""
        self.flush()
        if self.reachable() and not self.calls:
            self._exchange([], wanted)

    def receive(self, seconds: float) -> None:
        """Take the reports of the oldest call, if they come within `seconds`."""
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
        """Call a method of the actor and return its result, or `None` if the node is lost."""
        if self.reachable():
            try:
                call = getattr(self._actor, method).remote(*arguments)
                return ray.get(call, timeout=_ASK_SECONDS)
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
        """Record the node as lost, and kill its actor."""
        if self.reachable():
            self.loss = Death(f"was lost with its Ray actor on node {self.node_id[:8]} ({cause})")
            self.calls.clear()
            ray.kill(self._actor)


class RemoteWorker:
    """A `RunningWorker` on a node. Taking a reply copies its rows into the caller's table."""

    window = WINDOW

    def __init__(self, node: RemoteNode, key: int, block: range, local_copy: LocalCopy) -> None:
        self.node = node
        self.key = key
        self.status = Status()
        self.status.clear()
        self.answers: dict[int, Answer] = {}
        self._block = block
        self._local_copy = local_copy
        self._posted = 0
        self._call: tuple[Activity | None, float] = None, 0.0
        self._death: Death | None = None
        self._notices: deque[bytes] = deque()
        self._partial: dict[int, Sequence[bytes]] = {}
        """By command, the partial replies that came with the latest reply."""
        self._left: dict[int, Sequence[bytes]] = {}
        """By command, those that the node found when it killed the worker."""
        node.workers[key] = self

    def post(self, number: int, command: RoutedCommand) -> None:
        if number < self._posted:
            return
        message, writes_rows, rows, attaches = command
        contents = self._local_copy.read(self._block) if attaches else None
        self.node.outbox.append((self.key, number, message, writes_rows, rows, contents))
        self._posted = number + 1

    def take(self, report: Report) -> None:
        """Store what the node has reported of this worker."""
        answers, activity, seconds, self._death, notices = report
        self._notices += notices
        for answer in answers:
            self.answers[answer[0]] = answer
        self._call = activity, seconds
        self.status.show(activity)

    def reply(self, number: int, spin: bool) -> Any:
        if number not in self.answers:
            return None
        _, message, subset, rows, partial = self.answers[number]
        self.answers.pop(number - 1, None)
        if rows is not None:
            self._local_copy.write(self._block, subset, rows)
            self._partial = {number: partial}
            self.answers[number] = number, message, None, None, ()  # Frees Ray's shared memory.
        return message

    def partial_replies(self, number: int) -> Sequence[bytes]:
        return self._partial.pop(number, ()) or self._left.pop(number, ())

    def pass_notices(self, listener: Listener) -> None:
        while self._notices:
            if answer := listener(self._notices[0]):
                self.node.ask("deposit", self.key, answer)
            self._notices.popleft()

    def death(self) -> Death | None:
        if self._death is None and self.node.loss:
            self.status.show(None)  # Whichever environment was running is not to blame.
        return self._death or self.node.loss

    def current_call(self, awaited: int, now: float) -> tuple[Activity | None, float]:
        """Return the current call and its seconds so far, as timed on the node.

        Timing it here would add the time that reports spend on their way. If the node itself has
        long been silent, return no call and the length of that silence.
        """
        if self.node.silence > _SUSPICIOUS_SILENCE:
            return None, self.node.silence
        return self._call

    def stack(self) -> str:
        return self.node.ask("stack", self.key) or ""

    def interrupt(self) -> None:
        self.node.ask("interrupt", self.key)

    def stop_rollouts(self) -> None:
        self.node.ask("stop_rollouts", self.key)

    def kill(self) -> None:
        if self.key in self.node.workers:
            self._left = self.node.ask("kill", self.key) or {}
        self.terminate(0)

    def terminate(self, grace: float) -> None:
        if self.node.workers.pop(self.key, None):
            self.node.ask("terminate", self.key, grace)
