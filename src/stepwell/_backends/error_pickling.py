"""Carries any exception to the caller, with its type, message, frames and causes.

Many don't survive plain pickling: they hold a lock, or their `__init__` wants other arguments
than `args`. So several forms are sent, and the caller takes the best one that it can rebuild.
"""

import errno
import pickle
from collections.abc import Callable
from contextlib import suppress
from traceback import walk_tb
from typing import Any

import tblib

from stepwell._errors import NO_MESSAGE, message_of

_Dumps = Callable[[Any], bytes]

_LONGEST_CHAIN = 8
_MOST_FRAMES = 100  # All those of a RecursionError could not be pickled.
_CLOSED_IN_FORK = (
    "A forked worker can't use a connection or pipe that the caller opened, nor write to a file "
    "that is open for reading too. If that is the cause, open it in the factory, or pass "
    'context="fresh".'
)
_READ_ONLY_ARRAY = (
    "Environments in one worker share their factories' large arrays, which are read-only there. "
    "If that is the cause, copy the array in the factory, or pass workers=len(env_fns)."
)


def add_remedy(error: BaseException) -> None:
    """Add a note with the remedy to an error that may come only from how workers start."""
    if isinstance(error, OSError) and error.errno == errno.EBADF:
        remedy = _CLOSED_IN_FORK
    elif type(error) is ValueError and "read-only" in str(error):
        remedy = _READ_ONLY_ARRAY
    else:
        return
    if remedy not in getattr(error, "__notes__", ()):
        error.add_note(remedy)


def reduce_error(error: BaseException, dumps: _Dumps) -> tuple[Any, ...]:
    """Return a `__reduce__` value for an exception and the chain of those that led to it."""
    links: list[Any] = []
    link: BaseException | None = error
    while link is not None and len(links) < _LONGEST_CHAIN:
        traceback = link.__traceback__
        for _ in range(len(list(walk_tb(traceback))) - _MOST_FRAMES):
            traceback = traceback and traceback.tb_next
        frames = traceback and tblib.Traceback(traceback).as_dict()
        forms = _forms(link, dumps)
        links.append((forms, type(link).__name__, message_of(link), frames, bool(link.__cause__)))
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
    return _rebuild_chain, (links,)


def _forms(error: BaseException, dumps: _Dumps) -> list[bytes]:
    """Return pickled ways to rebuild an exception, the most faithful first."""

    def portable(value: Any) -> Any:
        try:
            dumps(value)
        except Exception:
            return repr(value)
        return value

    forms = []
    with suppress(Exception):
        reduced: Any = error.__reduce__()
        build, arguments, *state = reduced
        forms.append(dumps((build, arguments, state[0] if state else {})))
    with suppress(Exception):
        attributes = {name: portable(value) for name, value in vars(error).items()}
        forms.append(dumps((_bare, (type(error), *map(portable, error.args)), attributes)))
    return forms


def _bare(kind: type[BaseException], *arguments: Any) -> BaseException:
    """Create an exception with these `args`, without running its `__init__`."""
    error = kind.__new__(kind)
    error.args = arguments
    return error


def _rebuild_chain(links: list[Any]) -> BaseException:
    """Rebuild the exceptions that `reduce_error` listed, and return the outermost."""
    earlier = None
    for forms, name, message, frames, was_caused in reversed(links):
        error = _rebuild(forms, name, message)
        error.__traceback__ = frames and _traceback(frames)
        if was_caused:
            error.__cause__ = earlier
        else:
            error.__context__ = earlier
        earlier = error
    return error


def _traceback(frames: dict[str, Any]) -> Any:
    """Rebuild a traceback whose frames do not refer to those that are running now.

    An error that is kept would otherwise keep their variables, such as a rollout. Frames refer to
    their callers only up to a generator that is suspended.
    """
    maker = (tblib.Traceback.from_dict(it).as_traceback() for it in [frames])
    traceback = next(maker)
    traceback.tb_frame.f_globals["__maker__"] = maker  # Python 3.12 would link it as it ends.
    return traceback


def _rebuild(forms: list[bytes], name: str, message: str) -> BaseException:
    """Rebuild an exception from the first form that gives its original message.

    Failing that, one with another message gets a note. A `RuntimeError` is the last resort.
    """
    inexact = None
    for form in forms:
        with suppress(Exception):
            build, arguments, attributes = pickle.loads(form)
            error: BaseException = build(*arguments)
            error.__setstate__(attributes or {})
            if message_of(error) == message:
                return error
            if message_of(error) == NO_MESSAGE:  # Its `__str__` needs what could not be sent.
                members = {"__str__": lambda self: message, "__module__": type(error).__module__}
                error.__class__ = type(name, (type(error),), members)
                return error
            inexact = error
    if inexact is None:
        return RuntimeError(f"{name}: {message}")
    inexact.add_note(f"Its message in the worker: {message}")
    return inexact
