"""Steers a sleeping process to a core."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress


@contextmanager
def woken_on(pid: int, our_core: bool) -> Iterator[None]:
    """If it is woken within this block, it starts on this process's core, or on any other.

    Linux tends to wake a process where it last ran. For an instance that has just finished its
    episode, that is the core on which the next steps are due. It is free to move afterwards.
    """
    with ExitStack() as undo:
        if sys.platform == "linux":
            from stepwell._transport.process.libc import current_core

            with suppress(OSError):
                allowed, here = os.sched_getaffinity(pid), {current_core()}
                if wanted := allowed & here if our_core else allowed - here:
                    undo.enter_context(suppress(OSError))
                    undo.callback(os.sched_setaffinity, pid, allowed)
                    os.sched_setaffinity(pid, wanted)
        yield
