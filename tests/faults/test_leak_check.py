"""The check that follows every test can see each kind of leak."""

import mmap
import os
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from tests.support import leaks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the check reads /proc")


@contextmanager
def unused_shared_file():
    path = Path(f"/dev/shm/stepwell-leak-check-{os.getpid()}")
    path.touch()
    try:
        yield
    finally:
        path.unlink()


HOLDERS = {
    "process": lambda: subprocess.Popen(["cat"], stdin=subprocess.PIPE),
    "descriptor": lambda: open(os.devnull),  # noqa: SIM115
    "mapping": lambda: closing(mmap.mmap(-1, 4096)),
    "name": unused_shared_file,
}


@pytest.mark.parametrize("kind", HOLDERS)
def test_a_resource_counts_as_leaked_while_it_is_held(kind):
    before = leaks.resources()
    with HOLDERS[kind]():
        assert kind in {item[0] for item in leaks.leaked_since(before, patience=0)}
