"""Ends the processes that a worker has started, however they tried to detach themselves."""

import os
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import psutil

_MARK = "STEPWELL_PROCESS_TREE"
_IDLE_SECONDS = 2.0
_LONGEST_KILL_SECONDS = 2.0


def marked(variables: Mapping[str, str], name: str) -> dict[str, str]:
    """Return these variables, with one by which `kill_remains` finds all that inherit them."""
    return {**variables, _MARK: f"{variables.get(_MARK, '')} {name}"}


def unmarked(variables: Mapping[str, str]) -> dict[str, str]:
    """Return these variables without the one that `marked` adds."""
    return {name: value for name, value in variables.items() if name != _MARK}


def lead_group() -> None:
    """Make this process the head of a group, out of reach of the terminal's Ctrl-C."""
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)


def descendants(pid: int) -> list[psutil.Process]:
    with suppress(psutil.Error, ChildProcessError):
        if pid == os.getpid() and hasattr(os, "waitid"):  # psutil would read every process.
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return psutil.Process(pid).children(recursive=True)
    return []


def wait_for_descendants() -> None:
    """Wait for this process's descendants, such as an encoder, for as long as any has work.

    One has work if it has lately used the processor, or if it was fed through a pipe.
    """
    work: Any = None
    since = time.monotonic()
    while running := list(filter(is_alive, descendants(os.getpid()))):
        with suppress(psutil.Error):
            before, work = work, [(it.pid, round(sum(it.cpu_times()[:2]), 1)) for it in running]
            inputs = [os.path.realpath(f"/proc/{it.pid}/fd/0") for it in running]
            if work != before or any("pipe:" in it for it in inputs):
                since = time.monotonic()
        if time.monotonic() - since > _IDLE_SECONDS:
            return
        time.sleep(0.01)


def kill(processes: Iterable[psutil.Process]) -> None:
    """Kill these, but for resource trackers, which free shared memory once their users are gone."""
    for process in processes:
        with suppress(psutil.Error):
            if not _is_tracker(process):
                process.kill()


def kill_descendants(pid: int) -> None:
    kill(descendants(pid))


def end_own_descendants() -> None:
    """Kill this process's descendants, and wait until they have ended, which takes a while."""
    end = time.monotonic() + _LONGEST_KILL_SECONDS
    while time.monotonic() < end and (left := list(filter(_must_end, descendants(os.getpid())))):
        kill(left)
        time.sleep(0.001)


def has_group(pid: int) -> bool:
    """Return whether any process is left in the group that the process `pid` led."""
    with suppress(AttributeError, OSError):
        os.killpg(pid, 0)
        return True
    return False


def kill_remains(tree_names: Mapping[int, str]) -> None:
    """Kill every other process that is in these workers' groups, or is marked with their names.

    The marks find those that have left their process group and lost their parent.
    """
    end = time.monotonic() + _LONGEST_KILL_SECONDS
    found: list[psutil.Process] = []
    while tree_names:
        # A process loses its variables, and so its mark, some time before it has ended.
        ending = [it for it in found if it.is_running() and is_alive(it)]
        found = [it for it in psutil.process_iter() if it in ending or _belongs(it, tree_names)]
        kill(found)
        if not found or time.monotonic() > end:
            return
        time.sleep(0.005)


def _belongs(process: psutil.Process, tree_names: Mapping[int, str]) -> bool:
    with suppress(psutil.Error, OSError):
        is_in_group = hasattr(os, "getpgid") and os.getpgid(process.pid) in tree_names
        marks = () if is_in_group else process.environ().get(_MARK, "").split()
        if is_in_group or not set(marks).isdisjoint(tree_names.values()):
            return process.pid != os.getpid() and is_alive(process)
    return False


def is_alive(process: psutil.Process) -> bool:
    """Return whether a process exists and is no zombie, which `is_running` would count."""
    with suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def _must_end(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return is_alive(process) and not _is_tracker(process)
    return False


def _is_tracker(process: psutil.Process) -> bool:
    return any("resource_tracker import main" in it for it in process.cmdline())
