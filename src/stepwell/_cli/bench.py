"""`stepwell bench`: how fast Stepwell and its peers step one environment on this machine."""

import importlib.util
import json
import os
import time
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from stepwell._bench import (
    ContenderError,
    Schedule,
    measure,
    measure_costs,
    peers,
    stepwell_contender,
    usable_cores,
)
from stepwell._bench.trace import trace as record_trace
from stepwell._cli.bench_output import BenchRun, print_table, to_json
from stepwell._cli.environments import parse_env_kwargs, resolve
from stepwell._cli.errors import CommandError
from stepwell._cli.terminal import (
    AsJson,
    EnvKwargs,
    EnvName,
    ThinkMs,
    finite,
    progress_bar,
    reserve_stdout,
)

MIN_DEFAULT_ENVS = 16


class _Backend(StrEnum):
    LOCAL = "local"
    RAY = "ray"


def _writable(path: Path | None) -> Path | None:
    """Checked beforehand, so that no run is wasted."""
    if path is not None and (path.is_dir() or not os.access(path.parent, os.W_OK)):
        raise typer.BadParameter(f"{path} is no file in a folder that can be written to.")
    return path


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
        Path | None, typer.Option(metavar="OUT.png", callback=_writable, help="Draw a chart.")
    ] = None,
    trace: Annotated[
        Path | None,
        typer.Option(metavar="OUT.json", callback=_writable, help="Write a timeline for Perfetto."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Time an environment with Stepwell, with the installed peers and as bare loops."""
    start = time.monotonic()
    num_envs = num_envs or max(MIN_DEFAULT_ENVS, 2 * usable_cores())
    options: dict[str, Any] = {"workers": _parse_workers(workers, num_envs)}
    contenders = [stepwell_contender("Stepwell", **options)]
    if prefetch:
        contenders.append(
            stepwell_contender(f"Stepwell, {prefetch=}", prefetch=prefetch, **options)
        )
    if backend is _Backend.RAY:
        contenders.append(stepwell_contender("Stepwell on Ray", backend="ray", **options))
    kwargs = parse_env_kwargs(env_kwargs)
    draw = plot and _plotter(plot)

    with reserve_stdout() as stdout:
        environment = resolve(env_id, kwargs)
        workload = environment.workload(num_envs)
        with environment.trying():
            costs = measure_costs(workload, 1.0 if prefetch else 0.3)
        if with_peers:
            contenders += peers(workload)
        schedule = Schedule(
            rounds=rounds,
            # Spares fill up between turns. A long turn's lead-in uses that head start up.
            turn_seconds=min(max(Schedule.turn_seconds, 20 * prefetch * num_envs * costs.reset), 2),
            think_seconds=think_ms / 1000,
            time_limit=time_limit - (time.monotonic() - start),
        )
        try:
            with progress_bar() as progress:
                report = measure(workload, contenders, schedule, progress)
        except ContenderError as error:
            raise CommandError(str(error)) from error

        run = BenchRun(env_id, kwargs, num_envs, think_ms, rounds, costs, report)
        if as_json:
            print(to_json(run), file=stdout)
        else:
            print_table(run, stdout)
    if plot and draw:
        draw(run, plot)
    if trace:
        with environment.trying():
            timeline = record_trace(workload, think_ms / 1000, prefetch=prefetch, **options)
        trace.write_text(json.dumps(timeline))


def _parse_workers(text: str, num_envs: int) -> int | str:
    if text == "auto":
        return text
    if text.isdecimal() and int(text) <= num_envs:
        return int(text)
    raise typer.BadParameter(
        f"{text!r} is neither 'auto' nor a count from 0 to {num_envs}, the number of environments.",
        param_hint="'--workers'",
    )


def _plotter(path: Path) -> Callable[[BenchRun, Path], None]:
    if importlib.util.find_spec("matplotlib") is None:
        raise CommandError("--plot needs matplotlib. Install it with: pip install matplotlib")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise typer.BadParameter("give a .png, .svg or .pdf file.", param_hint="'--plot'")
    from stepwell._cli.bench_plot import plot

    return plot
