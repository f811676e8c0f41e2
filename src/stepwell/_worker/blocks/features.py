"""The features that a `Block` adds to its commands.

Each runs once for a command and not once for a row, and the stepping loop knows nothing of it. All
but the profiler are absent when they are off.
"""

from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

from stepwell._buffers.agent_spaces import AgentSpaces
from stepwell._buffers.digest import Digest
from stepwell._buffers.table import Table
from stepwell._protocol.commands import BlockRows, Reset, Step
from stepwell._protocol.starts import Starts
from stepwell._protocol.status import BACKED_UP, REQUEST, Status
from stepwell._util.episode_totals import EpisodeTotals
from stepwell._worker.blocks.serial import Probe, SerialBlock
from stepwell._worker.blocks.writer import BufferWriter
from stepwell._worker.envs.managed import ManagedEnv

_ALL = slice(None)
_EVERY_REQUEST = 1 << 62
_SLOW_STEP_SECONDS = 0.002
_FIRST_SAMPLES = 16
_GAP = 127  # A prime, so that groups of environments that take turns are all sampled.


class Profiler:
    """Notes in the table where a block's time goes, for `Pool.statistics`.

    Commands and resets are timed exactly. Reading the clock around each step would slow cheap
    environments, so those are timed in a sample of the commands, each standing for those before it.
    In a block of one, the command's time is the step's.
    """

    def __init__(self, serial: SerialBlock, out: BufferWriter, table: Table) -> None:
        self.busy: Any = table.columns["busy_seconds"].data
        self._serial, self._begun = serial, out.begun
        self._resetting: Any = table.columns["reset_seconds"].data
        self._stepping: Any = table.columns["step_seconds"].data
        self._counts: Any = table.columns["step_count"].data
        self._gap = self.until_sample = 1
        self._samples = 0
        self._slowest = 0.0
        self._has_one_row = len(self._counts) == 1

    def step(self, command: Step, probe: Probe | None) -> None:
        self.until_sample -= 1
        if self.until_sample > 0:
            self._serial.step(command, probe)
        elif self._has_one_row:
            start = perf_counter()
            self._serial.step(command, probe)
            self._stepping[0] += perf_counter() - start - self._begun.get(0, 0.0)
            self._counts[0] += 1
        else:
            self._sample(command, probe)

    def add_resets(self) -> None:
        for row, seconds in self._begun.items():
            self._resetting[row] += seconds

    def _sample(self, command: Step, probe: Probe | None) -> None:
        self._slowest = 0.0
        self._serial.step(command, partial(self._time_step, probe))
        self._samples += 1
        often = self._slowest > _SLOW_STEP_SECONDS or self._samples < _FIRST_SAMPLES
        self._gap = self.until_sample = 1 if often else _GAP

    def _time_step(
        self, probe: Probe | None, row: int, step: Callable[[Any], Any], action: Any
    ) -> Any:
        start = perf_counter()
        result = probe(row, step, action) if probe else step(action)
        seconds = perf_counter() - start - self._begun.get(row, 0.0)  # It may have been a reset.
        self._stepping[row] += seconds * self._gap
        self._counts[row] += self._gap
        self._slowest = max(self._slowest, seconds)
        return result


class Backup:
    """Lets the pool roll back a command that a dead worker left half written.

    With `starts`, it does the same itself for a command that Ctrl-C ends in the calling process,
    so that a checkpoint holds the state from before. The instances can't be rolled back, so if they
    are stepped on from there, their episodes are marked as unknown to the journal.
    """

    def __init__(
        self, table: Table, out: BufferWriter, status: Status, starts: Starts | None
    ) -> None:
        self._table, self._out = table, out
        self._words = status.words
        self._starts = starts
        self._interrupted: dict[int, int] = {}
        """The rows that were rolled back, each with the serial of its episode then."""

    def save(self, command: Step | Reset) -> None:
        if self._interrupted and self._starts and type(command) is Step:
            for row in self._interrupted.keys() & (command.rows or self._out.all_rows):
                if self._interrupted.pop(row) == self._starts.serial(row):
                    self._starts.note_interrupted(row)
        self._table.back_up(command.rows)
        self._words[BACKED_UP] = self._words[REQUEST]

    def keep_while_paused(self) -> None:
        """Have the backup count whichever request is being answered, until `mark_request`."""
        self._words[BACKED_UP] = _EVERY_REQUEST

    def mark_request(self) -> None:
        self._words[BACKED_UP] = self._words[REQUEST]

    def undo(self, rows: BlockRows) -> None:
        if self._starts:
            each = rows or self._out.all_rows
            self._table.roll_back(rows or _ALL)
            self._out.flagged.update(each)
            self._interrupted |= {row: self._starts.serial(row) for row in each}


class EpisodeStats:
    """Puts the return and length of each episode that ends into its info, as `"episode"`."""

    def __init__(
        self, out: BufferWriter, totals: EpisodeTotals, agent_spaces: AgentSpaces | None
    ) -> None:
        self._out = out
        self._totals = totals
        self._agent_spaces = agent_spaces

    def add(self, command: Step | Reset) -> None:
        rows, out, totals = command.rows, self._out, self._totals
        totals.add(rows or _ALL, out.buffers.rewards.array[rows or _ALL], out.invalid)
        for row in out.flagged if rows is None else out.flagged.intersection(rows):
            if (out.terminated[row] or out.truncated[row]) and (summary := totals.finish(row)):
                if self._agent_spaces:
                    for key in ("r", "dr"):
                        summary[key] = self._agent_spaces.split_rewards(summary[key], cast=False)
                out.add_info(row, "episode", summary)
        for row in out.begun:
            totals.begin(row)


class JournalColumns:
    """Writes what the journal needs of each episode: its start, its steps and its digest."""

    def __init__(
        self, envs: list[ManagedEnv], out: BufferWriter, table: Table, starts: Starts
    ) -> None:
        self._envs, self._out = envs, out
        self._starts = starts
        self._digest = Digest(table)

    def write(self, command: Step | Reset) -> None:
        out = self._out
        self._digest.update(command.rows, out.begun)
        if not out.begun:
            return
        given = {}
        if type(command) is Reset:
            given = dict(zip(command.rows or out.all_rows, command.options, strict=True))
        for row in out.begun:
            self._starts.begin(row, *self._envs[row].start, given.get(row) is not None)
