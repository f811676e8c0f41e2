"""Follows a process that `multiprocessing`'s fork server has started, even if that server ends."""

import time
from contextlib import suppress
from multiprocessing.process import BaseProcess

import psutil

from stepwell._backends.process import process_tree

_SERVER_IS_GONE = 255


class ServedProcess:
    """A process from the fork server, which has an exit code only once it has really ended.

    A SIGTERM to the whole job ends the server, and `multiprocessing` then reports an exit.
    """

    def __init__(self, process: BaseProcess) -> None:
        self._process = process
        self.pid = process.pid
        self.close = process.close
        self._watched: psutil.Process | None = None
        with suppress(psutil.Error):
            self._watched = psutil.Process(process.pid)

    @property
    def exitcode(self) -> int | None:
        code = self._process.exitcode
        return None if code == _SERVER_IS_GONE and self._is_alive() else code

    def join(self, timeout: float) -> None:
        start = time.monotonic()
        self._process.join(timeout)
        while self.exitcode is None and time.monotonic() - start < timeout:
            time.sleep(0.01)

    def kill(self) -> None:
        if self._watched:
            with suppress(psutil.Error):
                self._watched.kill()

    def _is_alive(self) -> bool:
        watched = self._watched
        return bool(watched and watched.is_running() and process_tree.is_alive(watched))
