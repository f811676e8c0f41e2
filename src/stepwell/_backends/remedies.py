"""Names the remedy for errors that an environment meets only because of how workers start."""

import errno

_CUT = (
    "A forked worker can't use a connection or pipe that the caller opened, nor write to a file "
    "that is open for reading too. If that is the cause, open it in the factory, or pass "
    'context="fresh".'
)
_SHARED = (
    "Environments in one worker share their factories' large arrays, which are read-only there. "
    "If that is the cause, copy the array in the factory, or pass workers=len(env_fns)."
)


def add_note(error: BaseException) -> None:
    """Add the likely cause and its remedy to an error that is about to leave a worker."""
    is_cut = isinstance(error, OSError) and error.errno == errno.EBADF
    is_shared = type(error) is ValueError and "read-only" in str(error)
    if (is_cut or is_shared) and {_CUT, _SHARED}.isdisjoint(getattr(error, "__notes__", ())):
        error.add_note(_CUT if is_cut else _SHARED)
