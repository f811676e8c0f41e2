"""`stepwell replay`: runs a failing episode again, and says whether it fails in the same way."""

import faulthandler
import os
import pdb
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from stepwell._pool.storage import failure_file
from stepwell._pool.storage.failure_file import FailureFile
from stepwell._protocol.deadlines import Deadlines, Stage
from stepwell._tools.environments import parse_env_kwargs
from stepwell._tools.errors import (
    FAILED,
    FAILED_OTHERWISE,
    CommandError,
    Fault,
    FaultError,
    fault_of,
)
from stepwell._tools.loop_worker import close_broken, run_in_process
from stepwell._tools.replay.building import Naming
from stepwell._tools.replay.episode import Event, Survived, run_episode
from stepwell._tools.terminal import EnvKwargs, positive, writable
from stepwell._tools.timeouts import RESET_TIMEOUT, STEP_TIMEOUT

_Timeout = Annotated[
    float | None,
    typer.Option(
        callback=positive, help="Seconds after which a step, or a reset, counts as a hang."
    ),
]


def replay(
    file: Annotated[Path, typer.Argument(help="A file from a pool's failure_dir.")],
    env: Annotated[
        str | None,
        typer.Option(
            metavar="MODULE:NAME", help="The factory or id, if the file's id can't build it."
        ),
    ] = None,
    env_kwargs: EnvKwargs = "{}",
    entry_point: Annotated[
        str | None, typer.Option(metavar="MODULE:NAME", help="The entry point of the recorded id.")
    ] = None,
    wrapper: Annotated[
        list[str] | None,
        typer.Option(metavar="MODULE:NAME", help="A wrapper to add; repeat it, innermost first."),
    ] = None,
    cwd: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="The directory to run and import in.")
    ] = None,
    path: Annotated[
        list[Path] | None, typer.Option(metavar="FOLDER", help="A further folder to import from.")
    ] = None,
    step_timeout: _Timeout = None,
    reset_timeout: _Timeout = None,
    debug: Annotated[
        bool, typer.Option("--pdb", help="Debug the exception, or stop before a crash or hang.")
    ] = False,
    video: Annotated[
        Path | None,
        typer.Option(
            metavar="OUT.mp4", callback=writable, help="Film the steps before the failing call."
        ),
    ] = None,
) -> None:
    """Run a failing episode again, up to and including the failing call.

    Exits with 1 if it fails again, with 0 if it does not, with 2 if it could not be run, and with
    3 if it fails in another way. A crash that happens again ends the command with its signal.
    """
    naming = Naming(env, entry_point, wrapper or [], parse_env_kwargs(env_kwargs), bool(video))
    try:
        stored = failure_file.read(file)
    except (OSError, ValueError) as error:
        raise CommandError(str(error)) from error
    video = video and video.absolute()
    _enter(cwd, path or [])
    typer.echo(f"Recorded: {stored.cause}")
    if left_out := ", ".join(naming.left_out(stored)):
        typer.echo(f"Running without its wrappers ({left_out}); --env can supply them.")

    first, last = _deadlines(stored, step_timeout, reset_timeout)
    loop = partial(run_episode, stored, naming, video, last, debug and not stored.raised)
    survived: Survived | None = None
    try:
        for event in _debugged(loop) if debug else run_in_process(loop, first):
            if isinstance(event, Survived):
                survived = event
            elif isinstance(event, str):
                typer.echo(event)
    except FaultError as error:
        if survived is None:  # A failure to close is not what was asked about.
            _judge(error.fault, stored)
    if left_out and survived and not survived.same:
        raise CommandError("It is another episode without its wrappers; pass --env module:factory.")
    typer.echo("The failure did not happen again.")


def _enter(cwd: Path | None, folders: list[Path]) -> None:
    """Add `folders` to the module path, and change to the directory `cwd`."""
    sys.path[:0] = [str(folder.absolute()) for folder in folders]
    if cwd is not None:
        try:
            os.chdir(cwd)
        except OSError as error:
            raise typer.BadParameter(f"{cwd}: {error.strerror}.", param_hint="'--cwd'") from None


def _deadlines(
    stored: FailureFile, step: float | None, reset: float | None
) -> tuple[Deadlines, Deadlines]:
    """Return the deadlines before the failing call, imports included, and those of that call."""
    pool = stored.deadlines
    first = Deadlines(
        step or max(pool.step_timeout or 0, STEP_TIMEOUT),
        reset or max(pool.reset_timeout or 0, RESET_TIMEOUT),
    )
    last = Deadlines(
        step or pool.step_timeout or STEP_TIMEOUT, reset or pool.reset_timeout or RESET_TIMEOUT
    )
    return first, last if _recorded_kind(stored) == "hung" else first


def _debugged(loop: Callable[[], Iterator[Event]]) -> Iterator[Event]:
    """Run the loop in this process, with no deadline, and open the debugger if it raises."""
    faulthandler.enable()
    try:
        yield from loop()
    except (CommandError, typer.Exit, KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:
        fault = fault_of(error)
        typer.echo(str(fault), err=True)
        pdb.post_mortem(error.__traceback__)
        raise FaultError(Fault(fault.kind, fault.summary)) from None
    finally:
        close_broken()


def _judge(fault: Fault, stored: FailureFile) -> NoReturn:
    """Say whether a fault is the recorded failure, and end the command accordingly."""
    typer.echo(str(fault), err=True)
    if not _is_recorded(fault, stored):
        when = " while it was built" if fault.stage is Stage.CONSTRUCTION else ""
        typer.echo(f"The environment {fault.kind}{when}, which is not the recorded failure.")
        raise typer.Exit(FAILED_OTHERWISE)
    typer.echo("The failure happened again.")
    if fault.exitcode is not None and fault.exitcode < 0 and sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # The worker's is the one to keep.
        with suppress(OSError):  # SIGKILL has no handler to remove.
            signal.signal(-fault.exitcode, signal.SIG_DFL)
        signal.raise_signal(-fault.exitcode)
    raise typer.Exit(FAILED)


def _recorded_kind(stored: FailureFile) -> str:
    if stored.raised:
        return "raised"
    return "hung" if stored.cause.startswith("EnvTimeoutError") else "crashed"


def _is_recorded(fault: Fault, stored: FailureFile) -> bool:
    """Return whether a fault is the recorded one, going by its kind and its exception's type.

    Messages are not compared, as they often hold addresses or times.
    """
    if fault.stage is Stage.CONSTRUCTION and stored.reproducer.episode.digest is not None:
        return False
    if fault.kind != "raised":
        return fault.kind == _recorded_kind(stored)
    name = fault.summary.partition(":")[0]
    if stored.cause.startswith("EnvExitError") or not stored.raised:
        return name == "SystemExit" or (stored.raised and name in stored.cause)
    # An exception that could not be rebuilt was recorded inside a RuntimeError.
    return name in stored.cause.split(": ")[:2]
