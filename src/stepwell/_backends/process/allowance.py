"""Says how many cores and how much memory this process may use, within any container."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePath

import psutil

_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_MEMORY_FILES = [
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
]


def usable_cores() -> int:
    """Return the least of this process's cores, its CPU quotas and `PYTHON_CPU_COUNT`."""
    has_masks = hasattr(os, "sched_getaffinity")
    counts = [len(os.sched_getaffinity(0)) if has_masks else os.cpu_count() or 1]
    if (chosen := os.environ.get("PYTHON_CPU_COUNT", "")).isdecimal():
        counts.append(max(int(chosen), 1))
    for group in _groups("cpu"):
        for files in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
            with suppress(OSError, ValueError):  # No limit is "max", or in version 1 negative.
                quota, period = (int(it) for name in files for it in _words(group / name))
                counts += [math.ceil(quota / period)] * (quota > 0)
    return min(counts)


def available_memory() -> int:
    """Return the bytes that this process can still get, from the system and under its limits."""
    amounts = [psutil.virtual_memory().available]
    for group in _groups("memory"):
        for limit, used, cached in _MEMORY_FILES:
            with suppress(OSError, ValueError):
                free = int(*_words(group / limit)) - int(*_words(group / used))
                statistics = _words(group / "memory.stat")
                amounts.append(free + int(statistics[statistics.index(cached) + 1]))
    return int(min(amounts))


def _groups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's control group and of those above it, which bind too."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = PurePath(path.lstrip("/"))
            yield from (_GROUPS / controllers / it for it in (group, *group.parents))


def _words(file: Path) -> list[str]:
    return file.read_text().split()
