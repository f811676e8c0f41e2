"""Keeps what SB3's monitors and Gymnasium's video recorder have written, when they are rebuilt."""

import inspect
import os
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from enum import Flag, auto
from pathlib import Path
from typing import Any

from gymnasium import logger

from stepwell._protocol.carried import Log
from stepwell._util.whole_files import copy_of, keep_whole

_HEADER_LINES = 2
_patching = threading.RLock()


class Outputs(Flag):
    """The kinds of file that an environment's wrappers write."""

    NONE = 0
    MONITOR = auto()
    VIDEOS = auto()


@contextmanager
def going_on_with(outputs: Outputs) -> Iterator[None]:
    """Make wrappers that are built in this context continue existing files of these kinds."""
    with (
        _monitors_appending() if Outputs.MONITOR in outputs else nullcontext(),
        _videos_expected() if Outputs.VIDEOS in outputs else nullcontext(),
    ):
        yield


@contextmanager
def _videos_expected() -> Iterator[None]:
    """Drop `RecordVideo`'s warning that it will overwrite videos, as its numbers will go on.

    `catch_warnings` would also undo the filters that the factory sets.
    """

    def warn(message: str, *args: Any, **kwargs: Any) -> None:
        if not message.startswith("Overwriting existing videos"):
            original(message, *args, **kwargs)

    with _patching:
        original, logger.warn = logger.warn, warn  # type: ignore[assignment]
        try:
            yield
        finally:
            logger.warn = original


@contextmanager
def _monitors_appending() -> Iterator[None]:
    """Make each `Monitor` that is built meanwhile append to a file that exists.

    Its constructor empties the file, and is called by the user's factory, so there is no later
    moment at which to save the rows.
    """
    from stable_baselines3.common.monitor import Monitor, ResultsWriter

    def appending(*args: Any, **kwargs: Any) -> None:
        call = inspect.signature(original).bind(*args, **kwargs)
        name = call.arguments.get("filename", "")
        # These are the three ways in which SB3 reads the argument.
        path = os.path.join(name, Monitor.EXT) if os.path.isdir(name) else name
        path = path if path.endswith(Monitor.EXT) else f"{path}.{Monitor.EXT}"
        if os.path.isfile(path) and os.path.getsize(path):
            call.arguments["override_existing"] = False
        original(*call.args, **call.kwargs)

    with _patching:
        original = ResultsWriter.__init__
        ResultsWriter.__init__ = appending  # type: ignore[method-assign]
        try:
            yield
        finally:
            ResultsWriter.__init__ = original  # type: ignore[method-assign]


def path_of(monitor: Any) -> str | None:
    """Return the path of the file that a `Monitor` or `VecMonitor` writes, if it writes one."""
    writer = monitor.results_writer
    return str(writer.file_handler.name) if writer else None


def protect(monitor: Any) -> None:
    """Have a monitor's file mended, now and later, if building another monitor empties it."""
    if writer := getattr(monitor, "results_writer", None):
        keep_whole(writer.file_handler, "\n")


def take_over(monitor: Any, is_same_run: bool) -> None:
    """Have a monitor write on after what other instances have written to its file."""
    handle = monitor.results_writer.file_handler
    if (copy := copy_of(handle)) is None:
        handle.seek(0, os.SEEK_END)
        protect(monitor)
    elif is_same_run:
        copy.mend()
    else:
        copy.read_again()


def read_from(path: str, offset: int) -> Log:
    """Return a file's bytes from `offset` on. One that has been removed counts as empty."""
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        file.seek(offset)
        added = bytearray(file.read())
        return Log(offset, offset + len(added), added)
    return Log(offset, offset, bytearray())


def restore_file(monitor: Any, text: bytes) -> bytes | None:
    """Write `text` back to a monitor's file, if a new process has begun that anew.

    The rows of that process are kept after it. Return the rows that the first had written after
    `text`, or `None` if the file has its header and other rows.
    """
    handle = monitor.results_writer.file_handler
    present = bytes(read_from(handle.name, 0).entries)
    if present.startswith(text):
        return present[len(text) :]
    lines = [] if text.startswith(present) else present.splitlines(keepends=True)
    if len(lines) > _HEADER_LINES and text.startswith(lines[0]):
        return None
    handle.seek(0)
    handle.truncate()
    handle.buffer.write(b"".join([text, *lines[_HEADER_LINES:]]))
    handle.flush()
    return b""


def skip_rows(monitor: Any, written: bytes, first_in_any_case: bool = False) -> None:
    """Keep a monitor from writing the rows in `written` again, until it comes to a new one."""
    writer = monitor.results_writer
    waiting = Counter(tuple(line.split(b",")[:2]) for line in written.splitlines())

    def write_row(row: dict[str, Any]) -> None:
        nonlocal first_in_any_case
        key = str(row["r"]).encode(), str(row["l"]).encode()
        if first_in_any_case:
            first_in_any_case = False
        elif waiting[key]:
            waiting[key] -= 1
        else:
            del writer.write_row
            writer.write_row(row)

    if waiting or first_in_any_case:
        writer.write_row = write_row


class _HeldRows:
    """Takes the place of a monitor's `write_row`, which it keeps for later."""

    def __init__(self, write_row: Callable[[Any], None]) -> None:
        self.write_row = write_row
        self.rows: list[Any] = []

    def __call__(self, row: Any) -> None:
        self.rows.append(row)


def hold_rows(monitor: Any) -> None:
    """Keep a monitor from writing, since a replay may end an episode that never happened."""
    monitor.results_writer.write_row = _HeldRows(monitor.results_writer.write_row)


def release_rows(monitor: Any) -> None:
    """Write the rows that were held back, and let the monitor write again."""
    writer = monitor.results_writer
    if writer and isinstance(held := writer.write_row, _HeldRows):
        writer.write_row = held.write_row
        for row in held.rows:
            writer.write_row(row)


def skip_written_videos(recorder: Any) -> None:
    """Raise a `RecordVideo`'s counters past the videos that a lost episode may have left."""
    name = re.compile(rf"{re.escape(recorder.name_prefix)}-(episode|step)-(\d+)\.mp4")
    for path in Path(recorder.video_folder).glob("*.mp4"):
        if found := name.fullmatch(path.name):
            counter = f"{found[1]}_id"
            setattr(recorder, counter, max(getattr(recorder, counter), int(found[2])))
