"""Starts one worker process, and watches, signals and ends it for its client."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import suppress

from stepwell._backends.base import Death, Listener
from stepwell._backends.process import process_tree, serve
from stepwell._backends.process.launch import Launcher
from stepwell._backends.process.link import Spin
from stepwell._backends.process.notice_queue import NoticeQueue
from stepwell._protocol.deadlines import Deadlines, Stopwatch
from stepwell._protocol.status import CLOSING, NEXT_REQUEST, SIGNAL, STOP_ROLLOUTS, Activity, Status

_DUMP_PATIENCE = 0.5
_KILL_PATIENCE = 2.0

_NATIVE_CRASH = ". That is a crash in native code"
_HINTS = {
    "SIGKILL": ". The system sends that signal when memory runs out",
    **dict.fromkeys(["SIGSEGV", "SIGBUS", "SIGABRT"], _NATIVE_CRASH),
}
_WINDOWS_ERRORS = 0xC0000000


class WorkerProcess:
    """A `RunningWorker` in a process that this one has started, for the environments of `block`."""

    def __init__(
        self,
        program: serve.Program,
        launcher: Launcher,
        block: range,
        spin: Spin,
        deadlines: Deadlines,
    ) -> None:
        self._launcher = launcher
        self._process, self.link, self._tree_name = launcher.start(program, block, spin)
        self.status = Status(self.link.status_buffer)
        self.pid: int = self._process.pid
        self.window = self.link.window
        self.post = self.link.post
        self.reply = self.link.reply
        self._terminated = False
        self._stopwatch = Stopwatch(deadlines.longest_gap)

    def partial_replies(self, number: int) -> Iterator[bytes]:
        """Return all that the link holds, since a command that leaves any runs alone."""
        return self.link.partial_replies()

    def pass_notices(self, listener: Listener) -> None:
        if not self._terminated:
            for notice in NoticeQueue(self.link.notice_buffer).take():
                if answer := listener(notice):
                    self.link.deposit(answer)

    def death(self) -> Death | None:
        if self._terminated:
            return Death("was ended by the pool")
        code = self._process.exitcode
        if code is None:
            return None
        dump = self.link.stack_dump()
        stack = _own_frames(dump)
        if code >= _WINDOWS_ERRORS:
            how = f"(pid {self.pid}) ended with status {code:#X}"
            return Death(how, code, stack, _NATIVE_CRASH, dump)
        if code >= 0:
            return Death(f"(pid {self.pid}) exited with status {code}", code, stack)
        name = f"signal {-code}"
        with suppress(ValueError):
            name = signal.Signals(-code).name
        how = f"(pid {self.pid}) was killed by {name}"
        return Death(how, code, stack, _HINTS.get(name, ""), dump)

    def current_call(self, awaited: int, now: float) -> tuple[Activity | None, float]:
        activity = self.status.activity()
        return activity, self._stopwatch.look((awaited, activity), now)

    def stack(self) -> str:
        """Have the worker dump its frames, and return them once the dump has stopped growing."""
        if self.death():
            return ""
        already_there = len(self.link.stack_dump())
        self._signal(serve.DUMP_SIGNAL)
        deadline, dump = time.monotonic() + _DUMP_PATIENCE, ""
        while time.monotonic() < deadline:
            time.sleep(0.01)
            earlier, dump = dump, self.link.stack_dump()[already_there:]
            if dump and dump == earlier:
                break
        return _own_frames(dump)

    def end_wait(self, number: int) -> None:
        """Have the worker stop waiting for its subworkers in any command before this one."""
        self.status.words[NEXT_REQUEST] = number
        self.link.end_wait()

    def stop_rollouts(self) -> None:
        self.status.words[STOP_ROLLOUTS] = True

    def interrupt(self) -> None:
        self.status.words[CLOSING] = True
        if not self.death():
            self._signal(signal.SIGINT)

    def kill(self) -> None:
        if not self.death():
            process_tree.kill_descendants(self.pid)
            self._process.kill()
            self._process.join(_KILL_PATIENCE)

    def terminate(self, grace: float) -> None:
        if self._terminated:
            return
        process = self._process
        process.join(grace)
        self.kill()
        if process.exitcode != 0 or not grace or process_tree.has_group(self.pid):
            process_tree.kill_remains({self.pid: self._tree_name})
        self._launcher.forget(self.pid)
        self._terminated = True
        self.link.close()
        self.status = Status(self.link.status_buffer)
        if process.exitcode is not None:
            process.close()

    def _signal(self, number: int) -> None:
        """Send the worker a signal, or on Windows leave its number in the status for it to find."""
        if serve.HAS_SIGNALS:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)
        else:
            self.status.words[SIGNAL] = number


def _own_frames(dump: str) -> str:
    """Return the frames of a `faulthandler` dump that Stepwell's have called, outermost first."""
    frames: list[str] = []
    for line in dump.splitlines():
        if f"{os.sep}stepwell{os.sep}_" in line and frames:
            break
        if line.startswith("  File "):
            frames.append(line)
    return "\n".join(reversed(frames))
