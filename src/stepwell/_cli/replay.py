"""`stepwell replay`: runs a failing episode again, in this process."""

import faulthandler
import importlib
import inspect
import operator
import pdb
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from stepwell._bench import one_line
from stepwell._cli.environments import parse_env_kwargs, resolve
from stepwell._cli.errors import CommandError
from stepwell._cli.terminal import EnvKwargs
from stepwell._pool.storage import failure_file
from stepwell._pool.storage.failure_file import FailureFile
from stepwell._schema.table import Schema
from stepwell._shard.global_generators import GlobalGenerators
from stepwell._shard.incident import Incident
from stepwell._shard.instance import Builder, LocalInstance
from stepwell._shard.messages import Loose
from stepwell._shard.rehearsal import Rehearsal
from stepwell._supervisor.deadlines import Stage

_DEFAULT_FPS = 30


def replay(
    file: Annotated[Path, typer.Argument(help="A file from a pool's failure_dir.")],
    env: Annotated[
        str | None,
        typer.Option(metavar="MODULE:FACTORY", help="The environment, if an id is not enough."),
    ] = None,
    env_kwargs: EnvKwargs = "{}",
    debug: Annotated[
        bool, typer.Option("--pdb", help="Debug the exception, or stop before a crash or hang.")
    ] = False,
    video: Annotated[
        Path | None, typer.Option(metavar="OUT.mp4", help="Film the steps before the failing call.")
    ] = None,
) -> None:
    """Run a failing episode again, up to and including the failing call.

    Exits with 1 if it fails again, and with 0 if it does not.
    """
    try:
        stored = failure_file.read(file)
    except (OSError, ValueError) as error:
        raise CommandError(str(error)) from error
    faulthandler.enable()
    typer.echo(f"Recorded: {stored.cause}")
    instance = _build(stored, env, parse_env_kwargs(env_kwargs), renders=video is not None)
    try:
        _run(instance, stored, _Film(instance, video), stops=debug and not stored.raised)
    except (CommandError, typer.Exit):
        raise
    except Exception as error:
        traceback.print_exception(error)
        if debug:
            pdb.post_mortem(error.__traceback__)
        raise typer.Exit(1) from None
    finally:
        with suppress(Exception):
            instance.close()
    typer.echo("The failure did not happen again.")


def _build(
    stored: FailureFile, name: str | None, kwargs: dict[str, Any], renders: bool
) -> LocalInstance:
    if name is None:
        # A colon would name a module to import, and a file must not get code run.
        if stored.recipe is None or ":" in stored.recipe.env_id:
            raise CommandError("The file names no environment id; pass --env module:factory.")
        name, kwargs = stored.recipe.env_id, stored.recipe.kwargs | kwargs
        if stored.recipe.wrappers:
            wrappers = ", ".join(map(str, stored.recipe.wrappers))
            typer.echo(f"Running without its wrappers ({wrappers}); --env can supply them.")
    environment = resolve(name, kwargs)
    make: Callable[[], Any] = environment.make
    if renders and (environment.env_id or "render_mode" in inspect.signature(make).parameters):
        make = partial(make, render_mode="rgb_array")  # type: ignore[call-arg]
    try:
        return Builder(stored.vector_rewards, GlobalGenerators())(0, Loose(make), 0)
    except Exception as error:
        raise CommandError(f"Could not build {name}: {one_line(error)}") from error


def _run(instance: LocalInstance, stored: FailureFile, film: "_Film", stops: bool) -> None:
    incident, own = stored.incident, instance.describe()
    rewards = own.reward_space if stored.vector_rewards or own.multi_agent else None
    rehearsal = Rehearsal(Schema(1, own.observation_space, own.action_space, rewards))
    for setting in incident.episode.settings:
        instance.apply(setting)
    call = _step_through if stops else operator.call
    if incident.episode.digest is None:
        call(partial(rehearsal.run, instance, incident.episode, lambda stage: None))
        return
    same = rehearsal.run(instance, incident.episode, film.shoot)
    film.finish()
    outcome = "as recorded" if same else "but their results differ from those recorded"
    typer.echo(f"Replayed the reset and {len(incident.episode.actions):,} steps, {outcome}.")
    call(partial(_make_failing_call, instance, incident))


def _step_through(function: Callable[[], Any]) -> None:
    if pdb.runcall(function) is None:  # The user has quit.
        raise typer.Exit(1)


def _make_failing_call(instance: LocalInstance, incident: Incident) -> bool:
    for action in incident.actions:
        instance.step(action)
    if incident.resets:
        instance.reset(None, incident.reset_options)
    return True


class _Film:
    """Is finished before the failing call, which may end this process."""

    def __init__(self, instance: LocalInstance, path: Path | None) -> None:
        self._instance = instance
        self._path = path
        self._writer: Any = None

    def shoot(self, stage: Stage) -> None:
        if self._path is None or stage is not Stage.STEP:
            return
        frame = self._instance.call("render", Loose(((), {})))
        if getattr(frame, "ndim", None) != 3:
            raise CommandError('--video needs a factory that sets render_mode="rgb_array".')
        try:
            if self._writer is None:
                self._writer = self._open(self._path)
            self._writer.append_data(frame)
        except (OSError, ValueError) as error:
            raise CommandError(f"Could not write {self._path}: {one_line(error)}") from error

    def finish(self) -> None:
        self.shoot(Stage.STEP)
        if self._writer:
            self._writer.close()
            typer.echo(f"Wrote {self._path}.")

    def _open(self, path: Path) -> Any:
        try:
            importlib.import_module("imageio_ffmpeg")
            imageio = importlib.import_module("imageio.v2")
        except ImportError:
            raise CommandError("--video needs: pip install imageio imageio-ffmpeg") from None
        fps = self._instance.describe().metadata.get("render_fps") or _DEFAULT_FPS
        return imageio.get_writer(path.resolve(), "FFMPEG", fps=fps, macro_block_size=2)
