"""Runs the episode of a failure file for the command, and reports as it goes."""

import pdb
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import typer

from stepwell._adapters.replay import Rerun
from stepwell._bench.guard import mark, watched
from stepwell._cli.environments import mistake
from stepwell._cli.errors import FAILED, CommandError
from stepwell._cli.replay_env import Naming, build
from stepwell._cli.replay_film import Film
from stepwell._policies.deadlines import Deadlines, Stage
from stepwell._pool.storage.failure_file import FailureFile


@dataclass(frozen=True)
class Survived:
    """The failing call has returned. `same` says whether the steps before it were as recorded."""

    same: bool


Event = str | Deadlines | Survived | CommandError
"""A line to print, the deadlines of the failing call, or the outcome."""


def run_episode(
    stored: FailureFile, naming: Naming, video: Path | None, last: Deadlines, stops: bool
) -> Iterator[Event]:
    """Replay a failure file's episode, yielding events, and raise what the environment raises.

    With `stops`, the failing call is made in a debugger.
    """
    remarks: list[str] = []
    make = partial(watched, partial(build, stored, naming, remarks.append), ())
    try:
        rerun = Rerun(stored, make)
    except Exception as error:
        if (advice := mistake(naming.env or "the environment", error)) is None:
            raise
        yield advice
        return
    with closing(rerun):
        yield from remarks
        try:
            yield from _run(rerun, video, last, stops)
        except CommandError as error:
            yield error


def _run(rerun: Rerun, video: Path | None, last: Deadlines, stops: bool) -> Iterator[Event]:
    episode, film = rerun.reproducer.episode, Film(rerun.instance, video)

    def before(stage: Stage) -> None:
        film.shoot(stage)
        mark(stage)

    same = rerun.run_up_to_failure(before)
    if episode.digest is not None:
        if film.finish():
            yield f"Wrote {video}."
        outcome = "as recorded" if same else "but their results differ from those recorded"
        yield f"Replayed the reset and {len(episode.actions):,} steps, {outcome}."
    yield last
    if not stops:
        rerun.make_failing_call(mark)
    elif pdb.runcall(rerun.make_failing_call, mark) is None:  # The user has quit.
        raise typer.Exit(FAILED)
    yield Survived(same)
