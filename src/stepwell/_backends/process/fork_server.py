"""Follows a process that `multiprocessing`'s fork server has started, even if that server ends."""

import time
from contextlib import suppress
from multiprocessing.process import BaseProcess

import psutil

_SERVER_IS_GONE = 255


class ServedProcess:
    """A SIGTERM to the whole job ends the server, and `multiprocessing` then reports an exit."""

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

    def join(self, timeout: float | None = None) -> None:
        start = time.monotonic()
        self._process.join(timeout)
        while self.exitcode is None and (timeout is None or time.monotonic() - start < timeout):
            time.sleep(0.01)

    def kill(self) -> None:
        if self._watched:
            with suppress(psutil.Error):
                self._watched.kill()

    def _is_alive(self) -> bool:
        with suppress(psutil.Error):
            if self._watched and self._watched.is_running():
                return bool(self._watched.status() != psutil.STATUS_ZOMBIE)
        return False
