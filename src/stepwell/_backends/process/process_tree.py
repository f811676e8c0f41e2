"""Ends the processes that a worker has started, however they tried to detach themselves."""

import os
import signal
from collections.abc import Mapping
from contextlib import suppress

import psutil

_MARK = "STEPWELL_FAMILY"


def marked(variables: Mapping[str, str], name: str) -> dict[str, str]:
    """Return these variables, with one by which `kill_orphans` finds all that inherit them."""
    return {**variables, _MARK: f"{variables.get(_MARK, '')} {name}"}


def unmarked(variables: Mapping[str, str]) -> dict[str, str]:
    """Return these variables without the one that `marked` adds."""
    return {name: value for name, value in variables.items() if name != _MARK}


def lead_group() -> None:
    """Make this process the head of a group, out of reach of the terminal's Ctrl-C."""
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)


def kill_descendants(pid: int) -> None:
    with suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                process.kill()


def kill_group(pid: int) -> None:
    if hasattr(os, "killpg"):
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)


def kill_orphans(*names: str) -> None:
    """Kill every other process that is marked with the name of one of these process trees.

    This finds those that have left their process group and lost their parent.
    """
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            marks = process.environ().get(_MARK, "").split()
            if not set(marks).isdisjoint(names) and process.pid != os.getpid():
                process.kill()
