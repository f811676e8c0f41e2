"""A process that holds one built `Stepper` and runs it on request.

Kept apart, a contender can crash, hang, print or import torch without touching the others.
Between turns it is blocked on its pipe and uses no CPU.
"""

import faulthandler
import multiprocessing
import os
import shutil
import signal
import tempfile
import time
import uuid
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cloudpickle

from stepwell._backends.process import process_tree
from stepwell._backends.process.watchdog import Watchdog
from stepwell._bench.faults import Fault, FaultError, fault_of
from stepwell._bench.stepper import Stepper

POLL_SECONDS = 0.5
CLOSE_SECONDS = 3.0

_DUMP_SECONDS = 0.3
_DUMP_SIGNAL = getattr(signal, "SIGUSR2", None)


class ContenderError(FaultError):
    """A contender raised, died or took too long. The message is one line."""

    def __init__(self, message: str, fault: Fault | None = None) -> None:
        super().__init__(fault or Fault("raised", message))
        self.args = message, fault

    def __str__(self) -> str:
        return str(self.args[0])


class CannotRunError(ContenderError):
    """A contender is not installed, or does not support the workload."""


@dataclass(frozen=True)
class Reply:
    """The answer to a build, whose rate is zero, or to a turn."""

    rate: float
    note: str
    warnings: tuple[str, ...]
    seconds: float = 0.0
    """How long a `"run"` took."""


class Host:
    """The caller's end of a process that builds a `Stepper` and runs its turns.

    The first message is `(builder, workload)`, and later ones are turns. A turn is `(seconds,
    think_seconds)`, followed by `"run"` if it is to have no lead-in.
    """

    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._tree_name = uuid.uuid4().hex
        self._dump = Path(tempfile.mkdtemp(prefix="stepwell-"), "stack")
        self._dump.touch()
        self._watchdog = Watchdog(self._dump.parent)
        self._process = context.Process(target=_serve, args=(far_end, self._tree_name, self._dump))
        self._process.start()
        self._watchdog.watch(self._process.pid or 0, self._tree_name)
        self._killed = False
        far_end.close()

    def send(self, *request: object) -> None:
        with suppress(ConnectionError):  # `receive` reports the death.
            self._pipe.send_bytes(cloudpickle.dumps(request))

    def receive(self, deadline: float, if_late: str, for_reset: float = 0.0) -> Reply:
        """Wait for the answer until `time.monotonic()` passes `deadline`, then say `if_late`.

        A process that is then found in a reset gets `for_reset` seconds more.
        """
        looked = time.monotonic()
        # Forked workers keep their dead parent's pipe open, so ask after the process as well.
        while not self._pipe.poll(min(POLL_SECONDS, max(0.0, deadline - time.monotonic()))):
            if not self._process.is_alive():
                raise self._death()
            earlier, looked = looked, time.monotonic()
            if looked - earlier > 4 * POLL_SECONDS:  # The job was suspended.
                deadline += looked - earlier
            if looked >= deadline:
                stack = self._stack()
                if for_reset <= 0 or " in reset" not in stack:
                    where = stack and f"It was stuck at (most recent call last):\n{stack}"
                    raise ContenderError(if_late, Fault("hung", f"a process {if_late}", where))
                deadline, for_reset = deadline + for_reset, 0.0
        try:
            reply: Reply | ContenderError = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise self._death() from None
        if isinstance(reply, ContenderError):
            raise reply
        return reply

    def _death(self) -> ContenderError:
        self._process.join(CLOSE_SECONDS)
        code, stack = self._process.exitcode, _outermost_first(self._read_dump())
        message = f"its process died with exit code {code}"
        where = stack and f"It was at (most recent call last):\n{stack}"
        return ContenderError(message, Fault("crashed", message, where, exitcode=code))

    def _stack(self) -> str:
        if _DUMP_SIGNAL is None or not (self._process.pid and self._process.is_alive()):
            return ""
        already_there = len(self._read_dump())
        os.kill(self._process.pid, _DUMP_SIGNAL)
        time.sleep(_DUMP_SECONDS)
        return _outermost_first(self._read_dump()[already_there:])

    def _read_dump(self) -> str:
        return self._dump.read_text(errors="replace")

    def kill(self) -> None:
        """End the process and all that it started."""
        if self._killed:
            return
        self._killed, pid = True, self._process.pid
        assert pid is not None
        if self._process.is_alive():
            process_tree.kill_descendants(pid)
            self._process.kill()
        self._process.join()
        process_tree.kill_remains({pid: self._tree_name})
        self._pipe.close()
        self._watchdog.close()
        shutil.rmtree(self._dump.parent, ignore_errors=True)

    @staticmethod
    def close_all(hosts: Iterable["Host"]) -> None:
        """Let the hosts close their environments, all at once, and kill those that linger."""
        hosts = list(hosts)
        deadline = time.monotonic() + CLOSE_SECONDS
        try:
            for host in hosts:
                host._pipe.close()
            for host in hosts:
                host._process.join(max(0.0, deadline - time.monotonic()))
        finally:
            for host in hosts:
                host.kill()


def _outermost_first(dump: str) -> str:
    """Return the frames of `faulthandler`'s last dump that the timing loop has called."""
    frames: list[str] = []
    for line in dump.rpartition("(most recent call first)")[2].splitlines():
        if f"{os.sep}stepwell{os.sep}_" in line and frames:
            break
        if line.startswith("  File "):
            frames.append(line)
    return "\n".join(reversed(frames))


def _serve(pipe: Connection, tree_name: str, dump: Path) -> None:
    os.environ.update(process_tree.marked(os.environ, tree_name))
    process_tree.lead_group()
    descriptor = os.open(dump, os.O_WRONLY | os.O_APPEND)
    faulthandler.enable(descriptor, all_threads=False)
    if _DUMP_SIGNAL:
        faulthandler.register(_DUMP_SIGNAL, descriptor, all_threads=False)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The caller handles Ctrl-C.
    with open(os.devnull, "wb") as devnull:
        os.dup2(devnull.fileno(), 1)
        os.dup2(devnull.fileno(), 2)
    with suppress(EOFError, ConnectionError), warnings.catch_warnings(record=True) as caught:

        def reply(stepper: Stepper, rate: float, seconds: float = 0.0) -> None:
            messages = tuple(str(each.message) for each in caught)
            pipe.send(Reply(rate, stepper.note, messages, seconds))
            caught.clear()

        try:
            build, workload = pipe.recv()
            stepper = build(workload)
            reply(stepper, 0.0)
            while turn := _next_turn(pipe):
                if turn[-1] == "run":
                    transitions, seconds = stepper.run(*turn[:2])
                    reply(stepper, transitions / seconds, seconds)
                else:
                    reply(stepper, stepper.take_turn(*turn))
            stepper.close()
        except BaseException as error:
            fault = fault_of(error)
            known = isinstance(error, ContenderError)
            pipe.send(error if known else ContenderError(fault.summary, fault))
            pipe.recv()  # Stay, so that the caller can find the workers left behind.


def _next_turn(pipe: Connection) -> Any:
    try:
        return pipe.recv()
    except (EOFError, ConnectionError):
        return None
