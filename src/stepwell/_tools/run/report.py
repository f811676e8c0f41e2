"""Prints, when the script ends, which routes its models took and where the time went."""

import atexit
import os
import sys
import time
from typing import NamedTuple

import psutil


class Route(NamedTuple):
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


def add(algorithm: str, route: Route, seconds: float) -> None:
    """Count a rollout or an update. Models of one class on one route share a line."""
    if not _seconds:
        atexit.register(_print, os.getpid())
    _seconds[algorithm, route] = _seconds.get((algorithm, route), 0) + seconds


def _print(pid: int) -> None:
    if os.getpid() != pid:  # A fork has inherited the figures.
        return
    lines = [(seconds, f"{name}'s {route}") for (name, route), seconds in _seconds.items()]
    rest = time.time() - psutil.Process().create_time() - sum(_seconds.values())
    if rest > 0:  # Threads may have trained side by side.
        lines.append((rest, "all else, such as imports"))
    for seconds, text in lines:
        print(f"stepwell: {seconds:6.1f} s  {text}.", file=sys.stderr)
