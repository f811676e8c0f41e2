"""`stepwell bench`: how fast Stepwell and its peers step one environment on this machine."""

import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from typing import Annotated, Any, TextIO

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from stepwell._bench import (
    ContenderError,
    Schedule,
    measure,
    measure_costs,
    peers,
    stepwell_contender,
    usable_cores,
)
from stepwell._cli.bench_output import BenchRun, print_table, to_json
from stepwell._cli.environments import parse_env_kwargs, resolve
from stepwell._cli.errors import CommandError

MIN_DEFAULT_ENVS = 16


class _Backend(StrEnum):
    LOCAL = "local"
    RAY = "ray"


def _finite(value: float) -> float:
    if not math.isfinite(value):
        raise typer.BadParameter(f"{value} is not a finite number.")
    return value


def bench(
    env_id: Annotated[
        str,
        typer.Argument(
            metavar="ENV_ID",
            help="A registered id, or module:name for an id or else a factory in that module.",
        ),
    ],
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
    env_kwargs: Annotated[
        str, typer.Option(metavar="JSON", help="Keyword arguments for the environment.")
    ] = "{}",
    think_ms: Annotated[
        float,
        typer.Option(
            min=0,
            callback=_finite,
            help="Busy time before each batch, standing in for a policy. The limit pays it too.",
        ),
    ] = 0.0,
    rounds: Annotated[int, typer.Option(min=1, help="Timed turns for each contender.")] = 9,
    time_limit: Annotated[
        float,
        typer.Option(
            min=1, callback=_finite, help="Seconds; slow peers and late rounds are dropped to fit."
        ),
    ] = 40.0,
    with_peers: Annotated[
        bool, typer.Option("--peers/--no-peers", help="Also time the installed peers.")
    ] = True,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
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

    with _reserve_stdout() as stdout:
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
            with _progress_bar() as progress:
                report = measure(workload, contenders, schedule, progress)
        except ContenderError as error:
            raise CommandError(str(error)) from error

        run = BenchRun(env_id, kwargs, num_envs, think_ms, rounds, costs, report)
        if as_json:
            print(to_json(run), file=stdout)
        else:
            print_table(run, stdout)


def _parse_workers(text: str, num_envs: int) -> int | str:
    if text == "auto":
        return text
    if text.isdecimal() and int(text) <= num_envs:
        return int(text)
    raise typer.BadParameter(
        f"{text!r} is neither 'auto' nor a count from 0 to {num_envs}, the number of environments.",
        param_hint="'--workers'",
    )


def _reserve_stdout() -> TextIO:
    """Return standard output, and send all else that is written to it to standard error.

    This works on the descriptor and is never undone, as simulators print from C and at exit.
    """
    sys.stdout.flush()
    reserved = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="replace")
    os.dup2(2, 1)
    return reserved


@contextmanager
def _progress_bar() -> Iterator[Callable[[str, float], None]]:
    console = Console(stderr=True)
    with Progress(
        BarColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        auto_refresh=False,  # A thread that redraws would take CPU from whoever is being timed.
    ) as bar:
        task = bar.add_task("Starting", total=1.0)
        yield lambda activity, fraction: bar.update(
            task, description=activity, completed=fraction, refresh=True
        )
