"""Says whether this process can be forked, and forks it at a safe moment."""

import _imp
import atexit
import ctypes
import os
import random
import re
import sys
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from importlib import _bootstrap
from pathlib import Path
from typing import Any

from stepwell._backends.process import descriptors
from stepwell._backends.process.features import has_fast_link
from stepwell._util import openmp  # noqa: F401  # It acts before each fork.
from stepwell._util.module_values import namespace_of, own_modules
from stepwell._worker.envs.sharing.reach import held_by

_DEVICES = re.compile(r"/dev/(nvidia|dri/|kfd|dxg|accel|vfio|nvhost|nvgpu)\S*")
_DRIVERS_AND_RUNTIMES = re.compile(
    r"/(\w+_dri|lib(gallium|OSMesa|vulkan_|nvidia-e?glcore|jvm|julia|mpi\b|mpich)|omppool)[^/\n]*$",
    re.MULTILINE,
)
"""Graphics drivers, which load with the first context, and runtimes that a fork can't use."""
_THREAD_POOLS = re.compile(r"polars|rayon|tokio|tf_|grpc")
_HAS_STARTED: dict[str, Callable[[Any], Any]] = {
    "jax._src.xla_bridge": lambda module: module.backends_are_initialized(),
    "ray": lambda module: module.is_initialized(),
    "pybullet": lambda module: module.isConnected(),
    "retro": lambda module: True,  # An emulator that is open here would be the only one allowed.
    "stable_retro": lambda module: True,
}
_LONGEST_IMPORT_SECONDS = 20.0


def obstacle() -> str | None:
    """Return why forks of this process might not work, or `None` if nothing is known."""
    if not (has_fast_link() and os.path.exists("/proc/self/maps")):
        return "forks are safe only on Linux"
    for name, has_started in _HAS_STARTED.items():
        with suppress(KeyError, AttributeError):
            if has_started(sys.modules[name]):
                return f"{name.partition('.')[0]} has started in this process"
    for number in descriptors.open_now():
        with suppress(OSError):
            target = os.readlink(f"/proc/self/fd/{number}")
            if _DEVICES.match(target) or (target.startswith("socket:") and _is_display(number)):
                return f"this process has a GPU or a display open ({target})"
    if found := _DRIVERS_AND_RUNTIMES.search(Path("/proc/self/maps").read_text(errors="replace")):
        return f"this process has loaded {found[0][1:]}"
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):
            if _THREAD_POOLS.match(name := (task / "comm").read_text(errors="replace").strip()):
                return f"this process has a library's threads ({name})"
    return _obstacle_in_modules()


def _obstacle_in_modules() -> str | None:
    """Look for what one of the user's modules has set up, and would set up in a fresh worker."""
    own = {module.__name__: [*namespace_of(module).values()] for module in own_modules()}
    for handler in _exit_handlers():
        if (name := getattr(handler, "__module__", None)) in own:
            return f"the module {name} has an exit handler"
    ours = threading.current_thread(), threading.main_thread()
    others = {id(thread) for thread in threading.enumerate() if thread not in ours}
    for name, values in own.items():
        if random.Random in map(type, values):  # It does not show whether it was given a seed.
            return f"the module {name} holds a random.Random"
        if others and held_by(values, lambda it: id(it) in others):
            return f"the module {name} holds a running thread"
    return None


def _exit_handlers() -> list[Any]:
    """Return `atexit`'s functions, which it shows only by comparing them with one to remove."""
    handlers: list[Any] = []

    class Listener:
        def __eq__(self, handler: object) -> bool:
            handlers.append(handler)
            return False

    listener: Any = Listener()
    atexit.unregister(listener)
    return handlers


def fork() -> int:
    """Fork, while no library is half imported."""
    ctypes.CDLL(None).fflush(None)
    # Python warns of any thread. Unlike `catch_warnings`, a filter is safe beside other threads.
    warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning, re.escape(__name__))
    give_up_at = time.monotonic() + _LONGEST_IMPORT_SECONDS
    while True:
        _imp.acquire_lock()  # No import begins while this is held.
        try:
            if not _another_thread_is_importing() or time.monotonic() > give_up_at:
                return os.fork()
        finally:
            _imp.release_lock()
        time.sleep(0.005)


def _another_thread_is_importing() -> bool:
    """Return whether another thread is importing a library.

    The user's modules don't count, since a program may do all its work within their import.
    """
    locks = _bootstrap._module_locks.copy()  # type: ignore[attr-defined]
    owners = {name: getattr(lock(), "owner", None) for name, lock in locks.items()}
    busy = {name for name, owner in owners.items() if owner not in (None, threading.get_ident())}
    return bool(busy and busy - {module.__name__ for module in own_modules()})


def _is_display(descriptor: int) -> bool:
    """Return whether a socket is a connection to an X or Wayland server."""
    address = ctypes.create_string_buffer(128)
    size = ctypes.c_uint(len(address))
    # A `socket.socket` would make the shared file non-blocking, under a default timeout.
    ctypes.CDLL(None).getpeername(descriptor, address, ctypes.byref(size))
    return b".X11-unix" in address.raw or b"/wayland-" in address.raw
