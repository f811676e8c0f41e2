"""Runs each worker in a child process."""

import atexit
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from stepwell._backends import pickling, wire
from stepwell._backends.context import outbox
from stepwell._backends.context.listener import CallerListener
from stepwell._backends.context.state import CallerState
from stepwell._backends.process.features import has_fast_link
from stepwell._backends.process.instance_processes import InstanceProcesses
from stepwell._backends.process.launch import Launcher
from stepwell._backends.process.link import ServerEnd, Spin, sleep_until_reply
from stepwell._backends.process.serve import Handler
from stepwell._backends.process.worker_process import WorkerProcess
from stepwell._backends.wakeup import Wakeup
from stepwell._buffers.table import Schema
from stepwell._envs.builder import Builder
from stepwell._envs.global_generators import GlobalGenerators
from stepwell._envs.sharing.check import SharingCheck
from stepwell._protocol.config import WorkerSpec
from stepwell._protocol.payloads import ByReference, Payload
from stepwell._protocol.replies import Reply
from stepwell._protocol.status import NUDGED, REQUEST, Status
from stepwell._worker.worker import Worker, WorkerHost


@dataclass(frozen=True)
class _WorkerProgram:
    """What a pool's worker process runs: a `Worker` for one block, waiting on `core` if given."""

    spec: WorkerSpec
    core: int | None

    def open(self, link: ServerEnd, status: Status) -> Handler:
        """Create the worker in its own process, and return the function that runs its commands."""

        if self.spec.config.subworkers:
            from stepwell._backends.subworkers.dispatcher import Dispatcher

            return Dispatcher(self.spec, partial(_wait_for_news, link, status), True).handle

        def answer_partly(reply: Reply) -> None:
            link.answer_partly(wire.encode_reply(reply))

        host = partial(WorkerHost, status, open_table=link.open_table, answer_partly=answer_partly)
        if self.spec.config.isolates(self.spec.block):
            # Where there is no fast link, as on macOS, system libraries may not survive a fork.
            state = None if has_fast_link() else CallerState.installed
            launcher = Launcher(None if state else "fork", state)
            atexit.register(launcher.close)
            instances = InstanceProcesses(self.spec.config, launcher, outbox.pass_on)
            return Worker(self.spec, host(instances)).handle
        if self.core is not None:
            link.wait_on(self.core)
        shares_process = len(self.spec.block) > 1
        generators = GlobalGenerators(watched=shares_process)
        check = SharingCheck(generators) if shares_process else None
        on_built = check.after_construction if check else None
        build = Builder(self.spec.config.vector_rewards, generators, pickling.clone, on_built)
        return Worker(self.spec, host(build, sharing_check=check)).handle


def _wait_for_news(link: ServerEnd, status: Status, wakeup: Wakeup, seconds: float) -> bool:
    """Sleep unless a later command is waiting, and return whether one is."""
    if status.words[NUDGED] <= status.words[REQUEST]:
        link.wait_for_nudge(wakeup, seconds)
    return status.words[NUDGED] > status.words[REQUEST]


class ProcessBackend:
    """The `Backend` that runs workers as processes on this machine.

    `state` is that of the pool's caller, and is given where that is another process, as on Ray.
    """

    def __init__(
        self, context: str | None, workers: int, usable_cores: int, state: CallerState | None = None
    ) -> None:
        self._workers, self._usable_cores = workers, usable_cores
        self._cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
        if state is None and context != "fork":
            state = CallerState.capture()
        self.listener = CallerListener(can_fork=hasattr(os, "fork"))
        self.launcher = Launcher(context, state)
        self._links = self.launcher.links
        self.encode, self.decode = wire.encode_command, wire.decode_reply
        self.flush = self._links.flush

    def wrap(self, value: Any) -> Payload:
        return pickling.Pickled(pickling.for_worker(value))

    def wrap_factory(self, factory: Any) -> Payload:
        if self.launcher.method == "fork":
            return ByReference(factory)
        advice = (
            'Create such objects inside it, or pass context="fork" for workers to inherit them.'
        )
        return pickling.pickled_factory(factory, advice)

    def start(self, index: int, spec: WorkerSpec) -> WorkerProcess:
        spins = self._workers <= self._usable_cores
        # Left alone, the scheduler often keeps two spinning workers on one core. Pinning needs a
        # worker for every core: then several pools on one machine still load all cores evenly.
        pins = spec.config.pin_workers and spins and len(self._cores) == self._workers
        program = _WorkerProgram(spec, self._cores[index] if pins else None)
        spin = Spin.PATIENTLY if spins else Spin.BRIEFLY
        if spec.config.isolates(spec.block) or spec.config.subworkers:
            spin = Spin.NEVER
        return WorkerProcess(program, self.launcher, spin, spec.config.deadlines)

    def split_workers(self, former: Sequence[int]) -> None:
        self._workers = len(former)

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
