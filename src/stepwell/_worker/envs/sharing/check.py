"""Watches a worker's environments up to their first step, and separates them if they share state.

What shows while they are first built is left to the pool, which starts a worker for each. After
that the pool may have work in flight, so this worker stays, and gives each instance a process. It
builds them anew there from untouched modules, and repeats the few calls that they have had.
"""

import secrets
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

import psutil

from stepwell._protocol.config import WorkerSpec
from stepwell._protocol.deadlines import Stage
from stepwell._protocol.payloads import ByReference, Payload
from stepwell._protocol.replies import Event, Failure, SharingProblem
from stepwell._protocol.status import ACTIVITY, Status
from stepwell._worker.envs.builder import Builder, SameInstanceError
from stepwell._worker.envs.carry.files import Outputs
from stepwell._worker.envs.global_generators import GlobalGenerators
from stepwell._worker.envs.instance import Instance
from stepwell._worker.envs.sharing.module_watch import ModuleWatch
from stepwell._worker.envs.sharing.process_wide import ProcessWideCheck
from stepwell._worker.envs.sharing.recorded import FixedFactory, RecordedInstance, fix_entropy

_CALLS_LOOKED_AFTER = 4
"""Two calls may undo each other's change, so the first of each kind are followed by a look."""


class Processes(Protocol):
    """Builds instances in processes of their own, which start as this worker did."""

    def __call__(
        self, env_id: int, factory: Payload, copy: int, goes_on_with: Outputs
    ) -> Instance: ...

    def available_memory(self) -> int: ...

    def close(self) -> None: ...


def problem_of(reason: str) -> SharingProblem:
    """Return the event for a reason, with this process's own memory as what another would need."""
    return SharingProblem(reason, psutil.Process().memory_full_info().uss)


def check_room(problem: SharingProblem, count: int, available: int) -> None:
    """Raise unless there is memory for `count` more processes."""
    if count * problem.nbytes > available:
        needed = f"they need about {count * problem.nbytes / 1e9:.1f} GB more"
        raise MemoryError(f"{needed}, and {available / 1e9:.1f} GB are free")


def no_room_error(problem: SharingProblem, obstacle: Exception) -> RuntimeError:
    """Return the error for environments that need a process each, and can't all get one."""
    return RuntimeError(
        f"each environment needs a process of its own, since they {problem.reason}; but so many "
        f"don't fit: {obstacle}. Use fewer environments, or if sharing a process does them no "
        "harm, say so with workers=n."
    )


class SharingCheck:
    """Builds the instances of a worker that has several, under `workers="auto"`.

    Attributes:
        problem: Why they can't share this process, once that is known.
        is_over: Whether the watching has ended.
    """

    def __init__(
        self,
        spec: WorkerSpec,
        builder: Builder,
        streams: GlobalGenerators,
        processes: Processes,
        status: Status,
    ) -> None:
        self.problem: SharingProblem | None = None
        self.is_over = False
        self._block, self._streams = spec.block, streams
        self._processes, self._status = processes, status
        self._build: Callable[..., Instance] = builder
        builder.on_built = self._note_layers
        inherited = [it.value for it in spec.factories if isinstance(it, ByReference)]
        self._modules, self._simulators = ModuleWatch(inherited), ProcessWideCheck()
        self._instances: list[RecordedInstance] = []
        self._layers: Sequence[Any] = ()
        self._calls: Counter[str] = Counter()
        self._look_is_due = self._policy_has_run = False
        self._events: list[Event] = []
        self._obstacle: Exception | None = None

    def build(self, env_id: int, factory: Payload, copy: int, goes_on_with: Outputs) -> Instance:
        if self.is_over:
            return self._build(env_id, factory, copy, goes_on_with)
        seed = secrets.randbits(64)
        fixed = FixedFactory(factory, seed, partial(self._note_factory, factory))
        try:
            inner = self._build(env_id, fixed, copy, goes_on_with)
        except ValueError as error:
            if not self._is_from_sharing(error):
                raise
            self._separate()
            return self._build(env_id, factory, copy, goes_on_with)
        finally:
            fix_entropy(None, None)
        self._look_after("build")

        def rebuild(build: Processes) -> Instance:
            return build(env_id, FixedFactory(factory, seed), copy, goes_on_with)

        self._instances.append(instance := RecordedInstance(env_id, inner, rebuild, self._watch))
        return instance

    def note_policy(self) -> None:
        """Overlook the changes until the next step, as they are the work of a rollout's policy."""
        self.look()
        self._policy_has_run = True

    def look(self, is_thorough: bool = True) -> None:
        """Look for a problem, if anything has been called since the last thorough look."""
        if self._look_is_due and not (self.problem or self.is_over):
            self._look_is_due = not is_thorough
            reason = self._layers and self._simulators.reason(self._layers)
            if not reason and (name := self._modules.change(is_thorough)):
                reason = f"change {name}, which all in one process would share"
            if reason := reason or self._streams.obstacle():
                self.problem = problem_of(reason)

    def after_command(self) -> list[Event]:
        """Check the results of a command before they are sent. Return what the pool must know."""
        self._conclude(ends=bool(self._calls["step"]))
        events, self._events = self._events, []
        return events

    def _note_factory(self, payload: Payload, factory: Any) -> None:
        self._modules.hold(getattr(payload, "shared", ()))
        if not self._calls["build"]:
            self._modules.follow(factory)
            self._modules.change(True)

    def _note_layers(self, layers: Sequence[Any]) -> None:
        if not self.is_over:
            self._layers = layers
            self._modules.add(layers)
            if not self.problem and (reason := self._simulators.reason(layers)):
                self.problem = problem_of(reason)

    def _watch(self, instance: RecordedInstance, method: str, *arguments: Any) -> Any:
        """Make one call of an instance, and make it again in a process if it shows a problem."""
        is_first = method not in instance.done
        if self.problem or (method == "step" and not is_first):
            self._conclude(ends=True)
            return getattr(instance, method)(*arguments)
        if self._policy_has_run and method == "step":
            self._policy_has_run = False
            self._modules.change(True)
        try:
            result = instance.record(method, arguments)
        except ValueError as error:
            if not self._is_from_sharing(error):
                raise
        else:
            if is_first and method in ("reset", "step"):
                self._look_after(method)
            if not self.problem:
                return result
        return self._watch(instance, method, *instance.take_back())

    def _is_from_sharing(self, error: ValueError) -> bool:
        if isinstance(error, SameInstanceError):
            self.problem = problem_of("are one object, which all in one process would share")
        elif "read-only" in str(error):
            self.problem = problem_of("write to a large array that their factories share")
        return self.problem is not None

    def _look_after(self, kind: str) -> None:
        self._calls[kind] += 1
        self._look_is_due = True
        if self._calls[kind] <= _CALLS_LOOKED_AFTER:
            self.look(is_thorough=self._calls[kind] == 1 and kind != "build")

    def _conclude(self, ends: bool) -> None:
        self.look()
        if self.problem and not self.is_over:
            self._separate()
        elif ends and not self.is_over:
            self._end()
            self._processes.close()

    def _separate(self) -> None:
        """Put an instance that has a process in the place of each, and in the same state."""
        assert self.problem is not None
        if self._obstacle:
            raise no_room_error(self.problem, self._obstacle)
        instances = [it for it in self._instances if not it.is_closed]
        others: list[Instance] = []
        try:
            check_room(self.problem, len(self._block), self._processes.available_memory())
            others.extend(it.rebuild(self._processes) for it in instances)
        except (MemoryError, OSError) as obstacle:
            self._obstacle = obstacle
            for other in others:
                other.close()
            raise no_room_error(self.problem, obstacle) from None
        self._events.append(self.problem._replace(separated=self._block))
        activity = self._status.words[ACTIVITY]
        for instance, other in zip(instances, others, strict=True):
            self._status.begin(instance.env_id - self._block.start, Stage.CLOSE)
            with suppress(Exception):
                instance.inner.close()
            instance.inner = other
        for instance in instances:
            self._status.begin(instance.env_id - self._block.start, Stage.CONSTRUCTION)
            try:
                instance.inner.describe()
                if not instance.repeat():
                    raise RuntimeError(
                        f"each environment needs a process of its own, since they "
                        f"{self.problem.reason}; but this one did not repeat its results there. "
                        "Reset it, or pass workers=len(env_fns) to have one each from the start."
                    )
            except Exception as error:
                error.add_note(
                    "It was being built a second time, in a process of its own. With "
                    "workers=len(env_fns) each is built once."
                )
                self._events.append(Failure(instance.env_id, None, error, streak=1))
        self._status.words[ACTIVITY] = activity
        self._build = self._processes
        self._end()

    def _end(self) -> None:
        for instance in self._instances:
            instance.release()
        self.is_over, self._instances, self._layers = True, [], ()
