"""`stepwell bench`: how fast Stepwell and its peers step one environment on this machine."""

import importlib.util
import json
import time
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from stepwell._backends.process.allowance import usable_cores
from stepwell._tools.bench.measure import Report, Schedule, measure
from stepwell._tools.bench.output import WITH_THREADS, BenchRun, draw_chart, print_table, to_json
from stepwell._tools.bench.peers import peers
from stepwell._tools.bench.trace import trace_safely
from stepwell._tools.contenders import MOST_PROCESSES, stepwell_contender
from stepwell._tools.environments import parse_env_kwargs
from stepwell._tools.errors import FAILED, CommandError, FaultError
from stepwell._tools.subject import Subject, first_look
from stepwell._tools.terminal import (
    AsJson,
    EnvKwargs,
    EnvName,
    ResetTimeout,
    StepTimeout,
    ThinkMs,
    finite,
    print_faults,
    progress_bar,
    reserve_stdout,
    writable,
)
from stepwell._tools.timeouts import RESET_TIMEOUT, STEP_TIMEOUT, Timeouts

MIN_DEFAULT_ENVS = 16

_RESTARTS_IN_A_TRACE = 200
"""The most in a row. A trace runs outside the race, whose deadline would otherwise end it."""


class _Backend(StrEnum):
    """The choices of `--backend`."""

    LOCAL = "local"
    RAY = "ray"


def bench(
    env_id: EnvName,
    num_envs: Annotated[
        int | None,
        typer.Option(min=1, help="Environments to step.", show_default="2 per core, at least 16"),
    ] = None,
    workers: Annotated[
        str, typer.Option(metavar="N|auto", help="Stepwell's worker processes; 0 for none.")
    ] = "auto",
    prefetch: Annotated[
        int,
        typer.Option(min=0, metavar="K", help="Also time Stepwell with K spares per environment."),
    ] = 0,
    backend: Annotated[
        _Backend, typer.Option(help="With ray, also time Stepwell on RAY_ADDRESS or a local Ray.")
    ] = _Backend.LOCAL,
    env_kwargs: EnvKwargs = "{}",
    think_ms: ThinkMs = 0.0,
    rounds: Annotated[int, typer.Option(min=1, help="Timed turns for each contender.")] = 9,
    time_limit: Annotated[
        float,
        typer.Option(
            min=1, callback=finite, help="Seconds; slow peers and late rounds are dropped to fit."
        ),
    ] = 40.0,
    with_peers: Annotated[
        bool, typer.Option("--peers/--no-peers", help="Also time the installed peers.")
    ] = True,
    plot: Annotated[
        Path | None,
        typer.Option(metavar="OUT.png", callback=writable, help="Write a chart to this file."),
    ] = None,
    trace: Annotated[
        Path | None,
        typer.Option(metavar="OUT.json", callback=writable, help="Write a timeline for Perfetto."),
    ] = None,
    step_timeout: StepTimeout = STEP_TIMEOUT,
    reset_timeout: ResetTimeout = RESET_TIMEOUT,
    as_json: AsJson = False,
) -> None:
    """Time an environment with Stepwell, with the installed peers and as bare loops."""
    start = time.monotonic()
    num_envs = num_envs or max(MIN_DEFAULT_ENVS, 2 * usable_cores())
    count = _parse_workers(workers, num_envs)
    rows: dict[str, dict[str, Any]] = {"Stepwell": {"workers": count}}
    if prefetch:
        rows[f"Stepwell, {prefetch=}"] = {"workers": count, "prefetch": prefetch}
    if backend is _Backend.RAY:
        _check_ray(count)
        rows["Stepwell on Ray"] = {"workers": count, "backend": "ray"}
    kwargs = parse_env_kwargs(env_kwargs)
    if plot:
        _check_plot(plot)

    with reserve_stdout() as stdout:
        timeouts = Timeouts(step_timeout, reset_timeout)
        environment, subject = first_look(
            env_id, kwargs, num_envs, 1.0 if prefetch else 0.3, timeouts
        )
        costs, most = subject.costs, min(num_envs, MOST_PROCESSES)
        waits = costs.waits and most > usable_cores()
        if waits and count == "auto":
            rows[WITH_THREADS] = {"workers": count, "threads": True}
            rows[f"Stepwell, workers={most}"] = {"workers": most}
        schedule = Schedule(
            rounds=rounds,
            # Spares fill up between turns. A long turn's lead-in uses that head start up.
            turn_seconds=min(max(Schedule.turn_seconds, 20 * prefetch * num_envs * costs.reset), 2),
            think_seconds=think_ms / 1000,
            time_limit=time_limit - (0 if subject.log.faults else time.monotonic() - start),
            waits=waits,
        )
        report = _measure(subject, rows, with_peers, schedule)
        run = BenchRun(env_id, kwargs, num_envs, think_ms, rounds, costs, report, subject.flaky)
        _note_faults(subject, report, len(rows))
        if as_json:
            print(to_json(run, subject.log), file=stdout)
        else:
            print_table(run, stdout)
            print_faults(subject.log, stdout)
    for result in (report.limit, *report.results[: len(rows)]):
        if result.status != "ok":
            raise CommandError(f"{result.name} failed: {result.note}", status=FAILED)
    if plot:
        draw_chart(run, plot)
    if trace:
        options = subject.pool_options(workers=count, prefetch=prefetch)
        if subject.flaky:
            options |= {"max_restarts": _RESTARTS_IN_A_TRACE, "restart_delay": 0}
        with environment.trying():
            timeline = trace_safely(subject.workload, think_ms / 1000, subject.timeouts, **options)
        trace.write_text(json.dumps(timeline))


def _measure(
    subject: Subject, rows: dict[str, dict[str, Any]], with_peers: bool, schedule: Schedule
) -> Report:
    """Time the contenders, and start again with restarts if the environment first fails now."""
    flaky = subject.flaky
    contenders = [
        stepwell_contender(name, **subject.pool_options(**own)) for name, own in rows.items()
    ]
    if with_peers:
        contenders += peers(subject.workload)
    schedule = replace(schedule, timeouts=subject.timeouts, flaky=flaky)
    try:
        with progress_bar() as progress:
            return measure(subject.workload, contenders, schedule, progress)
    except FaultError as error:
        if flaky:
            raise CommandError(str(error), status=FAILED, where=error.fault.where) from error
        subject.note(error.fault)
    return _measure(subject, rows, with_peers, schedule)


def _note_faults(subject: Subject, report: Report, own_rows: int) -> None:
    """Add the faults that ended contenders to the subject's log.

    Peers reword tracebacks, so their faults are added only if there is no other.
    """
    for index, result in enumerate((report.limit, *report.results)):
        if result.fault and (index <= own_rows or not subject.log.faults):
            subject.log.add(result.fault)


def _check_ray(workers: int | str) -> None:
    if importlib.util.find_spec("ray") is None:
        raise CommandError("--backend ray needs Ray. Install it with: pip install ray")
    if workers == 0:
        raise CommandError("--backend ray needs workers, so it can't go with --workers 0.")


def _parse_workers(text: str, num_envs: int) -> int | str:
    if text == "auto":
        return text
    if text.isdecimal() and int(text) <= num_envs:
        return int(text)
    raise typer.BadParameter(
        f"{text!r} is neither 'auto' nor a count from 0 to {num_envs}, the number of environments.",
        param_hint="'--workers'",
    )


def _check_plot(path: Path) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise CommandError("--plot needs matplotlib. Install it with: pip install matplotlib")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise typer.BadParameter("give a .png, .svg or .pdf file.", param_hint="'--plot'")
