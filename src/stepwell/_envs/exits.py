"""Tells an environment's own attempt to exit, such as `sys.exit()`, from an interrupt."""

import sys
from traceback import walk_stack, walk_tb
from types import FrameType, TracebackType

from stepwell._errors import EnvExitError, EnvTimeoutError, WorkerDiedError


class Interrupted(BaseException):
    """Raised in a worker to get it out of a call that holds up closing."""


def as_failure(raised: BaseException) -> Exception:
    """Return what an environment raised, as an `Exception`. Raise it again if it is no failure."""
    if isinstance(raised, Exception):
        return raised
    if isinstance(raised, KeyboardInterrupt | Interrupted) or _from_handler(raised.__traceback__):
        raise raised
    return as_exit_error(raised)


def as_exit_error(raised: BaseException) -> EnvExitError:
    """Return the error that stands for something raised that is no `Exception`."""
    if isinstance(raised, SystemExit):
        error = EnvExitError(f"an environment called sys.exit({raised.code!r})")
        error.exitcode = raised.code if isinstance(raised.code, int) else int(bool(raised.code))
    else:
        error = EnvExitError(f"an environment raised {raised!r}")
    error.__cause__ = raised
    return error


def ended_its_process(error: BaseException) -> bool:
    """Return whether an error is a death or a hang, and not an environment's exception."""
    return isinstance(error, WorkerDiedError | EnvTimeoutError) and type(error) is not EnvExitError


def interrupted_frames() -> list[FrameType]:
    """Return the frames of the calls that a signal has cut into, for code that runs because of it.

    That is a handler, or a `finally` or `except` that the handler's exception has reached.
    """
    frames = [frame for frame, _ in walk_stack(sys._getframe())]
    for index, frame in enumerate(frames):
        if _is_handler(frame):
            return frames[index + 1 :]
    error = sys.exception()
    if error and (isinstance(error, KeyboardInterrupt) or _from_handler(error.__traceback__)):
        return [frame for frame, _ in walk_tb(error.__traceback__)]
    return []


def _from_handler(traceback: TracebackType | None) -> bool:
    """Return whether a signal handler raised the exception, as one for SIGTERM often does."""
    return any(_is_handler(frame) for frame, _ in walk_tb(traceback))


def _is_handler(frame: FrameType) -> bool:
    """Return whether a frame is a signal handler's, whose argument is the frame that called it."""
    code = frame.f_code
    values = [frame.f_locals.get(name) for name in code.co_varnames[: code.co_argcount + 1]]
    values += values[-1] if values and type(values[-1]) is tuple else ()  # Its `*args`.
    return frame.f_back is not None and any(value is frame.f_back for value in values)
