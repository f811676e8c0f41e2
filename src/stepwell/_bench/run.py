"""One run: build the contenders together, let them take turns and relate them to the limit."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from stepwell._bench.contenders import Contender, limit_contender
from stepwell._bench.faults import Fault
from stepwell._bench.host import CannotRunError, ContenderError, Host
from stepwell._bench.paired import Estimate, median, paired_ratio, turn_order
from stepwell._bench.patience import Patience
from stepwell._bench.workload import Workload

Status = Literal["ok", "cannot run", "failed"]

BUILD_SHARE = 0.65  # Of the time limit. A peer that is not ready by then is left out.
HANG_SECONDS = 5.0


@dataclass(frozen=True)
class Schedule:
    """How many rounds a run has, how long they last, and how it treats failures.

    Rounds are dropped to keep within `time_limit`, but the warm-up and one always run.

    Attributes:
        patience: For the limit and the required contenders. `None` waits for ever.
        waits: Gives the limit a process for each environment.
        flaky: The limit replaces environments that raise. A required contender that crashes or
            hangs, or fails once it is built, gets a result that says so, as a peer does.
    """

    rounds: int = 9
    turn_seconds: float = 0.2
    think_seconds: float = 0.0
    time_limit: float = math.inf
    patience: Patience | None = None
    waits: bool = False
    flaky: bool = False


@dataclass(frozen=True)
class Result:
    """A contender's transitions per second in each round, or in `note` why there are none."""

    name: str
    status: Status
    note: str
    different_code: bool
    rates: tuple[float, ...]
    rate: Estimate | None
    share: Estimate | None
    warnings: tuple[str, ...]
    fault: Fault | None = None
    """What ended a contender that is required, or a peer that had been built."""


@dataclass(frozen=True)
class Report:
    """The limit's result, and the contenders' in the order they were given."""

    limit: Result
    results: tuple[Result, ...]
    limit_processes: int
    rounds: int


class _Entrant:
    """A contender's processes, and what it has scored so far."""

    def __init__(self, contender: Contender, schedule: Schedule) -> None:
        self.contender = contender
        self._schedule = schedule
        self._built = False
        self._fault: Fault | None = None
        self.hosts: list[Host] = []
        self.rates: list[float] = []
        self.status: Status = "ok"
        self._note = ""
        self._warnings: dict[str, None] = {}

    def collect(self, deadline: float, if_late: str, for_reset: float = 0.0) -> float:
        """Return the hosts' summed rate. A peer that fails or misses `deadline` is dropped."""
        try:
            replies = [host.receive(deadline, if_late, for_reset) for host in self.hosts]
        except ContenderError as error:
            required = self.contender.required
            unbuildable = not self._built and error.fault.kind == "raised"
            if required and (unbuildable or not self._schedule.flaky):
                message = f"{self.contender.name} failed: {error}"
                raise ContenderError(message, error.fault) from None
            self._fault = error.fault if required or self._built else None
            self.status = "cannot run" if isinstance(error, CannotRunError) else "failed"
            self._note = str(error)
            for host in self.hosts:
                host.kill()
            return math.nan
        self._built = True
        for reply in replies:
            self._note = reply.note
            self._warnings.update(dict.fromkeys(reply.warnings))
        return sum(reply.rate for reply in replies)

    def take_turn(self, limit: "_Entrant", workload: Workload) -> None:
        schedule, patience = self._schedule, self._schedule.patience
        if self.contender.required or not limit.rates or limit.status != "ok":
            seconds = _own_patience(self.contender, workload, schedule)
        else:
            seconds = _patience(limit, workload, schedule)
        for_reset = patience.reset_timeout - patience.step_timeout if patience else 0.0
        for host in self.hosts:
            host.send(schedule.turn_seconds, schedule.think_seconds)
        self.rates.append(
            self.collect(time.monotonic() + seconds, "hung while stepping", for_reset)
        )

    def result(self, limit: "_Entrant") -> Result:
        rates = self.rates[1:] if self.status == "ok" else []  # The first is the warm-up's.
        return Result(
            name=self.contender.name,
            status=self.status,
            note=self._note,
            different_code=self.contender.different_code,
            rates=tuple(rates),
            rate=median(rates) if rates else None,
            share=paired_ratio(rates, limit.rates[1:]) if rates and limit.status == "ok" else None,
            warnings=tuple(self._warnings),
            fault=self._fault,
        )


def measure(
    workload: Workload,
    contenders: Sequence[Contender],
    schedule: Schedule,
    progress: Callable[[str, float], None] = lambda activity, fraction: None,
    bare: Contender | None = None,
) -> Report:
    """Time the contenders and the limit. `progress` is called only while nothing is being timed.

    `bare` takes the place of the usual limit.

    Raises:
        ContenderError: The limit, or a contender marked as required, failed.
    """
    start = time.monotonic()
    bare = bare or limit_contender(workload.num_envs, waits=schedule.waits, flaky=schedule.flaky)
    entrants = [_Entrant(contender, schedule) for contender in (bare, *contenders)]
    limit, building = entrants[0], math.inf
    if schedule.patience:
        # All are built at once, so each waits for the others' cores.
        instances = workload.num_envs * len(entrants)
        processes = len(bare.builders) * len(entrants)
        building = schedule.patience.for_building(instances, processes)
    with _building(entrants, workload):
        for entrant in entrants:
            progress(f"Building {entrant.contender.name}", 0.0)
            hung, late = time.monotonic() + building, start + BUILD_SHARE * schedule.time_limit
            if entrant.contender.required or hung < late:
                entrant.collect(hung, "hung while being built")
            else:
                entrant.collect(late, "too slow to start for the time limit")

        for round_index in range(schedule.rounds + 1):
            round_start = time.monotonic()
            activity = f"Round {round_index}" if round_index else "Warming up"
            running = [entrant for entrant in entrants if entrant.status == "ok"]
            for turn, entrant in enumerate(turn_order(running, round_index)):
                progress(activity, (round_index + turn / len(running)) / (schedule.rounds + 1))
                entrant.take_turn(limit, workload)
            now = time.monotonic()
            if round_index and now + (now - round_start) > start + schedule.time_limit:
                break
        progress("Closing", 1.0)

    return Report(
        limit=limit.result(limit),
        results=tuple(entrant.result(limit) for entrant in entrants[1:]),
        limit_processes=len(limit.hosts),
        rounds=round_index,
    )


@contextmanager
def _building(entrants: Sequence[_Entrant], workload: Workload) -> Iterator[None]:
    try:
        # Sending can block until the host reads, so get every interpreter starting first.
        for entrant in entrants:
            entrant.hosts.extend(Host() for _ in entrant.contender.builders)
        for entrant in entrants:
            for host, build in zip(entrant.hosts, entrant.contender.builders, strict=True):
                host.send(build, workload)
        yield
    finally:
        Host.close_all(host for entrant in entrants for host in entrant.hosts)


def _patience(limit: _Entrant, workload: Workload, schedule: Schedule) -> float:
    """Return how long a peer's turn may last: several times what a single bare loop would need."""
    serial_step_seconds = workload.num_envs * len(limit.hosts) / limit.rates[-1]
    return HANG_SECONDS + 2 * schedule.turn_seconds + 8 * serial_step_seconds


def _own_patience(contender: Contender, workload: Workload, schedule: Schedule) -> float:
    """Return how long a turn may last, going by the environment's deadlines and not the limit."""
    if schedule.patience is None:
        return math.inf
    turn = 2 * (schedule.turn_seconds + schedule.think_seconds)
    return turn + schedule.patience.for_batch(workload.num_envs, contender.own_deadlines)
