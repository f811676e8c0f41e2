"""Runs an instance in a process of its own, which the worker that steps it starts.

Spares need one so that a reset written in Python can run beside a step, and `recycle_after` so
that what a simulator leaks goes with it. A worker that has such processes builds no environment
itself, which makes it safe, and quick, to fork.
"""

import math
import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any

from stepwell._backends import pickling
from stepwell._backends.base import Listener
from stepwell._backends.handle import Future
from stepwell._backends.process import cores
from stepwell._backends.process.features import has_fast_link
from stepwell._backends.process.launch import Launcher
from stepwell._backends.process.link import ServerEnd
from stepwell._backends.process.serve import Handler
from stepwell._backends.process.single_worker import SingleWorker
from stepwell._errors import EnvTimeoutError, log
from stepwell._protocol.commands import Close, InstanceCall
from stepwell._protocol.config import WorkerConfig
from stepwell._protocol.payloads import Payload
from stepwell._protocol.replies import Reply
from stepwell._protocol.shutdown import GRACE, SHORT_GRACE
from stepwell._protocol.status import Status
from stepwell._worker.envs.builder import Builder
from stepwell._worker.envs.carry.files import Outputs
from stepwell._worker.envs.global_generators import GlobalGenerators
from stepwell._worker.envs.remote import InstanceServer, RemoteInstance

_LONGEST_UNWANTED_RESET = 1.0


@dataclass(frozen=True)
class _InstanceProgram:
    """What an instance's process runs: an `InstanceServer` for one environment."""

    env_id: int
    factory: Payload
    copy: int
    goes_on_with: Outputs
    vector_rewards: bool

    def open(self, link: ServerEnd, status: Status) -> Handler:
        pickling.send_class_definitions()
        builder = Builder(self.vector_rewards, GlobalGenerators())
        server = InstanceServer(
            partial(builder, self.env_id, self.factory, self.copy, self.goes_on_with), status
        )

        def handle(command: InstanceCall | Close) -> Reply:
            if isinstance(command, InstanceCall):
                cores.unpin(command.cores)
            return Reply(server.handle(command))

        return handle


class InstanceProcesses:
    """Builds instances, each in a process of its own, whose notices go to `listener`."""

    def __init__(self, config: WorkerConfig, launcher: Launcher, listener: Listener) -> None:
        self._config = config
        self._launcher = launcher
        self._listener = listener
        self._clients: set[_ProcessClient] = set()

    def __call__(
        self, env_id: int, factory: Payload, copy: int, goes_on_with: Outputs
    ) -> RemoteInstance:
        config = self._config
        program = _InstanceProgram(env_id, factory, copy, goes_on_with, config.vector_rewards)
        # Python objects to forking beside a thread. Ours only waits, and holds no lock.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*is multi-threaded", DeprecationWarning)
            worker = SingleWorker(program, self._launcher, env_id, config.deadlines, self._listener)
        steers = config.pin_workers and has_fast_link()
        return RemoteInstance(_ProcessClient(worker, env_id, steers, self._clients))


class _ProcessClient:
    """The `InstanceClient` of an instance that has its own process.

    If it `steers`, it wakes a reset that runs ahead on another core, and steps on this one.
    """

    _latest: Future

    def __init__(
        self, worker: SingleWorker, env_id: int, steers: bool, siblings: "set[_ProcessClient]"
    ) -> None:
        siblings.add(self)
        self._worker = worker
        self._env_id = env_id
        self._steers = steers
        self._siblings = siblings
        self._was_ahead = False
        self.ready = worker.is_idle

    def start(self, call: InstanceCall) -> None:
        worker, ahead = self._worker, call.method == "prepare"
        steers = self._steers and (ahead or self._was_ahead) and not worker.loss
        # With several resets running there is no free core to steer towards.
        if steers and not self._others_are_resetting():
            with cores.woken_on(worker.process.pid, our_core=not ahead) as call.cores:
                self._latest = worker.submit(call)
        else:
            self._latest = worker.submit(call)
        self._was_ahead = ahead

    def result(self) -> Any:
        return self._worker.result(self._latest)

    def call(self, call: InstanceCall) -> Any:
        self.start(call)
        return self._worker.result(self._latest)

    def close(self) -> None:
        self._siblings.discard(self)
        worker, grace = self._worker, 0.0
        try:
            if not (self.ready() or worker.wait(self._latest, _LONGEST_UNWANTED_RESET)):
                worker.process.interrupt()
                worker.wait(self._latest, SHORT_GRACE)
            if self.ready() and not (worker.loss or worker.process.death()):
                closing = worker.submit(Close())
                done = worker.wait(closing, worker.deadlines.close_timeout or math.inf)
                if not done or isinstance(closing.error, EnvTimeoutError):
                    log.warning("Environment %d was ended before it had closed.", self._env_id)
                elif not (worker.loss or isinstance(closing.error, InterruptedError)):
                    grace = GRACE - 1
                    worker.result(closing)
        finally:
            worker.process.terminate(grace)

    def _others_are_resetting(self) -> bool:
        return any(it is not self and it._was_ahead and not it.ready() for it in self._siblings)
