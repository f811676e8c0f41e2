"""Finds the environment that a command works on, and runs it once to see how it behaves."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from stepwell._protocol.deadlines import Stage
from stepwell._tools.contenders import RESTARTING
from stepwell._tools.costs import Costs, costs_so_far
from stepwell._tools.environments import Environment, advising, import_from_here, resolve, unusable
from stepwell._tools.errors import Fault, FaultError, FaultLog
from stepwell._tools.loop_worker import run_in_process, watched
from stepwell._tools.timeouts import Timeouts
from stepwell._tools.workload import Workload

_TRIES = 5
_MOST_HANGS = 2


@dataclass
class Subject:
    """An environment under test. Each fault that is noted changes how later runs treat it."""

    workload: Workload
    costs: Costs
    timeouts: Timeouts
    log: FaultLog

    @property
    def flaky(self) -> bool:
        return bool(self.log.lost_episodes)

    def pool_options(self, **own: Any) -> dict[str, Any]:
        """Return these options, with deadlines and, for a flaky environment, restarts."""
        return own | self.timeouts.pool_options(own["workers"]) | (RESTARTING if self.flaky else {})

    def note(self, fault: Fault) -> None:
        self.log.add(fault)
        self.adapt(fault)

    def adapt(self, fault: Fault) -> None:
        """Make later runs wait less after a hang, and skip a `close` that has failed."""
        self.timeouts = self.timeouts.after(fault)
        if fault.stage is Stage.CLOSE:
            self.workload = self.workload.wrapped(without_close)


def without_close(make_env: Callable[[], Any]) -> Any:
    """Build an environment whose `close` does nothing. The end of its process frees it."""
    env = make_env()
    with suppress(AttributeError):
        env.close = lambda: None
    return env


def first_look(
    name: str, kwargs: dict[str, Any], num_envs: int, seconds: float, timeouts: Timeouts
) -> tuple[Environment, Subject]:
    """Find an environment, learn its spaces, and time it for `seconds` or until it fails.

    Raises:
        CommandError: There is no such environment, or it fails each time before its first step.
    """
    if ":" in name:
        import_from_here()
    log, hangs, closes = FaultLog(), 0, True
    workload: Workload | None = None
    costs: Costs | None = None
    for tries_left in reversed(range(_TRIES)):
        start = time.monotonic()
        look = partial(_look, name, kwargs, num_envs, seconds, workload, closes)
        try:
            for found in run_in_process(look, timeouts.deadlines):
                if isinstance(found, Workload):
                    workload = found
                    timeouts = replace(timeouts, start_up=time.monotonic() - start)
                else:
                    costs = found
        except FaultError as error:
            log.add(error.fault)
            closes &= error.fault.stage is not Stage.CLOSE
            hangs += error.fault.kind == "hung"
            if costs is None and (hangs == _MOST_HANGS or not tries_left):
                raise unusable(name, error.fault) from error
            if costs is None and error.fault.stage is Stage.STEP:
                timeouts = timeouts.after(error.fault)
        if workload and costs:
            break
    assert workload is not None
    assert costs is not None
    environment = resolve(name, kwargs)
    timeouts = replace(
        timeouts, step=costs.step, reset=costs.reset, construction=costs.construction
    )
    subject = Subject(replace(workload, make_env=environment.make), costs, timeouts, log)
    for fault in log.faults:
        subject.adapt(fault)
    return environment, subject


def _look(
    name: str,
    kwargs: dict[str, Any],
    num_envs: int,
    seconds: float,
    workload: Workload | None,
    closes: bool,
) -> Iterator[Workload | Costs]:
    with advising(name):
        environment = resolve(name, kwargs)
        make = environment.make if closes else partial(without_close, environment.make)
        if workload is None:
            workload = Workload.probe(
                partial(watched, make), num_envs, env_id=environment.env_id, env_kwargs=kwargs
            )
            yield workload
    # The timed calls are marked from outside, so that they pay nothing for it.
    yield from costs_so_far(replace(workload, make_env=partial(watched, make, ())), seconds)
