"""Runs a block's steps and resets: the loop over its rows, with the features that are on."""

from collections.abc import Callable, Sequence
from time import perf_counter

from stepwell._protocol.commands import Reset, Step
from stepwell._worker.blocks.features import Backup, Profiler
from stepwell._worker.blocks.serial import Probe, SerialBlock
from stepwell._worker.blocks.writer import BufferWriter
from stepwell._worker.recovery.recoverer import Pausable


class Block:
    """Steps and resets a worker's environments. Each of `afterwards` is given every such command.

    Attributes:
        stopped: The rows that have raised. If `run` leaves any, its command is unfinished until
            `recover` has run.
    """

    def __init__(
        self,
        serial: SerialBlock,
        out: BufferWriter,
        profiler: Profiler,
        backup: Backup | None,
        afterwards: Sequence[Callable[[Step | Reset], None]],
    ) -> None:
        self.stopped = serial.stopped
        self.has_features = bool(backup or afterwards)
        self._serial, self._out, self._profiler = serial, out, profiler
        self._backup, self._afterwards = backup, afterwards

    def run(self, command: Step | Reset, probe: Probe | None = None) -> None:
        start = perf_counter()
        self.begin(command)
        try:
            if type(command) is Step:
                self._profiler.step(command, probe)
            else:
                self._serial.reset(command)  # type: ignore[arg-type]
            if self._out.begun:
                self._profiler.add_resets()
            self.finish()
        except BaseException:
            self.undo()
            raise
        self._profiler.busy[0] += perf_counter() - start

    def begin(self, command: Step | Reset) -> None:
        """Do what comes before the loop over a command's rows."""
        self._serial.command = command
        if self._backup:
            self._backup.save(command)

    def finish(self) -> None:
        """Do what comes after that loop, unless a row is stopped."""
        if not self.stopped:
            for feature in self._afterwards:
                feature(self._serial.command)

    def recover(self) -> Pausable[None]:
        """Bring the stopped rows back, and finish the command."""
        start = perf_counter()
        if self._backup:
            self._backup.keep_while_paused()
        try:
            paused = yield from self._serial.recover()
            self.finish()
        except BaseException:
            self.undo()
            raise
        finally:
            if self._backup:
                self._backup.mark_request()
        self._profiler.busy[0] += perf_counter() - start - paused

    def undo(self) -> None:
        """Forget the stopped rows of an unfinished command, and roll it back where that can be."""
        self.stopped.clear()
        if self._backup:
            self._backup.undo(self._serial.command.rows)
