"""Makes the runs that the checks compare, and keeps what each gave before any failure."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, TypeVar

from stepwell._bench import Workload
from stepwell._bench.faults import Fault, fault_of
from stepwell._bench.guard import guarded, watched
from stepwell._bench.subject import Subject
from stepwell._check import probes
from stepwell._check.probes import Record
from stepwell._policies.deadlines import Stage

T = TypeVar("T")

_TRIES = 3


@dataclass(frozen=True)
class Run(Generic[T]):
    """An item for each call, up to the `fault` that cut the run short, if one did."""

    items: list[T]
    fault: Fault | None

    @property
    def stepped(self) -> bool:
        """Whether there is more to compare than the first reset."""
        return len(self.items) > 1


def in_fresh_process(
    subject: Subject, steps: int, probe: Callable[[Workload, int], Iterator[T]]
) -> Run[T]:
    def start() -> Iterator[T]:
        workload = replace(subject.workload, make_env=partial(watched, subject.workload.make_env))
        return guarded(partial(probe, workload, steps), subject.patience.deadlines)

    return _collect(subject, start)


def in_stepwell(
    subject: Subject, steps: int, reset_every: int | None = None, **options: Any
) -> Run[Record]:
    def start() -> Iterator[Record]:
        deadlines = subject.patience.pool_options(options.get("workers", "auto"))
        return probes.through_stepwell(subject.workload, steps, reset_every, **options | deadlines)

    return _collect(subject, start)


def _collect(subject: Subject, start: Callable[[], Iterator[T]]) -> Run[T]:
    """Make a run and keep its items, trying again if it fails before its first step."""
    for _ in range(_TRIES):
        items: list[T] = []
        try:
            for item in start():
                items.append(item)
        except Exception as error:
            fault = fault_of(error)
            subject.note(fault)
            run = Run(items, None if fault.stage is Stage.CLOSE else fault)
        else:
            run = Run(items, None)
        if run.stepped:
            break
    return run
