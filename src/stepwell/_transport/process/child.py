"""The client's handle on one child process."""

import errno
import multiprocessing
import os
import pickle
import signal
import sys
import time
import uuid
import weakref
from contextlib import ExitStack, suppress

from stepwell._shard.progress import CLOSING, Activity, Progress
from stepwell._supervisor.deadlines import Stopwatch
from stepwell._transport import pickling
from stepwell._transport.base import Death
from stepwell._transport.process import family, serve
from stepwell._transport.process.launch import launch
from stepwell._transport.process.link import ClientEnd, Medium, Spin

_DUMP_PATIENCE = 0.5
_KILL_PATIENCE = 2.0

_HINTS = {
    "SIGKILL": ". The system sends that signal when memory runs out",
    **dict.fromkeys(["SIGSEGV", "SIGBUS", "SIGABRT"], ". That is a crash in native code"),
}

_links: weakref.WeakSet[ClientEnd] = weakref.WeakSet()


def _drop_links() -> None:
    """A fork that kept these open would hide the client's death from its children."""
    for link in list(_links):
        link.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_links)


def new_medium() -> Medium:
    if sys.platform == "linux":
        from stepwell._transport.process.ring import RingMedium

        return RingMedium()
    from stepwell._transport.process.pipe import PipeMedium

    return PipeMedium()


class Child:
    def __init__(
        self, service: serve.Service, medium: Medium, context: str | None, spin: Spin
    ) -> None:
        self._family_name = uuid.uuid4().hex
        inherited = service if context == "fork" else None
        parcel = None if inherited else pickling.Pickled(pickling.for_worker(service))
        boot = pickle.dumps(serve.Boot(self._family_name, parcel))
        try:
            with ExitStack() as undo:
                near, far = multiprocessing.Pipe()
                undo.callback(near.close)
                with far:
                    self.link = link = medium.connect(near, boot, spin)
                    undo.callback(link.close)
                    _links.add(link)
                    self.progress = Progress(link.progress_buffer)
                    self.progress.clear()
                    self._process = launch(context, far, inherited)
                undo.pop_all()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                advice = "each worker needs three; use fewer workers, or raise `ulimit -n`"
                raise OSError(error.errno, f"Too few file descriptors: {advice}") from None
            raise
        self.pid: int = self._process.pid
        self.window = link.window
        self.post = link.post
        self.reply = link.reply
        self._dismissed = False
        self._stopwatch = Stopwatch()

    def death(self) -> Death | None:
        if self._dismissed:
            return Death("was ended by the pool")
        code = self._process.exitcode
        if code is None:
            return None
        stack = _own_frames(self.link.stack_dump())
        if code >= 0:
            return Death(f"(pid {self.pid}) exited with status {code}", code, stack)
        name = f"signal {-code}"
        with suppress(ValueError):
            name = signal.Signals(-code).name
        return Death(f"(pid {self.pid}) was killed by {name}", code, stack, _HINTS.get(name, ""))

    def current_call(self, awaited: int, now: float) -> tuple[Activity | None, float]:
        activity = self.progress.activity()
        return activity, self._stopwatch.look((awaited, activity), now)

    def stack(self) -> str:
        if serve.DUMP_SIGNAL is None or self.death():
            return ""
        already_there = len(self.link.stack_dump())
        os.kill(self.pid, serve.DUMP_SIGNAL)
        deadline, dump = time.monotonic() + _DUMP_PATIENCE, ""
        while time.monotonic() < deadline:
            time.sleep(0.01)
            earlier, dump = dump, self.link.stack_dump()[already_there:]
            if dump and dump == earlier:
                break
        return _own_frames(dump)

    def interrupt(self) -> None:
        self.progress.words[CLOSING] = True
        if not self.death():
            os.kill(self.pid, signal.SIGINT)

    def halt(self) -> None:
        if not self.death():
            family.kill_descendants(self.pid)
            self._process.kill()
            self._process.join(_KILL_PATIENCE)

    def dismiss(self, grace: float) -> None:
        if self._dismissed:
            return
        process = self._process
        process.join(grace)
        self.halt()
        family.kill_group(self.pid)
        if process.exitcode != 0 or not grace:
            family.kill_orphans(self._family_name)
        self._dismissed = True
        self.link.close()
        self.progress = Progress(self.link.progress_buffer)
        if process.exitcode is not None:
            process.close()


def _own_frames(dump: str) -> str:
    """The frames of `faulthandler`'s dump that lie above Stepwell's, outermost first."""
    frames: list[str] = []
    for line in dump.splitlines():
        if f"{os.sep}stepwell{os.sep}_" in line and frames:
            break
        if line.startswith("  File "):
            frames.append(line)
    return "\n".join(reversed(frames))
