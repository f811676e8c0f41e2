"""`stepwell tune`: the options with which one environment steps fastest on this machine."""

import json
import time
from dataclasses import asdict
from typing import Annotated, TextIO

import typer
from rich import box
from rich.table import Table

from stepwell._bench import Costs, Workload, measure_costs, tuning
from stepwell._cli.environments import Environment, parse_env_kwargs, resolve
from stepwell._cli.terminal import (
    AsJson,
    EnvKwargs,
    EnvName,
    ThinkMs,
    finite,
    plain_console,
    progress_bar,
    reserve_stdout,
)


def tune(
    env: EnvName,
    think_ms: ThinkMs = 0.0,
    seconds: Annotated[
        float,
        typer.Option(min=1, callback=finite, help="Time to take; one layout is always tried."),
    ] = 30.0,
    num_envs: Annotated[
        int | None, typer.Option(min=1, help="A batch size that is not to be tuned.")
    ] = None,
    max_envs: Annotated[int, typer.Option(min=1, help="The largest batch to try.")] = 256,
    env_kwargs: EnvKwargs = "{}",
    as_json: AsJson = False,
) -> None:
    """Try workers, batch sizes and prefetch, and print the line of Python to use."""
    start, kwargs = time.monotonic(), parse_env_kwargs(env_kwargs)
    with reserve_stdout() as stdout:
        environment = resolve(env, kwargs)
        workload = environment.workload(1)
        with progress_bar() as progress, environment.trying():
            progress("Timing steps and resets", 0)
            costs = measure_costs(workload, min(seconds / 20, 2))
            layouts = tuning.short_list(costs, [num_envs] if num_envs else tuning.ladder(max_envs))
            left = max(seconds - (time.monotonic() - start), 0.1)
            trials = tuning.race(workload, costs, layouts, left, think_ms / 1000, progress)
        line = _python(environment, workload, trials[0].layout)
        if as_json:
            rows = [{**it.layout._asdict(), "rate": it.rate, "turns": it.turns} for it in trials]
            document = {"env": env, "costs": asdict(costs), "choice": rows[0], "trials": rows}
            print(json.dumps({**document, "python": line}, indent=2), file=stdout)
        else:
            _print(costs, trials, len(layouts) - len(trials), stdout)
            print(f"\n{line}", file=stdout)


def _python(environment: Environment, workload: Workload, layout: tuning.Layout) -> str:
    adapter = "MultiAgentVectorEnv" if workload.multi_agent else "AsyncVectorEnv"
    options = f"workers={layout.workers}" + f", prefetch={layout.prefetch}" * bool(layout.prefetch)
    options += ", vector_rewards=True" * workload.vector_rewards
    return f"envs = stepwell.{adapter}([{environment.source}] * {layout.num_envs}, {options})"


def _print(costs: Costs, trials: list[tuning.Trial], skipped: int, file: TextIO) -> None:
    console = plain_console(file)
    console.print(str(costs))
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in ("Environments", "Workers", "Prefetch", "Steps/s", "Turns"):
        table.add_column(heading, justify="right")
    for trial in trials:
        cells = *map(str, trial.layout), f"{trial.rate:,.0f}", str(trial.turns)
        table.add_row(*cells, style="bold" if trial is trials[0] else "")
    console.print(table)
    if skipped:
        console.print(f"There was no time to build {skipped} more; raise --seconds to try them.")
    if trials[0].layout.prefetch:
        console.print("Spares share no state. `stepwell check` says whether that is safe.")
