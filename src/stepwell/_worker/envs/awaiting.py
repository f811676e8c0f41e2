"""Lets plain functions wait for coroutines, so that async environments need no second engine.

A `PlainCall` runs a function on a stack of its own, a greenlet, within an asyncio task. When that
calls `wait_for`, the task is suspended as by `await`, and the loop runs its other tasks.
"""

import asyncio
import inspect
import traceback
from collections.abc import Awaitable, Callable, Generator
from types import FrameType
from typing import Any

from greenlet import getcurrent, greenlet

from stepwell._worker.envs.exits import Interrupted


class PlainCall:
    """An awaitable that calls a function which may use `wait_for`, at any depth."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function = function
        self._stack: Any = None

    def interrupt(self, task: asyncio.Task[Any]) -> None:
        """Cancel the task that awaits this call, so that its `wait_for` raises `Interrupted`."""
        if self._stack is not None:
            self._stack.is_interrupted = True
            task.cancel()

    def __await__(self) -> Generator[Any, Any, Any]:
        self._stack = stack = greenlet(self._function)
        stack.gr_context = getcurrent().gr_context
        value = stack.switch()
        while not stack.dead:
            try:
                yield value
            except BaseException as error:
                value = stack.switch(error)
            else:
                value = stack.switch(None)
        return value

    def waiting_frames(self) -> list[FrameType]:
        """Return the frames in which it is suspended, outermost first, or none if it runs."""
        frame = self._stack.gr_frame if self._stack else None
        if frame is None:
            return []
        frames = [each for each, _ in traceback.walk_stack(frame)][::-1]
        awaited = frame.f_locals.get("awaitable")
        while inner := getattr(awaited, "cr_frame", None):
            frames.append(inner)
            awaited = awaited.cr_await
        return frames


def wait_for(awaitable: Awaitable[Any]) -> Any:
    """Return the result of an awaitable. Call it only within a `PlainCall`.

    After `PlainCall.interrupt` this raises `Interrupted`, which is no failure. Any other
    cancellation is the environment's own, whatever the task's count of cancellations says.
    """
    steps, suspend = awaitable.__await__(), getcurrent().parent.switch  # type: ignore[union-attr]
    error = None
    try:
        while True:
            error = suspend(steps.send(None) if error is None else steps.throw(error))
    except StopIteration as end:
        return end.value
    except asyncio.CancelledError:
        task = asyncio.current_task()
        if task is None or not vars(getcurrent()).pop("is_interrupted", False):
            raise
        task.uncancel()
        raise Interrupted from None
    finally:
        error = None  # Its traceback has this frame, and the cycle would keep the environment.


def waiting(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that calls `function`, and waits for the result if that is awaitable."""

    def call(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        return wait_for(result) if inspect.isawaitable(result) else result

    return call
