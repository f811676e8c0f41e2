"""The video of `stepwell replay --video`."""

import importlib
from pathlib import Path
from typing import Any

from stepwell._bench import one_line
from stepwell._bench.guard import mark
from stepwell._cli.errors import CommandError
from stepwell._envs.attributes import call_attribute
from stepwell._envs.instance import LocalInstance
from stepwell._policies.deadlines import Stage
from stepwell._protocol.payloads import ByReference

_DEFAULT_FPS = 30


class Film:
    """Films the steps of a replay. Finish it before the failing call, which may end the process."""

    def __init__(self, instance: LocalInstance, path: Path | None) -> None:
        self._instance = instance
        self._path = path
        self._writer: Any = None

    def shoot(self, stage: Stage) -> None:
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
        """Film the last frame and close the file, and return whether there is a video."""
        self.shoot(Stage.STEP)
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
