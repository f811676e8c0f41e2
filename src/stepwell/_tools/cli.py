"""The `stepwell` command. Each sub-command has a module of its own."""

import sys
from typing import Any, NoReturn

import typer
from typer.core import TyperGroup

from _stepwell_run import command as running
from stepwell._tools.bench.command import bench
from stepwell._tools.check.command import check
from stepwell._tools.errors import MISUSED, CommandError
from stepwell._tools.replay.command import replay
from stepwell._tools.tune import tune


class _OneLineErrors(TyperGroup):
    """Reports what the user can put right in one plain line, with no traceback or usage box."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except typer.BadParameter as error:
            _fail(error.format_message(), status=MISUSED)
        except CommandError as error:
            if error.where:
                typer.echo(error.where, err=True)
            _fail(str(error), status=error.status)


def _fail(message: str, *, status: int) -> NoReturn:
    typer.echo(f"stepwell: {' '.join(message.splitlines())}", err=True)
    raise typer.Exit(status)


app = typer.Typer(
    cls=_OneLineErrors,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


@app.command(
    help=running.parser().description,
    add_help_option=False,
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
)
def run(context: typer.Context) -> None:
    # The entry point takes this command first, to spare the script our imports.
    running.run(context.args)


for command in (bench, check, tune, replay):
    app.command()(command)


@app.callback()
def _stepwell() -> None:
    """Step many reinforcement-learning environments in parallel."""


def main() -> None:
    # Taken away, since a user's module may parse them when it is imported.
    arguments, sys.argv[1:] = sys.argv[1:], []
    app(arguments, prog_name="stepwell")
