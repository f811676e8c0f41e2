"""Starts a fresh interpreter that serves a connection, on any system.

Unlike `multiprocessing`'s "spawn", this never runs the caller's script again.
"""

import io
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from typing import Any

# In a function, so that no name of ours hides one that the caller's `__main__` has.
_BOOTSTRAP = """\
def _stepwell_worker():
    import sys
    handle, tracker, paths = map(int, sys.argv[1:4])
    sys.path[:], sys.argv[:] = sys.argv[4 : 4 + paths], sys.argv[4 + paths :]
    from stepwell._backends.process import interpreter, serve
    serve.main(interpreter.adopt(handle, tracker))
_stepwell_worker()
"""

if sys.platform == "win32":
    from multiprocessing.connection import PipeConnection
    from os import set_handle_inheritable as set_inheritable

    OWN_GROUP: dict[str, Any] = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
else:
    from multiprocessing.connection import Connection as PipeConnection
    from os import set_inheritable

    OWN_GROUP: dict[str, Any] = {"process_group": 0}


def executable(variables: Mapping[str, str]) -> tuple[str, dict[str, str]]:
    """Return the program that runs this Python, and `variables` with any that it needs."""
    if sys.platform == "win32" and sys.prefix != sys.base_prefix:
        # A virtual environment's python.exe starts the real one, whose pid we would not know.
        return sys._base_executable, {**variables, "__PYVENV_LAUNCHER__": sys.executable}
    return sys.executable, dict(variables)


class CommandLine:
    """This interpreter's flags, module path and arguments, as they are now."""

    def __init__(self) -> None:
        flags: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        for name, value in sys._xoptions.items():  # That function knows only some of them.
            option = name if value is True else f"{name}={value}"
            flags += [] if option in flags else ["-X", option]
        if isinstance(getattr(sys.__stdout__, "buffer", None), io.RawIOBase):
            flags.append("-u")
        self.flags = flags
        self.arguments = [str(len(sys.path)), *map(str, sys.path), *map(str, sys.argv)]


class Interpreter:
    """A running interpreter, with the part of `multiprocessing.Process` that is needed."""

    def __init__(
        self,
        command: CommandLine,
        directory: str | None,
        variables: Mapping[str, str],
        connection: Connection,
    ) -> None:
        handle, tracker = connection.fileno(), _tracker()._fd
        if sys.platform == "win32":
            set_inheritable(handle, True)
            passing = {"startupinfo": subprocess.STARTUPINFO()}
            passing["startupinfo"].lpAttributeList = {"handle_list": [handle]}
        else:
            passing: dict[str, Any] = {"pass_fds": [handle, tracker] if tracker else [handle]}
        program, variables = executable(variables)
        handles = str(handle), str(tracker or 0)
        self._popen = subprocess.Popen(
            [program, *command.flags, "-c", _BOOTSTRAP, *handles, *command.arguments],
            stdin=subprocess.DEVNULL,
            cwd=directory,
            env=variables,
            **OWN_GROUP,
            **passing,
        )
        self.pid = self._popen.pid
        self.kill = self._popen.kill

    @property
    def exitcode(self) -> int | None:
        return self._popen.poll()

    def join(self, timeout: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._popen.wait(timeout)

    def close(self) -> None:
        """Do nothing: there is no descriptor to free."""


def adopt(handle: int, tracker: int) -> Any:
    """In the new interpreter, take over what `Interpreter` passed on, and return the connection.

    A resource tracker of the worker's own would unlink the caller's shared memory at its death.
    """
    set_inheritable(handle, False)
    if tracker:
        set_inheritable(tracker, False)
        _tracker()._fd = tracker
    return PipeConnection(handle)


def _tracker() -> Any:
    return resource_tracker._resource_tracker
