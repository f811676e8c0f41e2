"""Finds processes, descriptors and shared memory that outlive a test. Reads Linux's /proc."""

import gc
import os
import time
from contextlib import suppress
from pathlib import Path

import psutil


def resources():
    """A description of everything that this process holds, and of all named shared memory."""
    children = {("process", child.pid) for child in psutil.Process().children(recursive=True)}
    descriptors = {("descriptor", *entry) for entry in _descriptors("self")}
    mappings = {("mapping", *entry) for entry in _shared_mappings("self")}
    names = {("name", entry.path, entry.inode()) for entry in os.scandir("/dev/shm")}
    return children | descriptors | mappings | names


def leaked_since(before, patience=2.0):
    """What is held now and was not in `before`, once it has had `patience` seconds to go."""
    deadline = time.monotonic() + patience
    while True:
        leaked = {item for item in resources() - before if not _belongs_to_others(item)}
        if not leaked or time.monotonic() > deadline:
            return leaked
        gc.collect()  # Mappings rightly last as long as the arrays that view them.
        time.sleep(0.005)


def _belongs_to_others(item):
    """The whole machine shares /dev/shm, so only a name that nobody uses counts as a leak."""
    if item[0] != "name":
        return False
    _, path, inode = item
    for pid in psutil.pids():
        with suppress(OSError):
            if any(mapped == inode for _, mapped, _ in _shared_mappings(pid)):
                return True
    return not os.path.exists(path)


def _descriptors(pid):
    for number in os.listdir(f"/proc/{pid}/fd"):
        with suppress(FileNotFoundError):  # The one that listed the directory has gone.
            yield int(number), os.readlink(f"/proc/{pid}/fd/{number}")


def _shared_mappings(pid):
    for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
        if " rw-s " in line:
            address, _, _, _, inode, *path = line.split()
            yield address, int(inode), " ".join(path)
