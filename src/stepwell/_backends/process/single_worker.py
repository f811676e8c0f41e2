"""Calls one worker process outside any pool, under deadlines, for spares and the tools."""

import math
from time import monotonic
from typing import Any

from stepwell._backends import losses, wire
from stepwell._backends.base import Listener
from stepwell._backends.context.listener import CallerListener
from stepwell._backends.context.state import CallerState
from stepwell._backends.handle import Future, WorkerHandle, WorkerSlice
from stepwell._backends.process.launch import Launcher
from stepwell._backends.process.link import Spin, sleep_until_reply
from stepwell._backends.process.serve import Program
from stepwell._backends.process.worker_process import WorkerProcess
from stepwell._protocol.deadlines import Deadlines, Stopwatch
from stepwell._protocol.replies import Failure, Notices


class SingleWorker:
    """Runs `program` in a process, for the environment `env_id`. Notices go to `listener`.

    Attributes:
        deadlines: May be changed between calls.
        loss: How the process died or hung, once it has. Every later call fails with that.
    """

    def __init__(
        self,
        program: Program,
        launcher: Launcher,
        env_id: int,
        deadlines: Deadlines,
        listener: Listener,
    ) -> None:
        self._block = range(env_id, env_id + 1)
        self.process = WorkerProcess(program, launcher, self._block, Spin.NEVER, deadlines)
        self.deadlines = deadlines
        self.loss: Failure | None = None
        self._part = WorkerSlice(0, [env_id], None, [0])
        self._listener = listener
        self._handle = WorkerHandle(self.process, self._on_reply)
        self._handle.reports_empty_replies = True

    def submit(self, command: Any) -> Future:
        """Send a command without waiting, and return its future."""
        future = Future(self._part, command, wire.encode_command(command))
        if self.loss:
            future.error, future.done = self.loss.error, True
        else:
            self._handle.submit(future)
        return future

    def is_idle(self) -> bool:
        """Take any replies that have come, and return whether none is awaited."""
        if self._handle.busy:
            self._handle.collect()
        return not self._handle.busy

    def wait(self, future: Future, seconds: float = math.inf) -> bool:
        """Wait for a future, and return whether it is done. Time spent suspended does not count."""
        handle = self._handle
        if not future.done:
            handle.collect_one(True)
        if future.done:
            return True
        stopwatch = Stopwatch(self.deadlines.longest_gap)
        while not future.done and stopwatch.look(future, monotonic()) < seconds:
            sleep_until_reply(
                [(self.process.link, handle.answered)], self.deadlines.inspection_interval
            )
            if not handle.collect():
                self._inspect()
        return future.done

    def result(self, future: Future) -> Any:
        """Wait for a future, and return its result or raise its error."""
        self.wait(future)
        if future.error:
            raise future.error
        return future.result

    def _inspect(self) -> None:
        handle = self._handle
        loss = losses.inspect(
            self.process, handle.answered, self._block, self.deadlines, monotonic()
        )
        self.process.pass_notices(self._listener)
        if loss:
            handle.collect()  # It may have answered, and then ended as it should.
            self.loss = loss
            handle.fail(loss.error)
            self.process.terminate(0)

    def _on_reply(self, future: Future, message: bytes) -> None:
        if not message:
            future.error = InterruptedError("the call was interrupted")
            return
        try:
            reply = wire.decode_reply(message)
        except Exception as error:
            future.error = error
            return
        future.result = reply.result
        for event in reply.events:
            if isinstance(event, Notices):
                self._handle.pass_notices(event, self._listener)
            elif isinstance(event, Failure):
                future.error = future.error or event.error


class FreshWorker(SingleWorker):
    """A `SingleWorker` in a fresh interpreter, with a launcher of its own that `close` frees."""

    def __init__(self, program: Program, deadlines: Deadlines) -> None:
        self._launcher = Launcher("fresh", CallerState.capture())
        try:
            super().__init__(program, self._launcher, 0, deadlines, CallerListener())
        except BaseException:
            self._launcher.close()
            raise

    def close(self) -> None:
        """Kill the process and all that it started. A second call does nothing."""
        try:
            self.process.terminate(0)
        finally:
            self._launcher.close()
