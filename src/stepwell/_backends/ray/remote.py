"""The pool's end of the link to a node's actor."""

from collections import deque
from typing import Any

import ray

from stepwell._backends.base import Death, Listener
from stepwell._backends.multiplexer import Host, HostedWorker
from stepwell._backends.ray.node import WINDOW
from stepwell._protocol.exchange import DEPOSIT, NOTICE, Item

_ASK_SECONDS = 30.0


class RemoteNode(Host):
    """The `Host` of one node's workers. Orders and reports travel in calls of its actor.

    Attributes:
        calls: The calls of `Node.exchange` whose results have not been taken, oldest first.
        loss: How the node was lost, or `None` while it can be reached.
    """

    window = WINDOW

    def __init__(self, actor: Any, node_id: str, heartbeat: float) -> None:
        super().__init__()
        self.node_id = node_id
        self.calls: deque[Any] = deque()
        self.loss: Death | None = None
        self._notices: deque[tuple[int, bytes]] = deque()
        self._actor = actor
        self._heartbeat = heartbeat

    def control(self, order: Item) -> None:
        """Have an order carried out now, so that a lost node or a failed start shows at once."""
        self._take(self.ask("carry_out", order) or [])

    def pass_notices(self, listener: Listener) -> None:
        while self._notices:
            key, notice = self._notices[0]
            if answer := listener(notice):
                self.control((DEPOSIT, key, 0, answer))
            self._notices.popleft()

    def death(self) -> Death | None:
        return self.loss

    def stack(self, worker: HostedWorker) -> str:
        return self.ask("stack", worker.key) or ""

    def flush(self) -> None:
        """Send all that has been posted to this node's workers, in one call."""
        if self.orders:
            self._exchange(self.orders, {})
            self.orders = []

    def listen(self, wanted: dict[int, int]) -> None:
        """Make sure that a call is under way, to bring the replies that earlier ones did not."""
        self.flush()
        if self.reachable() and not self.calls:
            self._exchange([], wanted)

    def receive(self, seconds: float) -> None:
        """Take the reports of the oldest call, if they come within `seconds`."""
        try:
            reports = ray.get(self.calls[0], timeout=seconds)
        except ray.exceptions.GetTimeoutError:
            self.silence += seconds
        except ray.exceptions.RayError as error:
            self._lose(type(error).__name__)
        else:
            self.silence = 0.0
            self._take(reports)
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
            self._record_loss("was lost when Ray was shut down")
        return self.loss is None

    def close(self) -> None:
        self._lose("the pool closed")

    def _exchange(self, orders: list[Item], wanted: dict[int, int]) -> None:
        if self.reachable():
            self.calls.append(self._actor.exchange.remote(orders, wanted, self._heartbeat))

    def _take(self, reports: list[Item]) -> None:
        for kind, key, number, content in reports:
            if worker := self.workers.get(key):
                if kind == NOTICE:
                    self._notices.append((key, content))
                else:
                    worker.take(kind, number, content)

    def _lose(self, cause: str) -> None:
        """Record the node as lost, and kill its actor."""
        if self.reachable():
            self._record_loss(f"was lost with its Ray actor on node {self.node_id[:8]} ({cause})")
            ray.kill(self._actor)

    def _record_loss(self, how: str) -> None:
        self.loss = Death(how)
        self.calls.clear()
        for worker in self.workers.values():
            if not worker.own_death:
                worker.status.show(None)  # Whichever environment was running is not to blame.
