"""Looks for signs that environments should not share a process, as they are built and used."""

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import psutil

from stepwell._envs.global_generators import GlobalGenerators
from stepwell._envs.sharing.process_wide import ProcessWideCheck
from stepwell._envs.sharing.shared_globals import SharedGlobals
from stepwell._protocol.replies import SharingProblem

_FIRST_SAMPLES = 16
_SAMPLES_OF_GLOBALS = 1, 2, 3, 8, _FIRST_SAMPLES  # A large program's are slow to read.
_LONGEST_GAP = 4096
_EVIDENCE_SECONDS = 0.05
_EVIDENCE_SAMPLES = 3


def cpu_seconds() -> float:
    """Return the CPU time of this process and its finished subprocesses.

    Those count because a process that waits for one is not idle.
    """
    return time.process_time() + _children_seconds()


def _children_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


class SharingCheck:
    """Finds reasons why one worker's environments should each have a process.

    It looks for simulators of which a process can hold only one, for shared globals and global
    generators, and for steps that mostly wait.
    """

    def __init__(self, generators: GlobalGenerators) -> None:
        self._generators = generators
        self._process = psutil.Process()
        self._samples = 0
        self._waiting_samples = 0
        self._waited = 0.0
        self._simulators = ProcessWideCheck()
        self._globals = SharedGlobals()
        self._global_change: str | None = None
        self._first_layers: Sequence[Any] = ()
        self._resets = 0
        self._policy_has_run = False
        self.simulator: str | None = None
        """Why the environments built so far can't share a process, if that is known of them."""

    def after_construction(self, layers: Sequence[Any]) -> None:
        """Inspect a new environment's layers, unless the worker has begun to reset or step."""
        if not (self._resets or self._samples):
            self._first_layers = self._first_layers or layers
            self.simulator = self.simulator or self._simulators.reason(layers)
            self._global_change = self._globals.after_construction(layers) or self._global_change

    def after_build(self) -> SharingProblem | None:
        """Return any problem that showed while the environments were built."""
        self._globals.start_again()
        if self.simulator:
            return SharingProblem(self.simulator, is_certain=True)
        return _shared(self._global_change)

    def after_reset(self, results: Iterable[Any]) -> SharingProblem | None:
        """Return any problem that a reset showed. `results` are its observations and infos."""
        self._resets += 1
        layers, self._first_layers = self._first_layers, ()
        # Some start their simulator only in their first reset.
        if layers and (reason := self._simulators.reason(layers)):
            return SharingProblem(reason)
        looks = self._resets <= 2 and not self._policy_has_run
        return _shared(self._globals.change(results)) if looks else None

    def note_policy(self) -> None:
        """Overlook the changes up to the next look, since a rollout's policy may use globals."""
        self._policy_has_run = self._generators.overlooks_next_change = True

    @property
    def gap(self) -> int:
        """Return the steps until the next sample: 1 at first, then more, so it costs little."""
        return min(1 << min(max(self._samples - _FIRST_SAMPLES, 0), 16), _LONGEST_GAP)

    @contextmanager
    def sampling(self, env_count: int) -> Iterator[None]:
        """Time one step of the block, and note whether it mostly waited."""
        self._generators.used()
        if self._policy_has_run and self._samples + 1 in _SAMPLES_OF_GLOBALS:
            self._policy_has_run = False
            self._globals.start_again()
        switches = self._process.num_ctx_switches().voluntary
        wall, cpu, children = time.perf_counter(), cpu_seconds(), _children_seconds()
        yield
        wall, cpu = time.perf_counter() - wall, cpu_seconds() - cpu
        # A process that lacks a core is slow too, but does not give the core up of its own will.
        slept = self._process.num_ctx_switches().voluntary - switches >= env_count
        # Nor is it idle while it waits for a subprocess that computes, and that lacks a core.
        delegated = _children_seconds() - children > wall / 20
        self._samples += 1
        if slept and cpu < wall / 2 and not delegated:
            self._waiting_samples += 1
            self._waited += wall - cpu

    def after_step(self, results: Iterable[Any]) -> SharingProblem | None:
        """Return any problem that the steps sampled so far have shown."""
        if self._samples in _SAMPLES_OF_GLOBALS and (change := self._globals.change(results)):
            return _shared(change)
        if name := self._generators.used():
            return SharingProblem(
                f"use the global generator of `{name}`, so their numbers depend on which of them "
                "share a worker; draw from `self.np_random` instead"
            )
        enough = max(_EVIDENCE_SAMPLES, self._samples / 2)
        if self._waiting_samples >= enough and self._waited >= _EVIDENCE_SECONDS:
            return SharingProblem(
                "mostly wait, and those that share a worker wait one after another",
                remedy="To give each a thread, pass threads=True, or for a process, "
                "workers=len(env_fns).",
            )
        return None


def _shared(change: str | None) -> SharingProblem | None:
    """Return the problem that a change of a global amounts to, if there was a change."""
    if change is None:
        return None
    return SharingProblem(f"{change}, which those in one worker share; keep such state on `self`")
