"""A pool's workers: starts them, submits commands to them, and waits for their replies."""

import math
import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from time import monotonic
from typing import TYPE_CHECKING, Any

from gymnasium.error import ClosedEnvironmentError

from stepwell._backends.base import Backend
from stepwell._backends.handle import Future, WorkerHandle
from stepwell._backends.inline import InlineBackend
from stepwell._backends.process.allowance import available_memory
from stepwell._backends.process.backend import ProcessBackend
from stepwell._backends.wakeup import Wakeup
from stepwell._buffers.table import Schema
from stepwell._errors import log
from stepwell._pool.background import Background
from stepwell._pool.carry_log import CarryLog
from stepwell._pool.closing import end_workers, log_all
from stepwell._pool.env_states import EnvStates
from stepwell._pool.guard import CallGuard
from stepwell._pool.partition import EnvSubset, Partition
from stepwell._pool.recovery.failure_log import FailureLog
from stepwell._pool.recovery.supervisor import Supervisor
from stepwell._pool.reply_reader import ReplyReader
from stepwell._protocol.commands import Attach, Build, Command, Reset
from stepwell._protocol.config import WorkerConfig, WorkerSpec
from stepwell._protocol.payloads import Payload
from stepwell._protocol.replies import Description, SharingProblem
from stepwell._worker.envs.sharing.check import check_room, no_room_error

if TYPE_CHECKING:
    from stepwell._backends.subworkers.backend import SubworkerBackend
    from stepwell._pool.plan import StepPlan

_PROCESS_EACH = "Each environment gets a process of its own, since they %s."

_groups_with_processes: "weakref.WeakSet[WorkerGroup]" = weakref.WeakSet()


def _disown_in_fork() -> None:
    """Send every use of an inherited pool down a path that checks its owner."""
    for group in _groups_with_processes:
        for handle in group.handles:
            handle.ended = True
        group.background.forget()
        group.guard.release_from_background()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_in_fork)


class WorkerGroup:
    """Holds a `WorkerHandle` for each worker, and the parts that act on what they do.

    Attributes:
        owner: The id of the process that built the pool.
        descriptions: What each environment said of itself, once they are built.
        attachment: The command that gives a worker the table, once there is one.
        has_workers: Whether environments run outside the caller's own calls.
        plan: What takes plain steps in C, if this pool can have any.
        subworkers: The backend, if it is one of subworkers. Those then count as the workers.
        real_partition: The environments of each real worker, with or without subworkers.
    """

    def __init__(
        self,
        backend: Backend,
        partition: Partition,
        config: WorkerConfig,
        has_processes: bool = True,
    ) -> None:
        """Unless it `has_processes`, a fork of this process gets a copy that it can step."""
        if has_processes:
            _groups_with_processes.add(self)
        self.owner = os.getpid()
        self.backend = backend
        self.has_workers = not isinstance(backend, InlineBackend)
        self.subworkers: SubworkerBackend | None = None
        self.partition = self.real_partition = partition
        self.config = config
        self.handles: list[WorkerHandle] = []
        self.descriptions: list[Description] = []
        self.attachment: Attach | None = None
        self.guard = CallGuard()
        self.plan: StepPlan | None = None
        self.background = Background(weakref.proxy(self))
        self.guard.hand_back = self.background.hand_back
        self.states = EnvStates(len(partition.worker_of))
        self.failures = FailureLog(partition.blocks, config)
        self.carry_log = CarryLog(len(partition.worker_of))
        self.replies = ReplyReader(weakref.proxy(self))
        self.supervisor = Supervisor(weakref.proxy(self))
        self._specs: list[WorkerSpec] = []

    def build(self, factories: Sequence[Callable[[], Any]]) -> list[Description]:
        """Start the workers, and have them build the environments."""
        distinct = {id(factory): factory for factory in factories}
        payloads = {key: self.backend.wrap_factory(each) for key, each in distinct.items()}
        each = [payloads[id(factory)] for factory in factories]
        self._start(each)
        descriptions = self._build_all()
        if self.replies.needs_loop:
            if self.config.prefetch:
                raise ValueError("prefetch can't be used with async environments")
            log_all(end_workers(self, None))
            self.config = replace(self.config, subworkers="tasks")
            self.replies.problem = None
            self._start(each)
            descriptions = self._build_all()
        if problem := self.replies.problem:
            descriptions = self._build_apart(each, problem)
        self.backend.listener.settings.compare()
        self.carry_log.check_built(self.config)
        self.descriptions = descriptions
        return descriptions

    def note_separated(self, problem: SharingProblem) -> None:
        """Have the replacements of a worker give each instance a process, as it has done."""
        assert problem.separated is not None
        if not self.config.separated:
            log.warning(_PROCESS_EACH, problem.reason)
        separated = self.config.separated | {problem.separated}
        self.config = self.failures.config = replace(self.config, separated=separated)

    def attach(self, schema: Schema) -> None:
        """Allocate the table, and give it to the workers."""
        memory, handle = self.backend.allocate(schema)
        self.states.attach(self.partition, schema, memory)
        self._tell_all(Attach(schema, handle))
        self.attachment = Attach(schema, handle)
        self.supervisor.forget_start_up_failures()

    def leave_subworkers(self) -> None:
        """Have the real workers count as the workers again, once their subworkers have ended."""
        assert self.subworkers is not None
        self.partition.release_table()
        self.backend, self.handles = self.subworkers.inner, self.subworkers.leave()
        self.partition, self.subworkers = self.real_partition, None

    def start_worker(self, index: int) -> WorkerHandle:
        spec = replace(self._specs[index], config=self.config)
        handle = WorkerHandle(self.backend.start(index, spec), self.replies.read)
        handle.reports_empty_replies = self.config.journal
        return handle

    def future(self, index: int, command: Command) -> Future:
        """Return the future of a command to the whole of one worker."""
        return Future(self.partition.everyone.parts[index], command, self.backend.encode(command))

    def submit(self, futures: list[Future]) -> None:
        """Queue the commands of one call. This is the one place where a call takes effect."""
        handles = self.handles
        for future in futures:
            if handles[future.part.worker].ended:
                self._check_owner()
                self.supervisor.replace_ended(future.part.worker)
        for future in futures:
            handles[future.part.worker].submit(future)
        self.backend.flush()

    def leave_running(self, futures: Sequence[Future]) -> None:
        """Have submitted commands go on, and be recovered, while the caller is away."""
        if self.has_workers:
            is_urgent = False
            for future in futures:
                is_urgent = is_urgent or self.handles[future.part.worker].needs_pool
            self.background.begin(is_urgent)

    def wait(self, futures: list[Future], timeout: float | None = None) -> BaseException | None:
        """Wait until all are done or one has failed, and return the error of the first that has."""
        handles = self.handles
        for future in futures:
            if not future.done:
                handle = handles[future.part.worker]
                if not handle.ended:
                    # A worker with more to do keeps its core from a caller that only yields.
                    handle.collect_one(timeout is None and len(handle.unanswered) == 1)
            if not future.done or future.error:
                break
        else:
            return None
        self.wait_until(
            lambda: all([each.done for each in futures]) or any([each.error for each in futures]),
            timeout,
        )
        return next((future.error for future in futures if future.error), None)

    def wait_until(
        self, satisfied: Callable[[], bool], timeout: float | None, wakeup: Wakeup | None = None
    ) -> None:
        """Collect replies and watch for lost workers until `satisfied()`. Signal handlers run.

        Another thread can have that asked again by setting `wakeup`.
        """
        self._check_owner()
        deadline = math.inf if timeout is None else monotonic() + timeout
        slept = False
        while True:
            progressed = False
            for handle in self._answered(self.subworkers) if self.subworkers else self.handles:
                if handle.unanswered and not handle.ended and handle.collect():
                    progressed = True
            if self.subworkers:
                self.subworkers.flush()  # A reply lets the next command go.
            now = monotonic()
            if now >= self.supervisor.next_inspection or (slept and not progressed):
                self.supervisor.inspect(now)
            if error := self.backend.listener.settings.error:
                raise error
            if satisfied():
                return
            if now >= deadline and slept:
                raise TimeoutError(f"the environments were not ready within {timeout:g} s")
            self.guard.run_handlers()
            if not self.handles:
                raise ClosedEnvironmentError("the pool was closed while this call waited")
            if any(handle.busy for handle in self.handles):
                self.sleep(min(self.supervisor.next_inspection, deadline) - now, wakeup)
            slept = True

    def may_replace(self) -> bool:
        """Return whether this thread may start a worker.

        The background thread may not fork the caller, whose locks the fork would find taken.
        """
        backend = self.subworkers.inner if self.subworkers else self.backend
        if self.background.is_here and isinstance(backend, ProcessBackend):
            return not backend.launcher.forks_caller()
        return True

    def wait_for_writes(self, subset: EnvSubset) -> None:
        """Wait out any abandoned commands that could still write these environments' rows."""
        wanted = set(subset.env_ids)

        def is_idle() -> bool:
            queued = (it for handle in self.handles if handle.busy for it in handle.unanswered)
            return all(wanted.isdisjoint(future.part.env_ids) for future in queued)

        if not is_idle():
            self.wait_until(is_idle, None)

    def being_reset(self) -> set[int]:
        """Return the environments that have a reset queued."""
        queued = (future for handle in self.handles for future in handle.unanswered)
        return {
            it for future in queued if type(future.command) is Reset for it in future.part.env_ids
        }

    def sleep(self, seconds: float, wakeup: Wakeup | None = None) -> None:
        """Sleep until a reply may have come, or for `seconds`."""
        self.backend.flush()
        awaited = ((handle.worker, handle.answered) for handle in self.handles if handle.busy)
        self.backend.wait(awaited, max(seconds, 0), wakeup)

    def _answered(self, subworkers: "SubworkerBackend") -> list[WorkerHandle]:
        """Return the handles that have replies, so that a wait need not ask thousands."""
        while subworkers.problems:
            self.replies.note_sharing_problem(subworkers.problems.pop())
        return [self.handles[index] for index in subworkers.with_replies()]

    def _start(self, factories: list[Payload]) -> None:
        def specs() -> list[WorkerSpec]:
            blocks = self.partition.blocks
            return [WorkerSpec(it, factories[it.start : it.stop], self.config) for it in blocks]

        if self.config.subworkers:
            from stepwell._backends.subworkers.backend import SubworkerBackend

            self.backend = self.subworkers = SubworkerBackend(self.backend, specs())
            self.partition = Partition(len(factories), len(factories))
        self._specs, self.failures.blocks = specs(), self.partition.blocks
        self.supervisor.forget_start_up_failures()
        for index in range(len(self._specs)):
            self.handles.append(self.start_worker(index))

    def _build_apart(self, factories: list[Payload], problem: SharingProblem) -> list[Description]:
        """End the workers, and start one for each environment."""
        log_all(end_workers(self, None))
        try:
            if isinstance(self.backend, ProcessBackend):  # Ray's workers are on other machines.
                check_room(problem, len(factories), available_memory())
            log.warning(_PROCESS_EACH, problem.reason)
            self.backend.split_workers(self.partition.worker_of)
            self.partition = self.real_partition = Partition(len(factories), len(factories))
            self._start(factories)
        except (MemoryError, OSError) as obstacle:
            raise no_room_error(problem, obstacle) from None
        return self._build_all()

    def _build_all(self) -> list[Description]:
        return [each for future in self._tell_all(Build()) for each in future.result]

    def _tell_all(self, command: Command) -> list[Future]:
        futures = [self.future(index, command) for index in range(len(self.handles))]
        self.submit(futures)
        if error := self.wait(futures):
            raise error
        return futures

    def _check_owner(self) -> None:
        if os.getpid() != self.owner and self in _groups_with_processes:
            raise RuntimeError(
                f"this pool belongs to process {self.owner}, and can't be used in a fork of it; "
                "build a pool in the process that steps it"
            )
