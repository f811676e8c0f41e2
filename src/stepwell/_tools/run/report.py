"""Prints, when the script ends, which routes its models took and where the time went."""

import os
import sys
import time
from multiprocessing.util import Finalize
from typing import NamedTuple

import psutil


class Route(NamedTuple):
    """The code that a model's rollouts or updates ran, and the reason for that choice."""

    part: str
    name: str
    reason: str
    is_slow: bool

    def __str__(self) -> str:
        if self.is_slow:
            return f"{self.part.lower()} were not sped up, since {self.reason}"
        why = f", since {self.reason}" * (self.name == "lock step")
        return f'{self.part.lower()} took the route "{self.name}"{why}'


_seconds: dict[tuple[str, Route], float] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_seconds.clear)


def add(algorithm: str, route: Route, seconds: float) -> None:
    """Count a rollout or an update. Models of one class on one route share a line."""
    if not _seconds:
        Finalize(None, _print, exitpriority=0)  # Unlike `atexit`, it serves a pool's processes too.
    _seconds[algorithm, route] = _seconds.get((algorithm, route), 0) + seconds


def _print() -> None:
    lines = [(seconds, f"{name}'s {route}") for (name, route), seconds in _seconds.items()]
    rest = time.time() - psutil.Process().create_time() - sum(_seconds.values())
    if rest > 0:  # Threads may have trained side by side.
        lines.append((rest, "all else, such as imports"))
    for seconds, text in lines:
        print(f"stepwell: {seconds:6.1f} s  {text}.", file=sys.stderr)
