"""`stepwell tune`: the options with which one environment steps fastest on this machine."""

import json
import time
from dataclasses import asdict
from typing import Annotated, TextIO

import typer
from rich import box
from rich.table import Table

from stepwell._bench import Costs, tuning
from stepwell._bench.patience import RESET_TIMEOUT, STEP_TIMEOUT, Patience
from stepwell._bench.subject import Subject
from stepwell._cli.environments import Environment, parse_env_kwargs
from stepwell._cli.first_look import first_look
from stepwell._cli.terminal import (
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
    step_timeout: StepTimeout = STEP_TIMEOUT,
    reset_timeout: ResetTimeout = RESET_TIMEOUT,
    as_json: AsJson = False,
) -> None:
    """Try workers, batch sizes, prefetch and threads, and print the line of Python to use."""
    start, kwargs = time.monotonic(), parse_env_kwargs(env_kwargs)
    with reserve_stdout() as stdout:
        patience = Patience(step_timeout, reset_timeout)
        environment, subject = first_look(env, kwargs, 1, min(seconds / 20, 2), patience)
        costs = subject.costs
        with progress_bar() as progress, environment.trying():
            sizes = [num_envs] if num_envs else tuning.ladder(max_envs)
            layouts = tuning.short_list(costs, sizes, subject.workload.is_async)
            left = seconds if subject.log.faults else max(start + seconds - time.monotonic(), 0.1)
            trials = tuning.choose(subject, layouts, left, think_ms / 1000, progress)
        line = _python(environment, subject, trials[0].layout, patience)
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


def _python(
    environment: Environment, subject: Subject, layout: tuning.Layout, patience: Patience
) -> str:
    workload = subject.workload
    adapter = "MultiAgentVectorEnv" if workload.multi_agent else "AsyncVectorEnv"
    options = f"workers={layout.workers}" + f", prefetch={layout.prefetch}" * bool(layout.prefetch)
    options += ", threads=True" * layout.threads
    options += ", vector_rewards=True" * workload.vector_rewards
    options += ', on_failure="restart"' * subject.flaky
    if any(fault.kind == "hung" for fault in subject.log.lost_episodes):
        options += f", step_timeout={patience.step_timeout:g}"
        options += f", reset_timeout={patience.reset_timeout:g}"
    return f"envs = stepwell.{adapter}([{environment.source}] * {layout.num_envs}, {options})"


def _print(
    costs: Costs, trials: list[tuning.Trial], skipped: int, flaky: bool, file: TextIO
) -> None:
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
