"""Makes each call to a pool take effect whole, whatever other threads and signal handlers do."""

from collections.abc import Callable
from sys import _getframe
from threading import get_ident
from types import FrameType
from typing import TYPE_CHECKING, Any

from stepwell._backends import signals

if TYPE_CHECKING:
    from stepwell._pool.plan import StepPlan

_BACKGROUND: Any = 0, None, False
_ONE_THREAD = (
    "a pool is for one thread at a time, and another thread is using this one; "
    "guard it with a lock, or give each thread a pool"
)


class CallGuard:
    """Surrounds, as a context manager, each call that uses a pool's workers or changes its state.

    It refuses a second thread, and holds signal handlers back until the call ends or until it
    waits, at `run_handlers`. A handler that runs there may itself call the pool.

    Attributes:
        nested: For each call that a handler is making, whether it began to hold signals.
        plan: The plan that steps without this guard, while it is on. Any call ends it.
    """

    def __init__(self) -> None:
        self.nested: list[bool] = []
        self.plan: StepPlan | None = None
        self._running: dict[str, tuple[int, FrameType, bool]] = {}
        """The outermost call's thread and frame, and whether it began to hold signals."""
        self._handlers_are_running = False
        self.hand_back: Callable[[], None] = lambda: None
        """Returns once the background thread has let go of this guard."""

    def __enter__(self) -> None:
        thread = get_ident()
        if self.plan and self.plan.is_used_by_another(thread):
            raise RuntimeError(_ONE_THREAD)
        began_hold = signals.hold(self, thread)
        call = thread, _getframe(1), began_hold
        if self._running.setdefault("call", call) is not call:
            try:
                self._enter_beside_another(call)
            except BaseException:
                if began_hold:
                    signals.release()
                raise
        if self.plan:
            self._end_plan(self.plan, call)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self.nested:
            began_hold = self.nested.pop()
        else:
            _, _, began_hold = self._running.pop("call")
        if began_hold:
            signals.release()

    def claim_for_background(self) -> bool:
        """Take the guard for the background thread, unless a call has it. Return whether it did."""
        return self._running.setdefault("call", _BACKGROUND) is _BACKGROUND

    def release_from_background(self) -> None:
        if self._running.get("call") is _BACKGROUND:
            del self._running["call"]

    def forget_unfinished_step(self) -> None:
        """Remove what stood for a step of the plan that a handler has now ended."""
        if (call := self._running.get("call")) and call is not _BACKGROUND and call[1] is None:
            del self._running["call"]

    def run_handlers(self) -> None:
        """Run the handlers of signals that have come. The pool's state must be whole."""
        if not (signals.pending and self._running):
            return
        _, _, began_hold = self._running["call"]
        if self.nested[-1] if self.nested else began_hold:
            before, self._handlers_are_running = self._handlers_are_running, True
            try:
                signals.run_pending()
            finally:
                self._handlers_are_running = before

    def _end_plan(self, plan: "StepPlan", call: tuple[int, FrameType, bool]) -> None:
        thread, frame, began_hold = call
        is_in_handler = plan.end(frame)
        if is_in_handler is None:
            self.__exit__(None, None, None)
            raise RuntimeError(_ONE_THREAD)
        if is_in_handler and not self.nested:
            # The step has yet to enter. This stands for it until it does.
            self._running["call"] = thread, None, False  # type: ignore[assignment]
            self.nested.append(began_hold)

    def _enter_beside_another(self, call: tuple[int, FrameType, bool]) -> None:
        thread, own_frame, began_hold = call
        while (outer := self._running.setdefault("call", call)) is _BACKGROUND:
            self.hand_back()
        if outer is call:
            return
        outer_thread, outer_frame, outer_began_hold = outer
        if thread != outer_thread:
            raise RuntimeError(_ONE_THREAD)
        frame: FrameType | None = own_frame
        while frame and frame is not outer_frame:
            frame = frame.f_back
        if frame is None:  # Two interrupts in quick succession kept that call from leaving.
            self._running["call"] = thread, own_frame, began_hold or outer_began_hold
            self.nested = []
        elif self._handlers_are_running:
            self.nested.append(began_hold)
        else:
            raise RuntimeError(
                "the pool is in the middle of a call that runs in this process, so a signal "
                "handler or an environment can't use it; set a flag, and act after the call"
            )
