"""Notes in the table where a block's time goes, for `Pool.statistics`.

Commands and resets are timed exactly. Reading the clock around each step would slow cheap
environments, so those are timed in a sample of the commands, each standing for those before it.
In a block of one, the command's time is the step's.
"""

from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

from stepwell._blocks.base import Block, Probe
from stepwell._blocks.writer import BufferWriter
from stepwell._buffers.table import Table
from stepwell._protocol.commands import Reset, Step

_SLOW_STEP_SECONDS = 0.002
_FIRST_SAMPLES = 16
_GAP = 127  # A prime, so that groups of environments that take turns are all sampled.


class ProfiledBlock:
    def __init__(self, inner: Block, table: Table) -> None:
        self.inner = inner
        self._busy: Any = table.columns["busy_seconds"].data
        self._resetting: Any = table.columns["reset_seconds"].data
        self._stepping: Any = table.columns["step_seconds"].data
        self._counts: Any = table.columns["step_count"].data
        self._gap = self.until_sample = 1
        self._samples = 0
        self._slowest = 0.0
        self._has_one_row = len(self._counts) == 1

    def step(self, command: Step, out: BufferWriter, probe: Probe | None) -> None:
        start = perf_counter()
        self.until_sample -= 1
        if self.until_sample > 0:
            self.inner.step(command, out, probe)
        elif self._has_one_row:
            self.inner.step(command, out, probe)
            self._stepping[0] += perf_counter() - start - out.begun.get(0, 0.0)
            self._counts[0] += 1
        else:
            self._sample(command, out, probe)
        if out.begun:
            self.add_resets(out)
        self._busy[0] += perf_counter() - start

    def reset(self, command: Reset, out: BufferWriter, probe: Probe | None) -> None:
        start = perf_counter()
        self.inner.reset(command, out, probe)
        self.add_resets(out)
        self._busy[0] += perf_counter() - start

    def add_resets(self, out: BufferWriter) -> None:
        for row, seconds in out.begun.items():
            self._resetting[row] += seconds

    def _sample(self, command: Step, out: BufferWriter, probe: Probe | None) -> None:
        self._slowest = 0.0
        self.inner.step(command, out, partial(self._time_step, out, probe))
        self._samples += 1
        often = self._slowest > _SLOW_STEP_SECONDS or self._samples < _FIRST_SAMPLES
        self._gap = self.until_sample = 1 if often else _GAP

    def _time_step(
        self,
        out: BufferWriter,
        probe: Probe | None,
        row: int,
        step: Callable[[Any], Any],
        action: Any,
    ) -> Any:
        start = perf_counter()
        result = probe(row, step, action) if probe else step(action)
        seconds = perf_counter() - start - out.begun.get(row, 0.0)  # It may have been a reset.
        self._stepping[row] += seconds * self._gap
        self._counts[row] += self._gap
        self._slowest = max(self._slowest, seconds)
        return result
