"""Hands out free environments to those who wait for one, first come, first served."""

import threading
from collections import deque
from concurrent.futures import Future


class FreeEnvs:
    """Keeps the ids of the environments that no lease holds. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._free: deque[int] = deque()
        self._waiting: deque[Future[int]] = deque()
        self._error: BaseException | None = None

    def ask(self) -> Future[int]:
        """Return the future of an id. One who no longer wants it must call `withdraw`."""
        request: Future[int] = Future()
        with self._lock:
            if self._error:
                request.set_exception(self._error)
            elif self._free:
                request.set_result(self._free.popleft())
            else:
                self._waiting.append(request)
        return request

    def withdraw(self, request: Future[int]) -> None:
        """Give up a request, and with it any id that it has been granted."""
        with self._lock:
            is_granted = not request.cancel() and request.exception() is None
        if is_granted:
            self.give(request.result())

    def give(self, env_id: int) -> None:
        """Give a free environment to the first that waits, or keep it for the next to ask."""
        with self._lock:
            while self._waiting:
                if (request := self._waiting.popleft()).set_running_or_notify_cancel():
                    request.set_result(env_id)
                    return
            self._free.append(env_id)

    def close(self, error: BaseException) -> None:
        """Give this error to all who wait, now or later."""
        with self._lock:
            self._error = error
            while self._waiting:
                if (request := self._waiting.popleft()).set_running_or_notify_cancel():
                    request.set_exception(error)
