"""Runs an instance on a thread of its own, for spares that can't be given a process."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from queue import SimpleQueue
from typing import Any

from stepwell._errors import log
from stepwell._protocol.commands import Close, InstanceCall
from stepwell._protocol.payloads import Payload
from stepwell._protocol.shutdown import GRACE
from stepwell._protocol.status import Status
from stepwell._util import alarms
from stepwell._worker.envs.builder import Copies
from stepwell._worker.envs.carry.files import Outputs
from stepwell._worker.envs.exits import Interrupted, as_failure
from stepwell._worker.envs.instance import Instance
from stepwell._worker.envs.remote import InstanceServer, RemoteInstance


def on_thread(
    build: Callable[[int, Payload, int, Outputs], Instance],
    close_timeout: float | None,
    env_id: int,
    factory: Payload,
    copy: int,
    goes_on_with: Outputs,
) -> RemoteInstance:
    """Return an instance that is built and reset on a thread of its own."""
    alarms.watch()
    opened = factory.open()
    server = InstanceServer(partial(build, env_id, factory, copy, goes_on_with), Status())
    any_thread = isinstance(opened, Copies) and opened.any_thread
    return RemoteInstance(_ThreadClient(server, any_thread, close_timeout))


class _ThreadClient:
    """Runs calls on a daemon thread, so that a reset that never returns can't hold up the exit."""

    def __init__(
        self, server: InstanceServer, any_thread: bool, close_timeout: float | None
    ) -> None:
        self._server = server
        self._any_thread = any_thread
        self._close_timeout = close_timeout
        self._jobs: SimpleQueue[tuple[InstanceCall | Close, Future[Any]]] = SimpleQueue()
        self._latest: Future[Any] = Future()
        self._latest.set_result(None)
        self._thread = threading.Thread(target=self._serve, name="stepwell-instance", daemon=True)
        self._thread.start()

    def start(self, call: InstanceCall | Close) -> None:
        self._latest = Future()
        self._jobs.put((call, self._latest))

    def ready(self) -> bool:
        return self._latest.done()

    def result(self) -> Any:
        return self._latest.result()

    def call(self, call: InstanceCall) -> Any:
        """Run a call and return its result. An idle `any_thread` instance runs it right here."""
        if self._any_thread and self.ready():
            return self._server.handle(call)
        self.start(call)
        return self.result()

    def close(self) -> None:
        """Close the instance, or warn and leave its thread if that stays busy."""
        running = self._latest
        self.start(Close())
        if wait([running], GRACE).done:
            self._thread.join(self._close_timeout)
        if self.ready():
            self.result()
        else:
            log.warning("An environment's thread is still busy, and is left before it has closed.")

    def _serve(self) -> None:
        call = None
        while not isinstance(call, Close):
            call, future = self._jobs.get()
            try:
                result = self._server.handle(call)
                if not isinstance(call, Close):
                    alarms.check()
                future.set_result(result)
            except (KeyboardInterrupt, Interrupted) as error:
                future.set_exception(error)
            except BaseException as raised:
                future.set_exception(as_failure(raised))
