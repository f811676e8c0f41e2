"""Runs the episode of a failure file for the command, and reports and records it as it goes."""

import importlib
import pdb
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import typer

from stepwell._pool.storage.failure_file import FailureFile
from stepwell._pool.storage.replay import Rerun
from stepwell._protocol.deadlines import Deadlines, Stage
from stepwell._protocol.payloads import ByReference
from stepwell._tools.environments import advising
from stepwell._tools.errors import FAILED, CommandError, one_line
from stepwell._tools.loop_worker import mark, watched
from stepwell._tools.replay.building import Naming, build
from stepwell._util.attributes import call_attribute
from stepwell._worker.envs.instance import LocalInstance

_DEFAULT_FPS = 30


@dataclass(frozen=True)
class Survived:
    """The failing call has returned. `same` says whether the steps before it were as recorded."""

    same: bool


Event = str | Deadlines | Survived
"""A line to print, the deadlines of the failing call, or the outcome."""


def run_episode(
    stored: FailureFile, naming: Naming, video: Path | None, last: Deadlines, stops: bool
) -> Iterator[Event]:
    """Replay a failure file's episode, yielding events, and raise what the environment raises.

    With `stops`, the failing call is made in a debugger.
    """
    remarks: list[str] = []
    make = partial(watched, partial(build, stored, naming, remarks.append), ())
    with advising(naming.env or "the environment"):
        rerun = Rerun(stored, make)
    with closing(rerun):
        yield from remarks
        yield from _run(rerun, video, last, stops)


def _run(rerun: Rerun, video: Path | None, last: Deadlines, stops: bool) -> Iterator[Event]:
    episode, recorder = rerun.reproducer.episode, _VideoRecorder(rerun.instance, video)

    def before(stage: Stage) -> None:
        recorder.add_frame(stage)
        mark(stage)

    same = rerun.run_up_to_failure(before)
    if episode.digest is not None:
        if recorder.finish():
            yield f"Wrote {video}."
        outcome = "as recorded" if same else "but their results differ from those recorded"
        yield f"Replayed the reset and {len(episode.actions):,} steps, {outcome}."
    yield last
    if not stops:
        rerun.make_failing_call(mark)
    elif pdb.runcall(rerun.make_failing_call, mark) is None:  # The user has quit.
        raise typer.Exit(FAILED)
    yield Survived(same)


class _VideoRecorder:
    """Records a replay's steps. Finish it before the failing call, which may end the process."""

    def __init__(self, instance: LocalInstance, path: Path | None) -> None:
        self._instance = instance
        self._path = path
        self._writer: Any = None

    def add_frame(self, stage: Stage) -> None:
        """Render a frame, if a video is wanted and the next call is a step."""
        if self._path is None or stage is not Stage.STEP:
            return
        mark(Stage.RENDER)
        try:
            frame = self._instance.run(call_attribute, ByReference(("render", (), {})))
        except Exception as error:
            raise CommandError(f"--video could not render a frame: {one_line(error)}") from error
        if getattr(frame, "ndim", None) != 3:
            raise CommandError('--video needs a factory that sets render_mode="rgb_array".')
        try:
            if self._writer is None:
                self._writer = self._open(self._path)
            self._writer.append_data(frame)
        except (OSError, ValueError) as error:
            raise CommandError(f"Could not write {self._path}: {one_line(error)}") from error

    def finish(self) -> bool:
        """Add the last frame and close the file, and return whether there is a video."""
        self.add_frame(Stage.STEP)
        if self._writer:
            self._writer.close()
        return self._writer is not None

    def _open(self, path: Path) -> Any:
        try:
            importlib.import_module("imageio_ffmpeg")
            imageio = importlib.import_module("imageio.v2")
        except ImportError:
            raise CommandError("--video needs: pip install imageio imageio-ffmpeg") from None
        fps = self._instance.describe().metadata.get("render_fps") or _DEFAULT_FPS
        return imageio.get_writer(path.resolve(), "FFMPEG", fps=fps, macro_block_size=2)
