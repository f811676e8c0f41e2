"""Notices environments that are harmed by sharing a process, from a sample of their steps."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from stepwell._shard.global_generators import GlobalGenerators
from stepwell._shard.messages import PackingHarm

_FIRST_SAMPLES = 16
_LONGEST_GAP = 4096
_EVIDENCE_SECONDS = 0.05
_EVIDENCE_SAMPLES = 3


def cpu_seconds() -> float:
    """With that of finished subprocesses, since waiting for one is no idleness."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


class PackingWatch:
    def __init__(self, generators: GlobalGenerators) -> None:
        self._generators = generators
        self._process = psutil.Process()
        self._samples = 0
        self._waiting_samples = 0
        self._waited = 0.0

    @property
    def gap(self) -> int:
        """Steps until the next sample: none at first, then ever more, so that watching is free."""
        return min(1 << min(max(self._samples - _FIRST_SAMPLES, 0), 16), _LONGEST_GAP)

    @contextmanager
    def sampling(self, env_count: int) -> Iterator[None]:
        switches = self._process.num_ctx_switches().voluntary
        wall, cpu = time.perf_counter(), cpu_seconds()
        yield
        wall, cpu = time.perf_counter() - wall, cpu_seconds() - cpu
        # A process that lacks a core is slow too, but does not give the core up of its own will.
        slept = self._process.num_ctx_switches().voluntary - switches >= env_count
        self._samples += 1
        if slept and cpu < wall / 2:
            self._waiting_samples += 1
            self._waited += wall - cpu

    def harm(self) -> PackingHarm | None:
        if name := self._generators.used():
            return PackingHarm(
                f"use the global generator of `{name}`, so their numbers depend on which of them "
                "share a worker; draw from `self.np_random` instead"
            )
        enough = max(_EVIDENCE_SAMPLES, self._samples / 2)
        if self._waiting_samples >= enough and self._waited >= _EVIDENCE_SECONDS:
            return PackingHarm("mostly wait, and those that share a worker wait one after another")
        return None
