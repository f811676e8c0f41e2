"""Runs each subworker on a thread, for `threads=True`."""

import sys
import threading
import time
from collections import deque
from queue import SimpleQueue
from types import FrameType
from typing import Any
from weakref import WeakSet

import numpy as np

from stepwell._backends.subworkers.scheduler import frames_up_to
from stepwell._backends.subworkers.subworker import Subworker
from stepwell._util import alarms


class _ThreadRunner:
    """A `Runner` on a daemon thread, so that a call that never returns can't hold up the exit."""

    def __init__(self, subworker: Subworker, threads: "Threads") -> None:
        self.subworker = subworker
        self.is_idle = False
        self.wakeups: SimpleQueue[None] = SimpleQueue()
        self._threads = threads
        self._messages: deque[Any] = deque()
        name = f"stepwell-environment-{subworker.env_id}"
        self.thread = threading.Thread(None, self._serve, name, (np.geterr(),), daemon=True)
        self.thread.start()

    def put(self, message: Any) -> None:
        self._messages.append(message)
        self._threads.unwoken.append(self)

    def interrupt(self) -> None:
        """Do nothing: Python can't get a thread out of a wait."""

    def frames(self) -> list[FrameType]:
        return frames_up_to(sys._current_frames().get(self.thread.ident or 0))

    def _serve(self, numpy_errors: dict[str, Any]) -> None:
        np.seterr(**numpy_errors)  # The caller's setting, which a new thread does not inherit.
        self.subworker.serve(self._next_message)

    def _next_message(self) -> Any:
        self.is_idle = True
        while not self._messages:
            self.wakeups.get()
            if not self._messages:
                self._threads.flush()
        self.is_idle = False
        self._threads.flush()
        return self._messages.popleft()


class Threads:
    """The `Scheduler` of threads.

    Each thread that starts a command wakes the next. Woken all at once, none would start until the
    last had been woken, and all would compete for the GIL.
    """

    sleep = staticmethod(time.sleep)

    def __init__(self) -> None:
        alarms.watch()
        self.unwoken: deque[_ThreadRunner] = deque()
        self._threads: WeakSet[threading.Thread] = WeakSet()

    def start(self, subworker: Subworker) -> _ThreadRunner:
        runner = _ThreadRunner(subworker, self)
        self._threads.add(runner.thread)
        return runner

    def flush(self) -> None:
        """Wake one idle thread. A busy one finds its messages by itself."""
        while self.unwoken:
            try:
                runner = self.unwoken.popleft()
            except IndexError:
                return
            if runner.is_idle:
                runner.wakeups.put(None)
                return

    def holdup(self) -> None:
        """Return `None`: a thread that held up the others would hold up this one too."""

    def close(self, seconds: float) -> None:
        self.flush()
        deadline = time.monotonic() + seconds
        for thread in list(self._threads):
            thread.join(max(deadline - time.monotonic(), 0))
