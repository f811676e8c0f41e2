"""The interfaces through which a worker runs its subworkers, as threads or as tasks."""

import os
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any, Protocol

from stepwell._backends.subworkers.labels import is_label
from stepwell._backends.subworkers.subworker import Subworker


class Runner(Protocol):
    """The thread or task on which one subworker serves."""

    subworker: Subworker

    def put(self, message: Any) -> None:
        """Queue a message for `Subworker.serve`."""

    def interrupt(self) -> None:
        """Get the subworker out of its current call, if Python can."""

    def frames(self) -> list[FrameType]:
        """Return the frames that it is running or waiting in, outermost first."""


class Scheduler(Protocol):
    """Starts runners. Only the dispatcher's thread uses it and them, apart from `sleep`."""

    def start(self, subworker: Subworker) -> Runner: ...

    def sleep(self, seconds: float) -> None:
        """Wait within a subworker, without holding up any other."""

    def flush(self) -> None:
        """Deliver what the runners have been given since the last time."""

    def holdup(self) -> object | None:
        """Return what has kept all runners from going on since the last look, if anything has.

        That is a `Runner`, or any other object that stays the same while the holdup lasts.
        """

    def close(self, seconds: float) -> None:
        """Wait at most this long for the runners to end, and leave the rest."""


def frames_up_to(frame: FrameType | None) -> list[FrameType]:
    """Return a frame and all that called it, outermost first."""
    return [each for each, _ in traceback.walk_stack(frame)][::-1] if frame else []


def stack_of(frames: Iterable[FrameType]) -> str:
    """Return a line for each of the frames that are not Stepwell's, from the first that is."""
    lines: list[str] | None = None
    for frame in frames:
        code = frame.f_code
        if f"{os.sep}stepwell{os.sep}_" in code.co_filename:
            lines = lines or []
        elif lines is not None and not is_label(code):
            lines.append(f'  File "{code.co_filename}", line {frame.f_lineno} in {code.co_name}')
    return "\n".join(lines or [])
