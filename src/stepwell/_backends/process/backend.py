"""Runs each worker in a child process."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from stepwell._backends import factories, pickling, wire
from stepwell._backends.context.listener import CallerListener
from stepwell._backends.context.state import CallerState
from stepwell._backends.process import fork_safety
from stepwell._backends.process.launch import FORKS, Launcher
from stepwell._backends.process.link import Spin, sleep_until_reply
from stepwell._backends.process.program import WorkerProgram
from stepwell._backends.process.worker_process import WorkerProcess
from stepwell._backends.wakeup import Wakeup
from stepwell._buffers.table import Schema
from stepwell._errors import log
from stepwell._protocol.config import WorkerSpec
from stepwell._protocol.payloads import Payload


class ProcessBackend:
    """The `Backend` that runs workers as processes on this machine.

    `state` is that of the pool's caller, and is given where that is another process, as on Ray.
    """

    def __init__(
        self, context: str | None, workers: int, usable_cores: int, state: CallerState | None = None
    ) -> None:
        self._workers, self._usable_cores = workers, usable_cores
        self._cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
        obstacle = None
        if context is None and (obstacle := "they run on Ray" if state else fork_safety.obstacle()):
            log.debug("Workers are fresh interpreters, since %s.", obstacle)
        method = context or ("fresh" if obstacle else "template")
        if state is None and method not in FORKS:
            state = CallerState.capture(is_compared=context is None)
        self.listener = CallerListener(obstacle)
        self.launcher = Launcher(method, state)
        advice = "Create such objects inside it" + (
            f". Workers are not forks, since {obstacle}."
            if obstacle
            else ", or leave out `context` for workers to inherit them."
        )
        self.wrap_factory: Callable[[Any], Payload] = (
            factories.Sender(advice) if state else factories.Inherited
        )
        self._links = self.launcher.links
        self.encode, self.decode = wire.encode_command, wire.decode_reply
        self.flush = self._links.flush

    def wrap(self, value: Any) -> Payload:
        return pickling.Pickled.of(value)

    def start(self, index: int, spec: WorkerSpec) -> WorkerProcess:
        """Start a worker, and choose how long it spins and on which core it waits."""
        spins = self._workers <= self._usable_cores
        # Left alone, the scheduler often keeps two spinning workers on one core. Pinning needs a
        # worker for every core: then several pools on one machine still load all cores evenly.
        pins = spec.config.pin_workers and spins and len(self._cores) == self._workers
        program = WorkerProgram(spec, self._cores[index] if pins else None)
        spin = Spin.PATIENTLY if spins else Spin.BRIEFLY
        if spec.config.isolates(spec.block) or spec.config.subworkers:
            spin = Spin.NEVER
        return WorkerProcess(program, self.launcher, spec.block, spin, spec.config.deadlines)

    def split_workers(self, former: Sequence[int]) -> None:
        self._workers = len(former)
        self.launcher.starts.clear()  # Or generators would depend on the first number of workers.

    def allocate(self, schema: Schema) -> tuple[memoryview, Any]:
        return self._links.allocate(schema.nbytes)

    def wait(
        self,
        awaited: Iterable[tuple[WorkerProcess, int]],
        seconds: float,
        wakeup: Wakeup | None = None,
    ) -> None:
        sleep_until_reply([(worker.link, number) for worker, number in awaited], seconds, wakeup)

    def close(self) -> None:
        self.launcher.close()
