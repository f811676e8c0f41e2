"""Gives the commands their common arguments, a clean standard output and a progress bar."""

import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, TextIO

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from stepwell._tools.errors import FaultLog


def finite(value: float) -> float:
    if not math.isfinite(value):
        raise typer.BadParameter(f"{value} is not a finite number.")
    return value


def positive(value: float | None) -> float | None:
    if value is not None and finite(value) <= 0:
        raise typer.BadParameter(f"{value:g} is not a positive number of seconds.")
    return value


def writable(path: Path | None) -> Path | None:
    """Check that an output file can be written, before a run is wasted on it."""
    if path is not None and (
        path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK)
    ):
        raise typer.BadParameter(f"{path} is no file in a folder that can be written to.")
    return path


EnvName = Annotated[
    str,
    typer.Argument(
        metavar="ENV",
        help="A registered id, or module:name for an id or else a factory in that module.",
    ),
]
EnvKwargs = Annotated[
    str, typer.Option(metavar="JSON", help="Keyword arguments for the environment.")
]
ThinkMs = Annotated[
    float,
    typer.Option(
        min=0, callback=finite, help="Milliseconds of work before each batch, like a policy's."
    ),
]
StepTimeout = Annotated[
    float, typer.Option(callback=positive, help="Seconds after which a step counts as a hang.")
]
ResetTimeout = Annotated[
    float, typer.Option(callback=positive, help="The same for a reset, a construction or a close.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, not text.")]


def plain_console(file: TextIO) -> Console:
    """Return a console without markup, as brackets and colons in the user's text mean nothing."""
    return Console(file=file, markup=False, emoji=False, highlight=False)


def print_faults(log: FaultLog, file: TextIO) -> None:
    """Show where the environment failed. Lines are not wrapped, so that paths stay whole."""
    for fault in log.faults:
        print(f"\nThe environment {fault.kind}:\n{fault}", file=file)


def reserve_stdout() -> TextIO:
    """Return standard output, and send all else that is written to it to standard error.

    This works on the descriptor and is never undone, as simulators print from C and at exit.
    """
    sys.stdout.flush()
    reserved = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="replace")
    os.dup2(2, 1)
    return reserved


@contextmanager
def progress_bar() -> Iterator[Callable[[str, float], None]]:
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
