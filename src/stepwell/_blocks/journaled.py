"""Keeps a block's journal, for `journal=True`."""

from stepwell._blocks.base import Block, Probe
from stepwell._blocks.writer import BufferWriter
from stepwell._buffers.digest import Digest
from stepwell._buffers.table import Table
from stepwell._envs.managed import ManagedEnv
from stepwell._protocol.commands import Reset, Step
from stepwell._recovery.journal import Journal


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
