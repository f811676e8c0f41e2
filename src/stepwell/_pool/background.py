"""Looks after a pool's workers on a thread, while they have work and the caller is away.

The thread does what a wait does: it takes replies, posts what was queued behind them, and replaces
lost workers. It holds the pool's guard meanwhile, and hands that back at the caller's next call.
A pool that only steps in lock step never has one.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING

from stepwell._backends.wakeup import Wakeup
from stepwell._errors import log

if TYPE_CHECKING:
    from stepwell._pool.worker_group import WorkerGroup

# How long the caller must have been away. Handing back costs it more than most steps take.
_SOON, _LATER = 0.002, 0.1
_IDLE_SECONDS = 1.0


class Background:
    """Starts and stops the thread of one group of workers."""

    def __init__(self, group: "WorkerGroup") -> None:
        self._group = group
        self.forget()

    def forget(self) -> None:
        """Know of no thread, as is right at first and in a fork."""
        self._wakeup: Wakeup | None = None
        """Exists for as long as the thread does."""
        self._is_hurried, self._has_ended = threading.Event(), threading.Event()
        self._serving = threading.Lock()
        self._thread_id: int | None = None
        self._due = self._last_work = 0.0
        self._is_wanted = self._is_stopped = False
        self._error: BaseException | None = None
        self._afterwards: Callable[[], object] | None = None

    @property
    def is_here(self) -> bool:
        """Whether the code that asks is running on the thread."""
        return threading.get_ident() == self._thread_id

    def begin(self, is_urgent: bool) -> None:
        """Look after work that was just sent. It `is_urgent` if a worker may wait for the pool."""
        self._last_work = now = monotonic()
        self._due = now + (_SOON if is_urgent else _LATER)
        if self._wakeup is None:
            self._start()
        elif is_urgent:
            self._is_hurried.set()

    def hand_back(self) -> None:
        """Have the thread let go of the guard, and raise any error that it has met."""
        if self.is_here:
            raise RuntimeError(
                "the pool is supervising its workers on this thread, so a log handler or a "
                "finaliser can't use it; set a flag, and act on it in your own loop"
            )
        self._is_wanted = True
        if wakeup := self._wakeup:
            wakeup.set()
        with self._serving:
            self._is_wanted, self._due = False, monotonic() + _LATER
            error, self._error = self._error, None
        if error:
            self._group.guard.release_from_background()
            raise error

    def stop(self, afterwards: Callable[[], object]) -> bool:
        """End the thread, and return whether that is done.

        The garbage collector may call this on the thread itself, which then runs `afterwards`.
        """
        if self.is_here:
            self._is_stopped, self._afterwards = True, afterwards
            return False
        if wakeup := self._wakeup:
            self._is_stopped = True
            self._is_hurried.set()
            wakeup.set()
            self._has_ended.wait()
            self._is_stopped = False
        with self._serving:
            error, self._error = self._error, None
        if error:
            self._group.guard.release_from_background()
            log.warning("The pool met an error in the background: %r", error)
        return True

    def _start(self) -> None:
        # Where a limit forbids this, the work goes on at the next wait. The thread is not kept, as
        # a module that holds a running one is not forked.
        with suppress(OSError):
            self._wakeup, self._has_ended = Wakeup(), threading.Event()
            arguments = self._wakeup, self._has_ended
            try:
                threading.Thread(
                    None, self._run, "stepwell-background", arguments, daemon=True
                ).start()
            except RuntimeError:
                self._wakeup.close()
                self._wakeup = None

    def _run(self, wakeup: Wakeup, has_ended: threading.Event) -> None:
        self._thread_id, pause = threading.get_ident(), _SOON
        try:
            while not self._is_stopped and self._wakeup is wakeup:
                if self._is_hurried.wait(max(self._due - monotonic(), pause)):
                    self._is_hurried.clear()
                    pause = _SOON
                elif monotonic() >= self._due and not self._is_stopped:
                    pause = min(2 * pause, _LATER)
                    self._serve(wakeup)
        finally:
            if self._wakeup is wakeup:
                self._wakeup = None
            if self.is_here:
                self._thread_id = None  # A later thread may get the same id.
            wakeup.close()
            has_ended.set()
        if self._afterwards:
            self._afterwards()

    def _serve(self, wakeup: Wakeup) -> None:
        """Take the guard if it is free, and wait until the work is done or the caller is back."""
        group = self._group

        def is_over() -> bool:
            wakeup.clear()
            busy = [handle for handle in group.handles if handle.busy]
            if self._is_wanted or self._is_stopped or not busy:
                return True
            return not group.may_replace() and any(it.worker.death() for it in busy)

        with self._serving:
            if self._is_wanted or not group.guard.claim_for_background():
                return
            try:
                if not is_over():
                    group.wait_until(is_over, None, wakeup)
                    self._last_work = monotonic()
                elif monotonic() - self._last_work > _IDLE_SECONDS:
                    self._wakeup = None
            except BaseException as error:
                self._error, self._wakeup = error, None  # The guard stays taken, for `hand_back`.
            else:
                group.guard.release_from_background()
