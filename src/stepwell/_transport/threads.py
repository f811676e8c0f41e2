"""A thread for one instance, which is how spares work ahead when there are no workers."""

import threading
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any

from stepwell._shard.instance import Builder, Copies
from stepwell._shard.messages import Parcel, Request
from stepwell._shard.progress import Progress
from stepwell._shard.proxy import Proxy, Tenant
from stepwell._supervisor.closing import GRACE

_Job = tuple[Request, "Future[Any]"]


def on_thread(build: Builder, env_id: int, factory: Parcel, copy: int) -> Proxy:
    opened = factory.open()
    tenant = Tenant(partial(build, env_id, factory, copy), Progress())
    return Proxy(_ThreadChannel(tenant, isinstance(opened, Copies) and opened.any_thread))


class _ThreadChannel:
    """The thread is a daemon, so that a reset that never returns can't hold up the exit."""

    def __init__(self, tenant: Tenant, any_thread: bool) -> None:
        self._tenant = tenant
        self._any_thread = any_thread
        self._jobs: SimpleQueue[_Job] = SimpleQueue()
        self._latest: Future[Any] = Future()
        self._latest.set_result(None)
        self._thread = threading.Thread(target=self._serve, name="stepwell-instance", daemon=True)
        self._thread.start()

    def send(self, request: Request) -> None:
        self._latest = Future()
        self._jobs.put((request, self._latest))

    def ready(self) -> bool:
        return self._latest.done()

    def receive(self) -> Any:
        return self._latest.result()

    def ask(self, request: Request) -> Any:
        if self._any_thread and self.ready():
            return self._tenant(request)
        self.send(request)
        return self.receive()

    def close(self) -> None:
        self.send(("close",))
        self._thread.join(GRACE)
        if self.ready():
            self.receive()

    def _serve(self) -> None:
        request: Request = ("",)
        while request[0] != "close":
            request, future = self._jobs.get()
            try:
                future.set_result(self._tenant(request))
            except BaseException as error:
                future.set_exception(error)
