"""Starts a child process, in a fresh interpreter or by one of `multiprocessing`'s methods."""

import multiprocessing
import os
import subprocess
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Protocol

from stepwell._transport.process import maths_threads, serve

# Unlike "spawn", this never runs the caller's script again, and it needs no helper process.
_BOOTSTRAP = """\
import sys
descriptor, paths = int(sys.argv[1]), int(sys.argv[2])
sys.path[:], sys.argv[:] = sys.argv[3 : 3 + paths], sys.argv[3 + paths :]
import os
os.set_inheritable(descriptor, False)
from multiprocessing.connection import Connection
from stepwell._transport.process.serve import main
main(Connection(descriptor))
"""


class Process(Protocol):
    """The part of `multiprocessing.Process` that is needed."""

    @property
    def pid(self) -> Any: ...

    @property
    def exitcode(self) -> int | None: ...

    def join(self, timeout: float | None = None) -> None: ...

    def kill(self) -> None: ...

    def close(self) -> None: ...


def launch(context: str | None, connection: Connection, inherited: serve.Service | None) -> Process:
    if context is None and sys.platform == "linux":
        return _Interpreter(connection)
    starter: Any
    if context is None:
        from loky.backend import get_context

        starter = get_context("loky")
    else:
        starter = multiprocessing.get_context(context)
    process: Any = starter.Process(target=serve.main, args=(connection, inherited), daemon=True)
    process.start()
    started: Process = process
    return started


class _Interpreter:
    def __init__(self, connection: Connection) -> None:
        descriptor, paths = connection.fileno(), list(map(str, sys.path))
        options = [f"-W{option}" for option in sys.warnoptions] + ["-O"] * sys.flags.optimize
        arguments = [str(descriptor), str(len(paths)), *paths, *sys.argv]
        self._popen = subprocess.Popen(
            [sys.executable, *options, "-c", _BOOTSTRAP, *arguments],
            stdin=subprocess.DEVNULL,
            pass_fds=[descriptor],
            env=os.environ | maths_threads.defaults(),
            process_group=0,
        )
        self.pid = self._popen.pid
        self.kill = self._popen.kill

    @property
    def exitcode(self) -> int | None:
        return self._popen.poll()

    def join(self, timeout: float | None = None) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._popen.wait(timeout)

    def close(self) -> None:
        """It holds no descriptor."""
