"""A process for one instance, started by the shard that steps it.

Spares need one so that a reset written in Python can run beside a step, and `recycle_after` so
that what a simulator leaks goes with it. A worker with such a shard builds no environment itself,
which makes it safe, and quick, to fork.
"""

import math
import pickle
import sys
import warnings
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any

from stepwell._shard.global_generators import GlobalGenerators
from stepwell._shard.instance import Builder
from stepwell._shard.messages import Parcel, Request, Rules
from stepwell._shard.progress import Progress
from stepwell._shard.proxy import Proxy, Tenant
from stepwell._supervisor.closing import GRACE, SHORT_GRACE
from stepwell._supervisor.deadlines import Deadlines, Stage
from stepwell._transport import losses, pickling, registry
from stepwell._transport.process.child import Child, new_medium
from stepwell._transport.process.cores import woken_on
from stepwell._transport.process.link import ServerEnd, Spin, sleep_until_reply
from stepwell._transport.process.serve import Handler

_CONTEXT = "fork" if sys.platform == "linux" else None
_LONGEST_UNWANTED_RESET = 1.0


@dataclass(frozen=True)
class _TenantService:
    env_id: int
    factory: Parcel
    copy: int
    rules: Rules
    registered: dict[str, pickling.Pickled]

    def open(self, link: ServerEnd, progress: Progress) -> Handler:
        registry.install(self.registered)
        pickling.send_class_definitions()
        build = partial(
            Builder(self.rules.vector_rewards, GlobalGenerators()),
            self.env_id,
            self.factory,
            self.copy,
        )
        tenant = Tenant(build, progress)
        return lambda request: (tenant(request), [])


class Helpers:
    def __init__(self, rules: Rules, context: str | None = _CONTEXT) -> None:
        self._rules = rules
        self._context = context
        self._channels: set[_ProcessChannel] = set()
        self._medium = new_medium()
        self._registered = {} if context == "fork" else registry.export()

    def __call__(self, env_id: int, factory: Parcel, copy: int) -> Proxy:
        service = _TenantService(env_id, factory, copy, self._rules, self._registered)
        # Python objects to forking beside a thread. Ours only waits, and holds no lock.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child = Child(service, self._medium, self._context, Spin.NEVER)
        return Proxy(
            _ProcessChannel(child, range(env_id, env_id + 1), self._rules.deadlines, self._channels)
        )

    def close(self) -> None:
        self._medium.close()


class _ProcessChannel:
    def __init__(
        self, child: Child, block: range, deadlines: Deadlines, siblings: "set[_ProcessChannel]"
    ) -> None:
        siblings.add(self)
        self._siblings = siblings
        self._child = child
        self._block = block
        self._deadlines = deadlines
        self._interval = deadlines.inspection_interval
        self._sent = self._received = 0
        self._payload, self._was_ahead = b"", False
        self._loss: BaseException | None = None

    def send(self, request: Request) -> None:
        if self._received < self._sent and self._loss is None:  # Its asker was interrupted.
            self._child.post(self._received, self._payload)
            self._await_reply(math.inf)
        if self._loss is None:
            ahead, self._payload = request[0] == "prepare", _encode(request)
            self._sent += 1
            # With several resets running there is no free core to steer towards.
            if (ahead or self._was_ahead) and not self._others_are_resetting():
                with woken_on(self._child.pid, our_core=not ahead):
                    self._child.post(self._received, self._payload)
            else:
                self._child.post(self._received, self._payload)
            self._was_ahead = ahead

    def ready(self) -> bool:
        return self._loss is not None or self._child.reply(self._received, False) is not None

    def receive(self) -> Any:
        reply = self._await_reply(math.inf)
        if not reply:
            raise self._loss or InterruptedError("the call was interrupted")
        return _result(reply)

    def ask(self, request: Request) -> Any:
        self.send(request)
        return self.receive()

    def close(self) -> None:
        self._siblings.discard(self)
        grace = 0.0
        try:
            if self._received < self._sent and self._await_reply(_LONGEST_UNWANTED_RESET) is None:
                self._child.interrupt()
                self._await_reply(SHORT_GRACE)
            if self._received == self._sent and self._loss is None and not self._child.death():
                self.send(("close",))
                if reply := self._await_reply(self._deadlines.limit(Stage.CLOSE) or GRACE):
                    grace = GRACE - 1
                    _result(reply)
        finally:
            self._child.dismiss(grace)

    def _others_are_resetting(self) -> bool:
        others = (each for each in self._siblings if each is not self and each._was_ahead)
        return any(each._received < each._sent and not each.ready() for each in others)

    def _await_reply(self, seconds: float) -> Any:
        """`None` if the process is lost, or the time is up."""
        child, number, give_up_at = self._child, self._received, monotonic() + seconds
        slept = False
        while self._loss is None:
            if (reply := child.reply(number, not slept)) is not None:
                self._received += 1
                return reply
            if slept:
                now = monotonic()
                if failure := losses.inspect(child, number, self._block, self._deadlines, now):
                    self._loss = failure.error
                    child.dismiss(0)
                if failure or now > give_up_at:
                    break
            sleep_until_reply([(child.link, number)], self._interval)
            slept = True
        return None


def _result(reply: bytes) -> Any:
    result, failures = pickle.loads(reply)
    if failures:
        raise failures[0].error
    return result


def _encode(request: Request) -> bytes:
    try:
        return pickle.dumps(request, pickle.HIGHEST_PROTOCOL)
    except Exception:
        return pickling.for_worker(request)  # An action of a class that can't be imported.
