"""Tells an environment's own attempt to exit, such as `sys.exit()`, from an interrupt."""

from stepwell._errors import EnvExitError, EnvTimeoutError, WorkerDiedError

_INTERRUPTED = "_stepwell_interrupted"


class Interrupted(BaseException):
    """Raised in a worker to get it out of a call that holds up closing."""


def as_failure(raised: BaseException) -> Exception:
    """Return what an environment raised, as an `Exception`. Raise it again if it is no failure."""
    if isinstance(raised, Exception):
        return raised
    if isinstance(raised, KeyboardInterrupt | Interrupted) or _INTERRUPTED in vars(raised):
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


def note_interrupt(raised: BaseException, guard: object) -> None:
    """Mark what a signal handler has raised, with the guard of the call that it cut into."""
    vars(raised)[_INTERRUPTED] = id(guard)


def has_interrupted(raised: BaseException | None, guard: object) -> bool:
    """Return whether a signal handler raised this exception in one of that guard's calls."""
    return getattr(raised, _INTERRUPTED, None) == id(guard)
