"""One run: build the contenders together, let them take turns and relate them to the limit."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from stepwell._bench.contenders import Contender, limit_contender
from stepwell._bench.host import CannotRunError, ContenderError, Host
from stepwell._bench.paired import Estimate, median, paired_ratio, turn_order
from stepwell._bench.workload import Workload

Status = Literal["ok", "cannot run", "failed"]

BUILD_SHARE = 0.65  # Of the time limit. A peer that is not ready by then is left out.
HANG_SECONDS = 5.0


@dataclass(frozen=True)
class Schedule:
    """Rounds are dropped to keep within `time_limit`, but the warm-up and one always run."""

    rounds: int = 9
    turn_seconds: float = 0.2
    think_seconds: float = 0.0
    time_limit: float = math.inf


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


@dataclass(frozen=True)
class Report:
    """The limit's result, and the contenders' in the order they were given."""

    limit: Result
    results: tuple[Result, ...]
    limit_processes: int
    rounds: int


class _Entrant:
    """A contender's processes, and what it has scored so far."""

    def __init__(self, contender: Contender) -> None:
        self.contender = contender
        self.hosts: list[Host] = []
        self.rates: list[float] = []
        self.status: Status = "ok"
        self._note = ""
        self._warnings: dict[str, None] = {}

    def collect(self, deadline: float, if_late: str) -> float:
        """The summed rate of the hosts. A peer that fails or misses `deadline` is retired."""
        if self.contender.required:
            deadline = math.inf
        try:
            replies = [host.receive(deadline, if_late) for host in self.hosts]
        except ContenderError as error:
            if self.contender.required:
                raise ContenderError(f"{self.contender.name} failed: {error}") from None
            self.status = "cannot run" if isinstance(error, CannotRunError) else "failed"
            self._note = str(error)
            for host in self.hosts:
                host.kill()
            return math.nan
        for reply in replies:
            self._note = reply.note
            self._warnings.update(dict.fromkeys(reply.warnings))
        return sum(reply.rate for reply in replies)

    def take_turn(self, schedule: Schedule, patience: float) -> None:
        for host in self.hosts:
            host.send(schedule.turn_seconds, schedule.think_seconds)
        self.rates.append(self.collect(time.monotonic() + patience, "hung while stepping"))

    def result(self, limit: "_Entrant") -> Result:
        rates = self.rates[1:] if self.status == "ok" else []  # The first is the warm-up's.
        return Result(
            name=self.contender.name,
            status=self.status,
            note=self._note,
            different_code=self.contender.different_code,
            rates=tuple(rates),
            rate=median(rates) if rates else None,
            share=paired_ratio(rates, limit.rates[1:]) if rates else None,
            warnings=tuple(self._warnings),
        )


def measure(
    workload: Workload,
    contenders: Sequence[Contender],
    schedule: Schedule,
    progress: Callable[[str, float], None] = lambda activity, fraction: None,
) -> Report:
    """Time the contenders and the limit. `progress` is called only while nothing is being timed.

    Raises:
        ContenderError: The limit, or a contender marked as required, failed.
    """
    start = time.monotonic()
    limit = _Entrant(limit_contender(workload.num_envs))
    entrants = [limit, *map(_Entrant, contenders)]
    with _building(entrants, workload):
        for entrant in entrants:
            progress(f"Building {entrant.contender.name}", 0.0)
            entrant.collect(
                start + BUILD_SHARE * schedule.time_limit, "too slow to start for the time limit"
            )

        for round_index in range(schedule.rounds + 1):
            round_start = time.monotonic()
            activity = f"Round {round_index}" if round_index else "Warming up"
            running = [entrant for entrant in entrants if entrant.status == "ok"]
            for turn, entrant in enumerate(turn_order(running, round_index)):
                progress(activity, (round_index + turn / len(running)) / (schedule.rounds + 1))
                entrant.take_turn(schedule, _patience(limit, workload, schedule))
            now = time.monotonic()
            if round_index and now + (now - round_start) > start + schedule.time_limit:
                break
        progress("Closing", 1.0)

    return Report(
        limit=limit.result(limit),
        results=tuple(entrant.result(limit) for entrant in entrants[1:]),
        limit_processes=len(limit.hosts),
        rounds=len(limit.rates) - 1,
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
    """How long a peer's turn may last: several times what a single bare loop would need."""
    if not limit.rates:
        return math.inf
    serial_step_seconds = workload.num_envs * len(limit.hosts) / limit.rates[-1]
    return HANG_SECONDS + 2 * schedule.turn_seconds + 8 * serial_step_seconds
