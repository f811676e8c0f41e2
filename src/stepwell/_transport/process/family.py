"""Ends the processes that a child has started, however they tried to detach themselves."""

import os
import signal
from contextlib import suppress

import psutil

_MARK = "STEPWELL_FAMILY"


def found(name: str) -> None:
    """Makes this process the head of a family, out of reach of the terminal's Ctrl-C."""
    os.environ[_MARK] = f"{os.environ.get(_MARK, '')} {name}"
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


def kill_orphans(name: str) -> None:
    """Finds, by the variable they inherited, those that left the group and lost their parent."""
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if name in process.environ().get(_MARK, "").split() and process.pid != os.getpid():
                process.kill()
