"""Defines Stepwell's errors, warnings and log, and how their messages name environments."""

import logging
import os
import sys
import warnings
from collections.abc import Iterable
from functools import cache
from typing import Any

log = logging.getLogger("stepwell")

NO_MESSAGE = "<no message>"

_PACKAGE = os.path.dirname(__file__) + os.sep


class StepwellError(Exception):
    """The base of every error class that Stepwell defines.

    An environment's own exception keeps its type, and a mistaken argument is a `ValueError` or a
    `TypeError`, as in the classes that Stepwell replaces.
    """

    __module__ = "stepwell"


class WorkerDiedError(StepwellError, ConnectionResetError, BrokenPipeError, EOFError, RuntimeError):
    """A process that held environments ended without being asked to.

    The usual causes are a crash in a simulator's native code, and the system running out of memory.
    This is also each of the errors that Gymnasium and SB3 get from a dead worker's pipe, so code
    that catches those still works.

    Attributes:
        env_id: The environment that was running, or `None` if none was.
        exitcode: The process's exit status; the negated signal number if a signal ended it.
    """

    __module__ = "stepwell"

    env_id: int | None = None
    exitcode: int | None = None


class EnvTimeoutError(StepwellError, RuntimeError):
    """One call of one environment outlasted `step_timeout` or `reset_timeout`.

    It is deliberately not a `TimeoutError`, which means "not ready yet" and makes callers retry.

    Attributes:
        env_id: The environment that was stuck.
    """

    __module__ = "stepwell"

    env_id: int | None = None


class ReplayError(StepwellError, RuntimeError):
    """An episode of a checkpoint, a snapshot or a failure file could not be reproduced.

    `Pool.restore` restores all other environments, so a run can go on once these are reset:

        try:
            pool.restore(path)
        except stepwell.ReplayError as error:
            pool.reset(env_ids=list(error.reasons))

    Attributes:
        reasons: By `env_id`, why each of these environments could not be restored.
    """

    __module__ = "stepwell"

    reasons: dict[int, str]


class EnvExitError(WorkerDiedError):
    """An environment called `sys.exit()`, or raised something else that is not an `Exception`.

    The original is the `__cause__`. Raised unchanged, it could end the caller without a message.
    This is a `WorkerDiedError` because it would end one of Gymnasium's workers, but here only the
    one environment fails.
    """

    __module__ = "stepwell"


class ContextError(StepwellError, RuntimeError):
    """Workers that can't be forked would lack a value that the caller has written into a module."""

    __module__ = "stepwell"


class StateWarning(UserWarning):
    """Warns that a state dict leaves out an attribute of a vector wrapper, which is not data."""

    __module__ = "stepwell"


def was_killed(error: BaseException) -> bool:
    """Return whether a process got SIGKILL. That comes from outside, and is no replay's fault."""
    return isinstance(error, WorkerDiedError) and error.exitcode == -9


def error_of(kinds: tuple[type[Exception], ...], message: str) -> Exception:
    """Return an error that each of `kinds` catches, and that is named after the first.

    The classes that Stepwell replaces raise different types for one mistake, as do their releases.
    """
    distinct: Any = tuple(dict.fromkeys(kinds))
    return _class_of(distinct)(message)


def message_of(error: BaseException) -> str:
    """Return an error's message, even if its `__str__` raises."""
    try:
        return str(error)
    except Exception:
        return NO_MESSAGE


def basic_type(error: Exception) -> type[Exception]:
    """Return the built-in type of a bad value's error, which is safe to give to `error_of`."""
    kinds = KeyError, IndexError, TypeError, OverflowError
    return next((kind for kind in kinds if isinstance(error, kind)), ValueError)


@cache
def _class_of(kinds: tuple[type[Exception], ...]) -> type[Exception]:
    """Return a picklable error class that derives from `StepwellError` and all of `kinds`."""

    def reduce(error: Exception) -> tuple[Any, ...]:
        return error_of, (kinds, str(error)), vars(error)

    # `KeyError.__str__` would put the message in quotes.
    members = {"__module__": "stepwell", "__str__": Exception.__str__, "__reduce__": reduce}
    return type(kinds[0].__name__, (StepwellError, *kinds), members)


def warn_user(warning: Warning) -> None:
    """Issue a warning at the nearest calling line outside this package."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(warning, stacklevel=level)


def name_environments(env_ids: Iterable[int]) -> str:
    """Return a phrase for a message, such as "environment 3" or "environments 0 to 7"."""
    ids = sorted(env_ids)
    if len(ids) == 1:
        return f"environment {ids[0]}"
    if len(ids) > 2 and ids[-1] - ids[0] == len(ids) - 1:
        return f"environments {ids[0]} to {ids[-1]}"
    listed = ", ".join(map(str, ids[:8]))
    return f"environments {listed}" + (f" and {len(ids) - 8} more" if len(ids) > 8 else "")
