"""Hooks that make an environment fail, in each way that simulators do."""

import ctypes
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from typing import Any, NamedTuple

from stepwell import EnvExitError, EnvTimeoutError, WorkerDiedError
from tests.support.envs import Counter, SimulatorError, break_down


class AwkwardError(Exception):
    """Can neither be pickled, nor rebuilt from its `args`."""

    def __init__(self, part, *, code):
        super().__init__(f"the {part} gave code {code}")
        self.code, self.lock = code, threading.Lock()


def raise_awkwardly(env):
    raise AwkwardError("clutch", code=7)


def kill(env):
    os.kill(os.getpid(), signal.SIGKILL)


def leave(env):
    os._exit(43)


def call_exit(env):
    sys.exit(3)


def segfault(env):
    ctypes.string_at(0)


def sleep_for_ever(env):
    time.sleep(1e6)


def hold_the_gil(env):
    while True:  # Signals cut the sleep short.
        with suppress(BaseException):
            ctypes.PyDLL(None).sleep(1_000_000)


class Faulty(Counter):
    def __init__(self, *args, on_render=lambda env: None, **kwargs):
        self.on_render = on_render
        super().__init__(*args, **kwargs)

    def render(self):
        self.on_render(self)
        return super().render()


class Fault(NamedTuple):
    hook: Any
    error: type
    message: str


FAULTS = {
    "exception": Fault(break_down, SimulatorError, "the gearbox seized"),
    "unpicklable": Fault(raise_awkwardly, AwkwardError, "the clutch gave code 7"),
    "sys.exit": Fault(call_exit, EnvExitError, "called sys.exit"),
    "kill": Fault(kill, WorkerDiedError, "killed by SIGKILL"),
    "exit": Fault(leave, WorkerDiedError, "exited with status 43"),
    "segfault": Fault(segfault, WorkerDiedError, "killed by SIGSEGV"),
    "sleep": Fault(sleep_for_ever, EnvTimeoutError, "outlasted"),
    "hang-in-c": Fault(hold_the_gil, EnvTimeoutError, "outlasted"),
}


def deadlines_for(fault):
    """Only hangs get deadlines, so that a loaded machine can't turn other faults into them."""
    return {"step_timeout": 0.4, "reset_timeout": 0.4} if fault.error is EnvTimeoutError else {}


def once(path, hook):
    """A hook that runs `hook` the first time only, whichever process that is in."""

    def guarded(env):
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            return
        hook(env)

    return guarded


def pid(env):
    return os.getpid()
