"""Builds the instances of a worker's subworkers."""

import threading
from collections.abc import Sequence
from typing import Any

from stepwell._backends.instance_threads import on_thread
from stepwell._backends.subworkers.labels import LabelledInstance, labelled
from stepwell._protocol.config import WorkerConfig
from stepwell._protocol.deadlines import Stage
from stepwell._protocol.payloads import Payload
from stepwell._protocol.replies import SharingProblem
from stepwell._protocol.status import Status
from stepwell._worker.envs.builder import Builder, NeedsEventLoopError
from stepwell._worker.envs.carry.files import Outputs
from stepwell._worker.envs.global_generators import GlobalGenerators
from stepwell._worker.envs.instance import Instance
from stepwell._worker.envs.sharing.check import problem_of
from stepwell._worker.envs.sharing.process_wide import ProcessWideCheck
from stepwell._worker.envs.thread_generators import ThreadGenerators

_INSPECTED_BUILDS = 8
_LOOK_SECONDS = 0.1


class SubworkerBuilder:
    """Builds instances side by side, and looks for a simulator that can't share a process.

    On threads the first is built alone. It does the imports and registrations, which are often
    not written for threads, and shows whether the environments are async.
    """

    def __init__(self, config: WorkerConfig, count: int, owns_process: bool) -> None:
        self._config = config
        self._on_threads = config.subworkers == "threads"
        kind = Builder
        if not self._on_threads:
            from stepwell._worker.envs.async_envs import AsyncBuilder as kind
        self.streams: GlobalGenerators | None = None
        if owns_process:
            self.streams = (
                ThreadGenerators() if count > 1 or config.prefetch else GlobalGenerators()
            )
        self._builder = kind(config.vector_rewards, self.streams)
        self._simulators = ProcessWideCheck()
        if config.may_split_workers and count > 1:
            self._builder.on_built = self._inspect
        self._first: dict[str, Any] = {}
        self._first_is_over = threading.Event()
        self._needs_loop = self._has_reported = False
        self._builds = 0
        self._reason: str | None = None

    def __call__(
        self, status: Status, env_id: int, factory: Payload, copy: int, goes_on_with: Outputs
    ) -> Instance:
        if self._on_threads and self._first.setdefault("status", status) is not status:
            self._wait_for_first(status)
        if self._config.prefetch:
            close_timeout = self._config.deadlines.close_timeout
            return on_thread(self._build, close_timeout, env_id, factory, copy, goes_on_with)
        return self._build(env_id, factory, copy, goes_on_with)

    def _build(self, env_id: int, factory: Payload, copy: int, goes_on_with: Outputs) -> Instance:
        """Build an instance, on the thread or task that is to use it."""
        try:
            build = labelled(self._builder, env_id, Stage.CONSTRUCTION)
            instance: Instance = build(env_id, factory, copy, goes_on_with)
        except NeedsEventLoopError:
            self._needs_loop = True
            raise
        finally:
            self._first_is_over.set()
        return LabelledInstance(instance, env_id)

    def new_problem(self) -> SharingProblem | None:
        """Return the first problem that has shown, once."""
        if self._has_reported or not self._reason:
            return None
        self._has_reported = True
        return problem_of(self._reason)

    def _wait_for_first(self, status: Status) -> None:
        while not (self._first_is_over.is_set() or self._first["status"].is_abandoned):
            status.begin(0, Stage.WAIT)
            self._first_is_over.wait(_LOOK_SECONDS)
        status.begin(0, Stage.CONSTRUCTION)
        if self._needs_loop:
            raise NeedsEventLoopError

    def _inspect(self, layers: Sequence[Any]) -> None:
        self._builds += 1
        if self._builds <= _INSPECTED_BUILDS:
            self._reason = self._reason or self._simulators.reason(layers)
