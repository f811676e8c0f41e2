"""Steers a process to a core, without confining what its environments start.

Threads and processes inherit the affinity of the thread that starts them. So a process is pinned
only while it waits, and has all its cores again before any environment's code runs.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress


def pin(core: int) -> set[int] | None:
    """Move this thread to `core`, and return its former cores, or `None` if it may not go there."""
    try:
        allowed = os.sched_getaffinity(0)
        if core not in allowed:
            return None
        os.sched_setaffinity(0, (core,))
    except OSError:
        return None
    return allowed


def unpin(allowed: set[int] | None, pid: int = 0) -> None:
    """Give a process, or by default this thread, the cores that it had before it was pinned."""
    if allowed is not None:
        try:  # noqa: SIM105  # `suppress` is slower, and steps come through here.
            os.sched_setaffinity(pid, allowed)
        except OSError:
            pass


@contextmanager
def woken_on(pid: int, our_core: bool) -> Iterator[set[int] | None]:
    """Make a process that the `with` body wakes start on our core, or else on any but ours.

    Linux tends to wake a process where it last ran. For an instance that has just finished its
    episode, that is the core on which the next steps are due. The process may run before the body
    ends, so it must be sent the cores that this yields, and `unpin` itself with them.
    """
    from stepwell._backends.process.libc import current_core

    allowed = None
    try:
        with suppress(OSError):
            allowed, here = os.sched_getaffinity(pid), {current_core()}
            if wanted := allowed & here if our_core else allowed - here:
                os.sched_setaffinity(pid, wanted)
        yield allowed
    finally:
        unpin(allowed, pid)
