"""`stepwell tune`: the options with which one environment steps fastest on this machine.

Measured costs give a short list. Its members take turns, and the slower ones are dropped as the
time runs out, so that most of it goes to telling the best apart.
"""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Annotated, NamedTuple, TextIO

import typer
from rich import box
from rich.table import Table

from stepwell._backends.process.allowance import usable_cores
from stepwell._tools.contenders import MOST_PROCESSES, stepwell_contender
from stepwell._tools.costs import THREADS_ARE_ENOUGH, WAITING_CPU_SHARE, Costs
from stepwell._tools.environments import Environment, parse_env_kwargs
from stepwell._tools.errors import FaultError
from stepwell._tools.race import Entrant, Race, failure_of
from stepwell._tools.subject import Subject, first_look
from stepwell._tools.terminal import (
    AsJson,
    EnvKwargs,
    EnvName,
    ResetTimeout,
    StepTimeout,
    ThinkMs,
    finite,
    plain_console,
    print_faults,
    progress_bar,
    reserve_stdout,
)
from stepwell._tools.timeouts import RESET_TIMEOUT, STEP_TIMEOUT, Timeouts

_BUILDING_SHARE = 0.45
_CLOSING_SHARE = 0.05
_STAGES = 3
_TURN_SECONDS = 0.05
_NEAR_ENOUGH = 0.98
"""A smaller batch is preferred if it keeps this much of the best rate."""


class Layout(NamedTuple):
    """One choice of the number of environments, of workers, of spares and of threads."""

    num_envs: int
    workers: int
    prefetch: int = 0
    threads: bool = False


@dataclass(frozen=True)
class Trial:
    """The rate that was measured for a layout, over this many turns."""

    layout: Layout
    rate: float
    """Steps a second."""
    turns: int


def short_list(costs: Costs, sizes: Sequence[int], is_async: bool = False) -> list[Layout]:
    """Return the layouts worth trying, likeliest first, in case there is no time to build all."""
    cores, layouts = usable_cores(), []
    if costs.cpu_share < WAITING_CPU_SHARE:
        # Async environments run side by side without threads.
        layouts += [Layout(size, cores, 0, not is_async) for size in sizes[::-1] if size > cores]
        layouts += [Layout(size, min(size, MOST_PROCESSES)) for size in sizes]
    layouts += [Layout(size, min(size, cores)) for size in sizes]
    if costs.reset_share > 0.15 and costs.reset > 0.001:
        small = [size for size in sizes if 2 * size <= MOST_PROCESSES]
        layouts += [Layout(size, min(size, cores), 1) for size in small]
        layouts += [Layout(size, min(size, cores), 3) for size in small if size < 2 * cores]
        layouts += [Layout(size, size) for size in small]
    # Handing a batch over takes some tens of microseconds, which a short one does not repay.
    layouts += [Layout(size, 0) for size in sizes if cores == 1 or size * costs.step < 3e-4]
    layouts += [Layout(size, 0) for size in sizes if size == 1]
    return list(dict.fromkeys(layouts))


def batch_sizes(most: int) -> list[int]:
    """Return batch sizes to try: the number of cores, times powers of four, up to `most`."""
    sizes = [usable_cores() * 4**power for power in range(10)]
    return [size for size in sizes if size < most] + [most]


def _choose(
    subject: Subject,
    layouts: Sequence[Layout],
    seconds: float,
    think_seconds: float,
    progress: Callable[[str, float], None],
) -> list[Trial]:
    """Race the layouts, and race them again with restarts if the environment fails."""
    if not subject.flaky:
        try:
            return _race(subject, layouts, seconds, think_seconds, progress)
        except FaultError as error:
            subject.note(error.fault)
    if any(fault.kind != "raised" for fault in subject.log.lost_episodes):
        # Without a worker, a crash or a hang would be the trainer's own.
        layouts = list(dict.fromkeys(it._replace(workers=it.workers or 1) for it in layouts))
    return _race(subject, layouts, seconds, think_seconds, progress)


def _race(
    subject: Subject,
    layouts: Sequence[Layout],
    seconds: float,
    think_seconds: float,
    progress: Callable[[str, float], None],
) -> list[Trial]:
    """Time the layouts, and return the chosen one's trial, then the others from the fastest down.

    A layout that fails ends the race. If the environment is known to be flaky it is only left
    out, unless it is the last.
    """
    start, costs = time.monotonic(), subject.costs
    entered: dict[Entrant, Layout] = {}

    def report(activity: str) -> float:
        fraction = (time.monotonic() - start) / seconds
        progress(activity, min(fraction, 1))
        return fraction

    def note_failures(has_more: bool) -> None:
        for entrant in list(entered):
            if entrant.fault:
                if not (race.running or has_more):
                    raise failure_of(entrant)
                subject.note(entrant.fault)
                del entered[entrant]

    with Race(think_seconds, subject.flaky) as race:
        for layout in layouts:
            spent = report(f"Building {layout.num_envs} environments")
            if not entered or spent + _build_seconds(layout, subject) / seconds < _BUILDING_SHARE:
                entered[_build(race, layout, subject)] = layout
                note_failures(has_more=layout != layouts[-1])
        began = report("Racing")
        stage_share = (1 - _CLOSING_SHARE - began) / _STAGES
        for stage in range(1, _STAGES + 1):
            count, end = len(race.running), began + stage * stage_share
            # Spares fill up between turns, and a turn must be long beside that head start.
            spares = max(entered[it].prefetch * entered[it].num_envs for it in race.running)
            length = min(10 * costs.reset * spares, stage_share * seconds / count / 1.2)
            length = max(length, _TURN_SECONDS)
            while not race.running[0].rates or (
                report(f"Racing {len(race.running)} layouts") + length * count / seconds < end
            ):
                race.run_round(length, lambda done: None)
                note_failures(has_more=False)
            race.running.sort(key=lambda entrant: -entrant.overall_rate)
            del race.running[max(3, (len(race.running) + 1) // 2) :]
    for fault in race.closing_faults:
        subject.note(fault)

    trials = {own: Trial(own, it.overall_rate, len(it.rates)) for it, own in entered.items()}
    enough = _NEAR_ENOUGH * race.running[0].overall_rate
    good = [entered[it] for it in race.running if it.overall_rate >= enough]
    best = min(good, key=lambda layout: (layout.prefetch, layout.num_envs))
    lighter = best._replace(workers=usable_cores(), threads=not subject.workload.is_async)
    if best.workers > lighter.workers and lighter in trials:
        is_enough = trials[lighter].rate >= THREADS_ARE_ENOUGH * trials[best].rate
        best = lighter if is_enough else best
    choice = trials.pop(best)
    return [choice, *sorted(trials.values(), key=lambda trial: -trial.rate)]


def _build(race: Race, layout: Layout, subject: Subject) -> Entrant:
    num_envs, workers, prefetch, threads = layout
    options = subject.pool_options(workers=workers, prefetch=prefetch, threads=threads)
    workload, timeouts = subject.workload.resized(num_envs), subject.timeouts
    entrant = race.enter(stepwell_contender(**options), workload, timeouts)
    race.await_build(entrant, timeouts.for_building(num_envs * (prefetch + 1), workers))
    return entrant


def _build_seconds(layout: Layout, subject: Subject) -> float:
    workers, instances = max(layout.workers, 1), layout.num_envs * (layout.prefetch + 1)
    return (0.4 * workers + instances * subject.costs.construction) / min(workers, usable_cores())


def tune(
    env: EnvName,
    think_ms: ThinkMs = 0.0,
    seconds: Annotated[
        float,
        typer.Option(min=1, callback=finite, help="Seconds to spend. One layout is always tried."),
    ] = 30.0,
    num_envs: Annotated[
        int | None, typer.Option(min=1, help="A batch size that is not to be tuned.")
    ] = None,
    max_envs: Annotated[int, typer.Option(min=1, help="The largest batch to try.")] = 256,
    env_kwargs: EnvKwargs = "{}",
    step_timeout: StepTimeout = STEP_TIMEOUT,
    reset_timeout: ResetTimeout = RESET_TIMEOUT,
    as_json: AsJson = False,
) -> None:
    """Try workers, batch sizes, prefetch and threads, and print the line of Python to use."""
    start, kwargs = time.monotonic(), parse_env_kwargs(env_kwargs)
    with reserve_stdout() as stdout:
        timeouts = Timeouts(step_timeout, reset_timeout)
        environment, subject = first_look(env, kwargs, 1, min(seconds / 20, 2), timeouts)
        costs = subject.costs
        with progress_bar() as progress, environment.trying():
            sizes = [num_envs] if num_envs else batch_sizes(max_envs)
            layouts = short_list(costs, sizes, subject.workload.is_async)
            left = seconds if subject.log.faults else max(start + seconds - time.monotonic(), 0.1)
            trials = _choose(subject, layouts, left, think_ms / 1000, progress)
        line = _python(environment, subject, trials[0].layout, timeouts)
        if as_json:
            rows = [{**it.layout._asdict(), "rate": it.rate, "turns": it.turns} for it in trials]
            document = {"env": env, "costs": asdict(costs), "choice": rows[0], "trials": rows}
            document |= {"python": line, "failures": subject.log.as_json()}
            print(json.dumps(document, indent=2), file=stdout)
        else:
            _print(costs, trials, len(layouts) - len(trials), subject.flaky, stdout)
            print_faults(subject.log, stdout)
            if subject.flaky:
                print("\nThe layouts were timed with restarts, and pay for them.", file=stdout)
            print(f"\n{line}", file=stdout)


def _python(environment: Environment, subject: Subject, layout: Layout, timeouts: Timeouts) -> str:
    workload = subject.workload
    adapter = workload.adapter.__name__
    options = f"workers={layout.workers}" + f", prefetch={layout.prefetch}" * bool(layout.prefetch)
    options += ", threads=True" * layout.threads
    options += ", vector_rewards=True" * workload.vector_rewards
    options += ', on_failure="restart"' * subject.flaky
    if any(fault.kind == "hung" for fault in subject.log.lost_episodes):
        options += f", step_timeout={timeouts.step_timeout:g}"
        options += f", reset_timeout={timeouts.reset_timeout:g}"
    return f"envs = stepwell.{adapter}([{environment.source}] * {layout.num_envs}, {options})"


def _print(costs: Costs, trials: list[Trial], skipped: int, flaky: bool, file: TextIO) -> None:
    console = plain_console(file)
    console.print(str(costs))
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in ("Environments", "Workers", "Prefetch", "Threads", "Steps/s", "Turns"):
        table.add_column(heading, justify="right")
    for trial in trials:
        *counts, threads = trial.layout
        cells = (
            *map(str, counts),
            "yes" if threads else "no",
            f"{trial.rate:,.0f}",
            str(trial.turns),
        )
        table.add_row(*cells, style="bold" if trial is trials[0] else "")
    console.print(table)
    if skipped and flaky:
        console.print(f"{skipped} more failed, lacked a worker or had no time; see --seconds.")
    elif skipped:
        console.print(f"There was no time to build {skipped} more; raise --seconds to try them.")
    if trials[0].layout.threads:
        console.print("With threads, instances must be able to run side by side in one process.")
    if trials[0].layout.prefetch:
        console.print("Spares share no state. `stepwell check` says whether that is safe.")
