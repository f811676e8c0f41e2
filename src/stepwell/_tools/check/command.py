"""`stepwell check`: whether an environment gives the same numbers in parallel."""

import json
from dataclasses import asdict
from typing import Annotated, TextIO

import typer
from rich.table import Table
from rich.text import Text

from stepwell._tools.check.findings import CHECKS, Finding, examine
from stepwell._tools.environments import parse_env_kwargs
from stepwell._tools.errors import FAILED
from stepwell._tools.subject import first_look
from stepwell._tools.terminal import (
    AsJson,
    EnvKwargs,
    EnvName,
    ResetTimeout,
    StepTimeout,
    plain_console,
    print_faults,
    progress_bar,
    reserve_stdout,
)
from stepwell._tools.timeouts import RESET_TIMEOUT, STEP_TIMEOUT, Timeouts

_COLOURS = {"ok": "green", "failed": "bold red", "note": "yellow", "unknown": "dim"}


def check(
    env: EnvName,
    steps: Annotated[int, typer.Option(min=4, help="Steps of each environment in each run.")] = 200,
    num_envs: Annotated[int, typer.Option(min=2, help="Environments in a batch.")] = 4,
    env_kwargs: EnvKwargs = "{}",
    step_timeout: StepTimeout = STEP_TIMEOUT,
    reset_timeout: ResetTimeout = RESET_TIMEOUT,
    as_json: AsJson = False,
) -> None:
    """Run an environment through Stepwell beside SyncVectorEnv, and look for faults in it.

    Exits with 1 if values differ, observations leave their space, seeding does not repeat,
    instances share state, or the environment raises, crashes or hangs.
    """
    kwargs, findings = parse_env_kwargs(env_kwargs), []
    with reserve_stdout() as stdout:
        timeouts = Timeouts(step_timeout, reset_timeout)
        environment, subject = first_look(env, kwargs, num_envs, 0, timeouts)
        with progress_bar() as progress, environment.trying():
            pending = examine(subject, steps)
            for done, name in enumerate(CHECKS):
                progress(f"Checking {name}", done / len(CHECKS))
                findings.append(next(pending))
            findings += pending
        passed = all(finding.status != "failed" for finding in findings)
        if as_json:
            document = {"env": env, "passed": passed, "findings": list(map(asdict, findings))}
            print(
                json.dumps({**document, "failures": subject.log.as_json()}, indent=2), file=stdout
            )
        else:
            _print(findings, stdout)
            print_faults(subject.log, stdout)
    raise typer.Exit(0 if passed else FAILED)


def _print(findings: list[Finding], file: TextIO) -> None:
    table = Table.grid(padding=(0, 2))
    for _ in range(2):
        table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for finding in findings:
        status = Text(finding.status, _COLOURS[finding.status])
        table.add_row(
            finding.check, status, "\n".join(filter(None, [finding.detail, finding.remedy]))
        )
    plain_console(file).print(table)
