"""Tells an environment's own attempt to exit, such as `sys.exit()`, from an interrupt."""

from types import TracebackType

from stepwell._errors import EnvExitError, EnvTimeoutError, WorkerDiedError


class Interrupted(BaseException):
    """Raised in a worker to get it out of a call that holds up closing."""


def as_failure(raised: BaseException) -> Exception:
    """Return what an environment raised, as an `Exception`. Raise it again if it is no failure."""
    if isinstance(raised, Exception):
        return raised
    if isinstance(raised, KeyboardInterrupt | Interrupted) or _from_handler(raised.__traceback__):
        raise raised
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


def _from_handler(traceback: TracebackType | None) -> bool:
    """Return whether a signal handler raised the exception, as one for SIGTERM often does.

    A handler is known by its argument, which is the frame that it interrupted.
    """
    while traceback:
        frame, traceback = traceback.tb_frame, traceback.tb_next
        code = frame.f_code
        values = [frame.f_locals.get(name) for name in code.co_varnames[: code.co_argcount + 1]]
        values += values[-1] if values and type(values[-1]) is tuple else ()  # Its `*args`.
        if frame.f_back and any(value is frame.f_back for value in values):
            return True
    return False
