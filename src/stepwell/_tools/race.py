"""Builds contenders in processes of their own, and lets them take turns.

Kept apart, a contender can crash, hang, print or import torch without touching the others.
"""

import math
import os
import signal
import warnings
from collections.abc import Callable, Generator
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple, Self

from threadpoolctl import threadpool_info, threadpool_limits

from stepwell._backends import pickling
from stepwell._backends.process import job_signals, maths_threads, serve
from stepwell._protocol.deadlines import Deadlines
from stepwell._tools.contenders import Contender
from stepwell._tools.errors import CannotRunError, Fault, FaultError
from stepwell._tools.loop_worker import LoopWorker, finish_all
from stepwell._tools.paired import turn_order
from stepwell._tools.timeouts import Timeouts
from stepwell._tools.workload import Workload

Outcome = Literal["ok", "cannot run", "failed"]

HANG_SECONDS = 5.0

_LEAST_WAIT = 0.001  # So that a process is inspected once, and a dead one is not called late.


class _Turn(NamedTuple):
    """One process's answer to a turn, or to being built, which makes no transitions."""

    transitions: int
    seconds: float
    note: str
    warnings: list[str]


class Entrant:
    """A contender's processes, and what it has scored so far.

    Attributes:
        timeouts: `None` waits for ever.
        rates: Transitions a second, in each turn.
        note: What the contender says of itself, or why it has failed.
    """

    def __init__(self, contender: Contender, workload: Workload, timeouts: Timeouts | None) -> None:
        self.contender = contender
        self.workload = workload
        self.timeouts = timeouts
        self.processes: list[LoopWorker] = []
        self.is_built = False
        self.status: Outcome = "ok"
        self.fault: Fault | None = None
        self.note = ""
        self.warnings: dict[str, None] = {}
        self.rates: list[float] = []
        self._transitions = self._seconds = 0.0

    @property
    def overall_rate(self) -> float:
        """Total steps over total seconds, so that the few turns with a slow reset count in full."""
        return self._transitions / self._seconds * len(self.processes)

    def start(self) -> None:
        set_up = partial(_undo_worker_set_up, maths_threads.defaults(os.environ), threadpool_info())
        for build in self.contender.builders:
            job = pickling.Pickled.of(partial(build, self.workload))
            process = LoopWorker(partial(_turns, set_up, self.contender.prepare, job), Deadlines())
            self.processes.append(process)
            process.ask()

    def take_turn(self, seconds: float, think_seconds: float, allowed: float) -> None:
        timeouts = self.timeouts
        for process in self.processes:
            process.ask((seconds, think_seconds))
        for_reset = timeouts.reset_timeout - timeouts.step_timeout if timeouts else 0.0
        if turns := self.collect(allowed, "hung while stepping", for_reset):
            self.rates.append(sum(turn.transitions / turn.seconds for turn in turns))
            self._transitions += sum(turn.transitions for turn in turns)
            self._seconds += sum(turn.seconds for turn in turns)

    def collect(self, seconds: float, if_late: str, for_reset: float = 0.0) -> list[_Turn]:
        """Return each process's answer or, if one fails or is late, kill them all and return none.

        A process that is found in a reset after `seconds` gets `for_reset` seconds more.
        """
        try:
            turns = [_receive(each, seconds, if_late, for_reset) for each in self.processes]
        except CannotRunError as error:
            self._fail("cannot run", str(error), Fault("raised", str(error)))
            return []
        except FaultError as error:
            self._fail("failed", str(error), error.fault)
            return []
        self.is_built, self.note = True, turns[-1].note
        self.warnings |= dict.fromkeys(each for turn in turns for each in turn.warnings)
        return turns

    def _fail(self, status: Outcome, note: str, fault: Fault) -> None:
        self.status, self.note, self.fault = status, note, fault
        for process in self.processes:
            process.close()


class Race:
    """Lets entrants take turns, one at a time, and closes them at the end of its `with`.

    An entrant that fails is dropped. If it is required, that raises a `FaultError`, unless the
    environment is known to be `flaky`.

    Attributes:
        running: The entrants that get a turn in the next round.
        limit: The entrant by whose rate those that are not required are taken to hang.
        closing_faults: What the entrants raised when they were closed.
    """

    def __init__(self, think_seconds: float, flaky: bool) -> None:
        self.entrants: list[Entrant] = []
        self.running: list[Entrant] = []
        self.limit: Entrant | None = None
        self.closing_faults: list[Fault] = []
        self._think_seconds = think_seconds
        self._flaky = flaky
        self._rounds = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        alive = [entrant for entrant in self.entrants if entrant.status == "ok"]
        self.closing_faults = finish_all([it for entrant in alive for it in entrant.processes])

    def enter(self, contender: Contender, workload: Workload, timeouts: Timeouts | None) -> Entrant:
        """Begin to build a contender. It runs once it has been given to `await_build`."""
        entrant = Entrant(contender, workload, timeouts)
        self.entrants.append(entrant)
        entrant.start()
        return entrant

    def await_build(
        self, entrant: Entrant, seconds: float, if_late: str = "hung while being built"
    ) -> None:
        self.running.append(entrant)
        entrant.collect(seconds, if_late)
        self._drop_if_failed(entrant)

    def run_round(self, seconds: float, progress: Callable[[float], object]) -> None:
        """Give each running entrant a turn. Before each, `progress` gets the share that is done."""
        order = turn_order(self.running, self._rounds)
        self._rounds += 1
        for done, entrant in enumerate(order):
            progress(done / len(order))
            entrant.take_turn(seconds, self._think_seconds, self._allowed(entrant, seconds))
            self._drop_if_failed(entrant)

    def _drop_if_failed(self, entrant: Entrant) -> None:
        if entrant.fault:
            self.running.remove(entrant)
            if entrant.contender.required and not self._flaky:
                raise failure_of(entrant)

    def _allowed(self, entrant: Entrant, seconds: float) -> float:
        """Return how long a turn of `seconds` may last."""
        contender, num_envs, limit = entrant.contender, entrant.workload.num_envs, self.limit
        if not contender.required and limit and limit.rates and limit.status == "ok":
            serial_step_seconds = num_envs * len(limit.processes) / limit.rates[-1]
            return HANG_SECONDS + 2 * seconds + 8 * serial_step_seconds
        if entrant.timeouts is None:
            return math.inf
        batch = entrant.timeouts.for_batch(num_envs, contender.own_deadlines)
        return 2 * (seconds + self._think_seconds) + batch


def failure_of(entrant: Entrant) -> FaultError:
    """Return the error with which an entrant that has failed ends a race."""
    assert entrant.fault is not None
    return FaultError(entrant.fault, f"{entrant.contender.name} failed: {entrant.note}")


def _receive(worker: LoopWorker, seconds: float, if_late: str, for_reset: float) -> _Turn:
    """Return a process's answer, or raise `FaultError` if it fails or takes over `seconds`.

    A timed loop marks none of its calls, since that would slow it. So the whole turn is timed here,
    and only the stack shows whether a late process is in a reset.
    """
    if not worker.has_answered(max(seconds, _LEAST_WAIT)):
        stack = worker.process.stack()
        if for_reset > 0 and " in reset" in stack:
            return _receive(worker, for_reset, if_late, 0.0)
        where = stack and f"It was stuck at (most recent call last):\n{stack}"
        raise FaultError(Fault("hung", f"a process {if_late}", where), if_late)
    try:
        answer: _Turn = worker.answer()[0]
    except FaultError as error:
        fault = replace(error.fault, stage=None)
        if worker.loss:
            fault = replace(fault, summary=f"its process died with exit code {fault.exitcode}")
        raise FaultError(fault) from None
    return answer


def _turns(
    set_up: Callable[[], None], prepare: Callable[[], None] | None, build: pickling.Pickled
) -> Generator[_Turn, tuple[float, float], None]:
    """Build a stepper, and take a turn for each `(seconds, think_seconds)` that is sent."""
    set_up()  # Before unpickling imports libraries, which read their number of threads once.
    if prepare:
        prepare()
    with warnings.catch_warnings(record=True) as caught:
        stepper, timed = build.open()(), (0, 0.0)
        while True:
            turn = _Turn(*timed, stepper.note, [str(each.message) for each in caught])
            caught.clear()
            try:
                request = yield turn
            except GeneratorExit:
                break
            timed = stepper.take_turn(*request)
        stepper.close()


def _undo_worker_set_up(limits: dict[str, str], pools: list[dict[str, Any]]) -> None:
    """Give this worker process the threads and signal handlers of a user's program, and silence it.

    A worker's maths libraries have one thread, which would change a peer's rate, and a pool's step
    costs more for each signal that has a handler.
    """
    for name in limits:
        del os.environ[name]
    threadpool_limits(pools)
    for number in set(job_signals.SIGNALS) - {serve.DUMP_SIGNAL}:
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with open(os.devnull, "wb") as devnull:
        os.dup2(devnull.fileno(), 1)
        os.dup2(devnull.fileno(), 2)
