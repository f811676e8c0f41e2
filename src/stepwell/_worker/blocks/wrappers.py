"""The interface of a block, and the wrappers that each add a feature to its every command.

A wrapper runs once for a command and not once for a row, the stepping loop knows nothing of it, and
it is absent when its feature is off. They are here from the outermost to the innermost.
"""

from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any, Protocol, TypeAlias

from stepwell._buffers.agent_spaces import AgentSpaces
from stepwell._buffers.digest import Digest
from stepwell._buffers.table import Table
from stepwell._protocol.commands import Reset, Step
from stepwell._protocol.status import BACKED_UP, REQUEST, Status
from stepwell._util.episode_totals import EpisodeTotals
from stepwell._worker.blocks.writer import BufferWriter
from stepwell._worker.envs.managed import ManagedEnv
from stepwell._worker.recovery.journal import Journal

Probe: TypeAlias = Callable[[int, Callable[[Any], Any], Any], Any]
"""Makes one environment's call in a block's place: given `(row, function, argument)`, it must
return `function(argument)`. Wrappers pass one now and then, to time or inspect single calls."""


class Block(Protocol):
    """Some environments that are stepped together, and that write their results where told."""

    def step(self, command: Step, out: BufferWriter, probe: Probe | None) -> None: ...

    def reset(self, command: Reset, out: BufferWriter, probe: Probe | None) -> None: ...


_SLOW_STEP_SECONDS = 0.002
_FIRST_SAMPLES = 16
_GAP = 127  # A prime, so that groups of environments that take turns are all sampled.


class ProfiledBlock:
    """Notes in the table where a block's time goes, for `Pool.statistics`.

    Commands and resets are timed exactly. Reading the clock around each step would slow cheap
    environments, so those are timed in a sample of the commands, each standing for those before it.
    In a block of one, the command's time is the step's.
    """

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


class BackedUpBlock:
    """Lets the pool roll back a command that a dead worker left half written.

    With a `journal`, it does the same itself for a command that Ctrl-C ends in the calling process,
    so that a checkpoint holds the state from before. The instances can't be rolled back, so if they
    are stepped on from there, the journal is told that it lacks their episodes.
    """

    def __init__(self, inner: Block, table: Table, status: Status, journal: Journal | None) -> None:
        self._inner = inner
        self._table = table
        self._words = status.words
        self._journal = journal
        self._interrupted: dict[int, int] = {}
        """The rows that were rolled back, each with the serial of its episode then."""

    def step(self, command: Step, out: BufferWriter, probe: Probe | None) -> None:
        if self._interrupted and self._journal:
            for row in self._interrupted.keys() & (command.rows or out.all_rows):
                if self._interrupted.pop(row) == self._journal.serial(row):
                    self._journal.note_interrupted(row)
        self._back_up(command.rows)
        try:
            self._inner.step(command, out, probe)
        except BaseException:
            self._undo(command.rows, out)
            raise

    def reset(self, command: Reset, out: BufferWriter, probe: Probe | None) -> None:
        self._back_up(command.rows)
        try:
            self._inner.reset(command, out, probe)
        except BaseException:
            self._undo(command.rows, out)
            raise

    def _back_up(self, rows: list[int] | None) -> None:
        self._table.back_up(rows)
        self._words[BACKED_UP] = self._words[REQUEST]

    def _undo(self, rows: list[int] | None, out: BufferWriter) -> None:
        if self._journal:
            self._table.roll_back(rows or slice(None))
            out.flagged.update(rows or out.all_rows)
            self._interrupted |= {row: self._journal.serial(row) for row in rows or out.all_rows}


_ALL = slice(None)


class EpisodeStatsBlock:
    """Puts the return and length of each episode that ends into its info, as `"episode"`."""

    def __init__(
        self, inner: Block, totals: EpisodeTotals, agent_spaces: AgentSpaces | None
    ) -> None:
        self._inner = inner
        self._totals = totals
        self._agent_spaces = agent_spaces

    def step(self, command: Step, out: BufferWriter, probe: Probe | None) -> None:
        self._inner.step(command, out, probe)
        self._add(command.rows, out)

    def reset(self, command: Reset, out: BufferWriter, probe: Probe | None) -> None:
        self._inner.reset(command, out, probe)
        self._add(command.rows, out)

    def _add(self, rows: list[int] | None, out: BufferWriter) -> None:
        totals = self._totals
        totals.add(rows or _ALL, out.buffers.rewards.array[rows or _ALL], out.invalid)
        for row in out.flagged if rows is None else out.flagged.intersection(rows):
            if (out.terminated[row] or out.truncated[row]) and (summary := totals.finish(row)):
                if self._agent_spaces:
                    for key in ("r", "dr"):
                        summary[key] = self._agent_spaces.split_rewards(summary[key], cast=False)
                out.add_info(row, "episode", summary)
        for row in out.begun:
            totals.begin(row)


class JournaledBlock:
    """After each command, records its actions, the episodes that began, and their digests."""

    def __init__(
        self, inner: Block, envs: list[ManagedEnv], table: Table, journal: Journal
    ) -> None:
        self._inner = inner
        self._envs = envs
        self._journal = journal
        self._digest = Digest(table.columns["digest"], table.buffers)
        self._steps = table.columns["steps"]
        self._ones = self._steps * 0 + 1  # Adding an array is faster than adding a number.

    def step(self, command: Step, out: BufferWriter, probe: Probe | None) -> None:
        self._inner.step(command, out, probe)
        if command.rows is None:
            self._steps += self._ones
        else:
            self._steps[command.rows] += 1
        self._digest.update(command.rows, out.begun)
        for row in out.begun:
            self._journal.begin(row, *self._envs[row].start, False)
        self._journal.note_step(command.rows, command.actions)

    def reset(self, command: Reset, out: BufferWriter, probe: Probe | None) -> None:
        self._inner.reset(command, out, probe)
        given = dict(zip(command.rows or out.all_rows, command.options, strict=True))
        self._digest.update(command.rows, out.begun)
        for row in out.begun:
            self._journal.begin(row, *self._envs[row].start, given[row] is not None)
        self._journal.note_options(given, command.options)
