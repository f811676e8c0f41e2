"""A process that ends a pool's workers, and all that they started, if the pool's process dies.

Workers do that themselves, but one that is stuck in C code holding the GIL can run no Python. The
watchdog is a bare interpreter that sleeps on a pipe, and imports nothing until the pipe closes.
"""

import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from stepwell._backends.process import interpreter, process_tree
from stepwell._protocol.shutdown import GRACE

_PROGRAM = """\
import sys
lines = sys.stdin.buffer.read().splitlines()
import json, site
site.main()
sys.path[:], folder = json.loads(lines[0])
from stepwell._backends.process.watchdog import clean_up
clean_up(dict(map(json.loads, lines[1:])), folder)
"""


class Watchdog:
    """Starts the watchdog process, and tells it which workers and folder to clean up."""

    def __init__(self, folder: Path | None) -> None:
        executable, variables = interpreter.executable(process_tree.unmarked(os.environ))
        self._process = subprocess.Popen(
            [executable, "-S", "-P", "-c", _PROGRAM],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=variables,
            **interpreter.OWN_GROUP,
        )
        assert self._process.stdin is not None
        self.pipe = self._process.stdin
        """The pipe to the watchdog. A fork that kept it open would hide this process's death."""
        self._tell([list(map(str, sys.path)), folder and str(folder)])

    def watch(self, pid: int, tree_name: str) -> None:
        self._tell([pid, tree_name])

    def forget(self, pid: int) -> None:
        self._tell([pid, None])

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self.pipe.close()

    def _tell(self, message: Any) -> None:
        with suppress(OSError):  # Someone has killed it, which is no reason to stop the run.
            self.pipe.write(json.dumps(message).encode() + b"\n")


def clean_up(tree_names: dict[int, str | None], folder: str | None) -> None:
    """Give the workers with these pids time to close their environments, and end what remains."""
    names = {pid: name for pid, name in tree_names.items() if name}
    workers, descendants = [], []
    for pid in names:
        with suppress(psutil.Error):
            workers.append(psutil.Process(pid))
            descendants += process_tree.descendants(pid)
    _, stuck = psutil.wait_procs(workers, GRACE)
    for worker in stuck:
        process_tree.kill_descendants(worker.pid)
    process_tree.kill(stuck + descendants)
    process_tree.kill_remains(names)
    if folder:
        shutil.rmtree(folder, ignore_errors=True)
