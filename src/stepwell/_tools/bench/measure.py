"""Builds the contenders together, times them in turns, and relates their rates to the limit."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from stepwell._tools.contenders import Contender, limit_contender
from stepwell._tools.errors import Fault
from stepwell._tools.paired import Estimate, median, paired_ratio
from stepwell._tools.race import Entrant, Outcome, Race, failure_of
from stepwell._tools.timeouts import Timeouts
from stepwell._tools.workload import Workload

BUILD_SHARE = 0.65  # Of the time limit. A peer that is not ready by then is left out.


@dataclass(frozen=True)
class Schedule:
    """How many rounds a run has, how long they last, and how it treats failures.

    Rounds are dropped to keep within `time_limit`, but the warm-up and one always run.

    Attributes:
        timeouts: For the limit and the required contenders. `None` waits for ever.
        waits: Gives the limit a process for each environment.
        flaky: The limit replaces environments that raise. A required contender that crashes or
            hangs, or fails once it is built, gets a result that says so, as a peer does.
    """

    rounds: int = 9
    turn_seconds: float = 0.2
    think_seconds: float = 0.0
    time_limit: float = math.inf
    timeouts: Timeouts | None = None
    waits: bool = False
    flaky: bool = False


@dataclass(frozen=True)
class Result:
    """A contender's transitions per second in each round, or in `note` why there are none."""

    name: str
    status: Outcome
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
        FaultError: The limit, or a contender marked as required, failed.
    """
    start = time.monotonic()
    bare = bare or limit_contender(workload.num_envs, waits=schedule.waits, flaky=schedule.flaky)
    everyone, building = [bare, *contenders], math.inf
    if schedule.timeouts:
        # All are built at once, so each waits for the others' cores.
        instances = workload.num_envs * len(everyone)
        building = schedule.timeouts.for_building(instances, len(bare.builders) * len(everyone))

    def report(round_index: int, done: float) -> None:
        activity = f"Round {round_index}" if round_index else "Warming up"
        progress(activity, (round_index + done) / (schedule.rounds + 1))

    with Race(schedule.think_seconds, schedule.flaky) as race:
        limit, *others = [race.enter(each, workload, schedule.timeouts) for each in everyone]
        race.limit = limit
        for entrant in race.entrants:
            progress(f"Building {entrant.contender.name}", 0.0)
            left = start + BUILD_SHARE * schedule.time_limit - time.monotonic()
            if entrant.contender.required or building <= left:
                race.await_build(entrant, building)
            else:
                race.await_build(entrant, left, "too slow to start for the time limit")
            if entrant.contender.required and entrant.fault and entrant.fault.kind == "raised":
                raise failure_of(entrant)  # Restarts have not got it built.

        for round_index in range(schedule.rounds + 1):
            round_start = time.monotonic()
            race.run_round(schedule.turn_seconds, partial(report, round_index))
            now = time.monotonic()
            if round_index and now + (now - round_start) > start + schedule.time_limit:
                break
        progress("Closing", 1.0)

    return Report(
        limit=_result(limit, limit),
        results=tuple(_result(entrant, limit) for entrant in others),
        limit_processes=len(limit.processes),
        rounds=round_index,
    )


def _result(entrant: Entrant, limit: Entrant) -> Result:
    rates = entrant.rates[1:] if entrant.status == "ok" else []  # The first is the warm-up's.
    return Result(
        name=entrant.contender.name,
        status=entrant.status,
        note=entrant.note,
        different_code=entrant.contender.different_code,
        rates=tuple(rates),
        rate=median(rates) if rates else None,
        share=paired_ratio(rates, limit.rates[1:]) if rates and limit.status == "ok" else None,
        warnings=tuple(entrant.warnings),
        fault=entrant.fault if entrant.contender.required or entrant.is_built else None,
    )
