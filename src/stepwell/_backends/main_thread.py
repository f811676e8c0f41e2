"""Runs a worker's event loop on its main thread, so that signals work as under plain asyncio."""

import os
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from stepwell._protocol.deadlines import Stage
from stepwell._protocol.status import Status
from stepwell._worker.envs.exits import Interrupted


class MainThread:
    """Lets a job claim the main thread within its `with`, and then acts as that job's `Thread`."""

    on_offer: "MainThread | None" = None

    def __init__(self) -> None:
        self.ident = threading.get_ident()
        self._job: Callable[[], None] | None = None
        self._has_ended = threading.Event()

    def __enter__(self) -> Self:
        MainThread.on_offer = self
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        MainThread.on_offer = None

    def take(self, job: Callable[[], None]) -> Self:
        """Claim the main thread for `job`, which `run` will call."""
        self._job = job
        return self

    def join(self, seconds: float) -> None:
        self._has_ended.wait(seconds)

    def run(self, serve: Callable[[], None], status: Status) -> None:
        """Run `serve` to its end: here, or on another thread while this one does its job."""
        if self._job is None:
            serve()
            return

        def serve_beside() -> None:
            try:
                serve()
            except BaseException:
                traceback.print_exc()
                os._exit(1)  # Nothing else would end the job.
            if not self._has_ended.is_set():
                status.begin(0, Stage.CALL)  # So that the pool can interrupt what blocks the job.

        thread = threading.Thread(target=serve_beside, name="stepwell-serve", daemon=True)
        thread.start()
        with suppress(Interrupted):
            self._job()
        self._has_ended.set()
        thread.join()
