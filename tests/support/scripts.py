"""Runs code in an interpreter of its own, as a user's program."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def environment(variables=None):
    inherited = {name: value for name, value in os.environ.items() if "_THREADS" not in name}
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return {**inherited, "PYTHONPATH": paths, **(variables or {})}


def run_python(*arguments, cwd, variables=None, timeout=60):
    """Returns the lines that `python *arguments` prints. The program can import `tests`."""
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=environment(variables),
        capture_output=True,
        encoding="utf-8",
        timeout=timeout,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()
