"""Saves a block's rows before each command, where failures are survived or episodes journalled."""

from stepwell._blocks.base import Block, Probe
from stepwell._blocks.writer import BufferWriter
from stepwell._buffers.table import Table
from stepwell._protocol.commands import Reset, Step
from stepwell._protocol.status import BACKED_UP, REQUEST, Status
from stepwell._recovery.journal import Journal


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
