"""Runs one worker in the calling process, where a debugger can follow it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from stepwell._backends import signals
from stepwell._backends.base import CUT_SHORT, Listener
from stepwell._backends.context.listener import CallerListener
from stepwell._backends.instance_threads import on_thread
from stepwell._backends.process.backend import ProcessBackend
from stepwell._backends.process.instance_processes import InstanceProcesses
from stepwell._backends.process.link import readable
from stepwell._backends.wakeup import Wakeup
from stepwell._buffers.copying import copy_value
from stepwell._buffers.table import Schema
from stepwell._protocol.commands import Close, Command, Recover
from stepwell._protocol.config import WorkerSpec
from stepwell._protocol.payloads import ByReference, Payload
from stepwell._protocol.replies import Reply
from stepwell._protocol.status import Status
from stepwell._worker.envs.builder import Builder
from stepwell._worker.worker import Worker, WorkerHost


@dataclass(frozen=True)
class _Copied:
    """A payload that isolates a value from its sender and its receivers, as pickling would."""

    value: Any

    def open(self) -> Any:
        return copy_value(self.value)


class InlineWorker:
    """A `RunningWorker` in the calling process, which runs each command as it is posted."""

    window = 1

    def __init__(self, spec: WorkerSpec, processes: InstanceProcesses | None) -> None:
        self.status = Status()
        self.status.clear()
        builder = Builder(spec.config.vector_rewards)
        threaded = partial(on_thread, builder, spec.config.deadlines.close_timeout)
        build = processes or (threaded if spec.config.prefetch else builder)
        self.worker: Worker | None = Worker(spec, WorkerHost(self.status, build, memoryview))
        self._posted = 0
        self._reply: Any = ()

    def post(self, number: int, command: Command) -> None:
        if number >= self._posted and self.worker is not None:
            self._posted, self._reply = number + 1, CUT_SHORT
            if type(command) is Recover:  # It calls no environment, so Ctrl-C must wait for it.
                self._reply = self.worker.handle(command) or ()
                return
            try:
                self._reply = signals.run_environment(self.worker.handle, command) or ()
            except BaseException:
                self.worker.abandon()  # The pool will not send this command again.
                raise

    def reply(self, number: int, spin: bool) -> Any:
        return self._reply if number < self._posted else None

    def partial_replies(self, number: int) -> tuple[()]:
        return ()

    def pass_notices(self, listener: Listener) -> None:
        """Do nothing: the environments log and import in the caller itself."""

    def death(self) -> None:
        return None

    def current_call(self, awaited: int, now: float) -> tuple[None, float]:
        return None, 0.0

    def stack(self) -> str:
        return ""

    def stop_rollouts(self) -> None:
        """Do nothing: the pool runs this worker's rollouts itself."""

    def interrupt(self) -> None:
        """Do nothing: no environment is running while the pool's own code is."""

    def kill(self) -> None:
        """Do nothing: a worker in the calling process can neither die nor time out."""

    def terminate(self, grace: float) -> None:
        self.worker = None


class _InlineDispatcher(InlineWorker):
    """An `InlineWorker` whose environments run on subworkers. It only ever waits briefly."""

    def __init__(self, spec: WorkerSpec) -> None:
        from stepwell._backends.subworkers.dispatcher import Dispatcher

        self.status = Status()
        self.status.clear()
        self._dispatcher: Dispatcher | None = Dispatcher(spec, _wait_for_reports, False)
        self._posted = 0

    def post(self, number: int, command: Any) -> None:
        if number >= self._posted and self._dispatcher is not None:
            self._posted, self._reply = number + 1, self._dispatcher.handle(command) or ()
            if type(command) is Close:
                self._dispatcher = None

    def terminate(self, grace: float) -> None:
        self.post(self._posted, Close())


def _wait_for_reports(wakeup: Wakeup, seconds: float) -> bool:
    readable([wakeup.reader], seconds)
    return False


class InlineBackend:
    """The `Backend` for `workers=0`, whose commands and replies are never turned into bytes.

    With `processes`, each instance has a process, and gets its payloads as a worker would.
    """

    def __init__(self, processes: ProcessBackend | None = None) -> None:
        self._processes = processes
        self.listener = processes.listener if processes else CallerListener()

    def wrap(self, value: Any) -> Payload:
        return self._processes.wrap(value) if self._processes else _Copied(copy_value(value))

    def wrap_factory(self, factory: Any) -> Payload:
        return self._processes.wrap_factory(factory) if self._processes else ByReference(factory)

    def start(self, index: int, spec: WorkerSpec) -> InlineWorker:
        if spec.config.subworkers:
            return _InlineDispatcher(spec)
        if self._processes is None:
            return InlineWorker(spec, None)
        return InlineWorker(
            spec, InstanceProcesses(spec.config, self._processes.launcher, self.listener)
        )

    def split_workers(self, former: Sequence[int]) -> None:
        raise TypeError("the calling process is the only worker")

    def allocate(self, schema: Schema) -> tuple[memoryview, Any]:
        buffer = bytearray(schema.nbytes)
        return memoryview(buffer), buffer

    def encode(self, command: Command) -> Command:
        return command

    def decode(self, reply: Reply) -> Reply:
        return reply

    def flush(self) -> None:
        """Do nothing: posting has already run the command."""

    def wait(
        self, awaited: Iterable[tuple[Any, int]], seconds: float, wakeup: Wakeup | None = None
    ) -> None:
        """Return at once: every reply is there as soon as its command is posted."""

    def close(self) -> None:
        if self._processes:
            self._processes.close()
