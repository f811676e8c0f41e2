"""A process that holds one built `Stepper` and runs it on request.

Kept apart, a contender can crash, hang, print or import torch without touching the others.
Between turns it is blocked on its pipe and uses no CPU.
"""

import multiprocessing
import os
import signal
import time
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection

import cloudpickle
import psutil

from stepwell._bench.stepper import Stepper

POLL_SECONDS = 0.5
CLOSE_SECONDS = 3.0


class ContenderError(Exception):
    """A contender raised, died or took too long. The message is one line."""


class CannotRunError(ContenderError):
    """A contender is not installed, or does not support the workload."""


@dataclass(frozen=True)
class Reply:
    """The answer to a build, whose rate is zero, or to a turn."""

    rate: float
    note: str
    warnings: tuple[str, ...]


def one_line(error: BaseException) -> str:
    """An exception's type and the first line of its message."""
    return ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])


class Host:
    """The caller's end. The first request is `(builder, workload)`; later ones are turns."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end,))
        self._process.start()
        far_end.close()

    def send(self, *request: object) -> None:
        with suppress(ConnectionError):  # `receive` reports the death.
            self._pipe.send_bytes(cloudpickle.dumps(request))

    def receive(self, deadline: float, if_late: str) -> Reply:
        """Wait for the answer until `time.monotonic()` passes `deadline`, then say `if_late`."""
        # Forked workers keep their dead parent's pipe open, so ask after the process as well.
        while not self._pipe.poll(min(POLL_SECONDS, max(0.0, deadline - time.monotonic()))):
            if not self._process.is_alive():
                raise self._death()
            if time.monotonic() >= deadline:
                raise ContenderError(if_late)
        try:
            reply: Reply | ContenderError = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise self._death() from None
        if isinstance(reply, ContenderError):
            raise reply
        return reply

    def _death(self) -> ContenderError:
        self._process.join(CLOSE_SECONDS)
        return ContenderError(f"its process died with exit code {self._process.exitcode}")

    def kill(self) -> None:
        """End the process and all that it started."""
        if self._process.is_alive():
            with suppress(psutil.NoSuchProcess):
                for child in psutil.Process(self._process.pid).children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        child.kill()
            self._process.kill()
        self._process.join()
        self._pipe.close()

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


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The caller handles Ctrl-C.
    with open(os.devnull, "wb") as devnull:
        os.dup2(devnull.fileno(), 1)
        os.dup2(devnull.fileno(), 2)
    with suppress(EOFError, ConnectionError), warnings.catch_warnings(record=True) as caught:

        def reply(stepper: Stepper, rate: float) -> None:
            pipe.send(Reply(rate, stepper.note, tuple(str(each.message) for each in caught)))
            caught.clear()

        try:
            build, workload = pipe.recv()
            stepper = build(workload)
            reply(stepper, 0.0)
            while turn := _next_turn(pipe):
                reply(stepper, stepper.take_turn(*turn))
            stepper.close()
        except Exception as error:
            known = isinstance(error, ContenderError)
            pipe.send(error if known else ContenderError(one_line(error)))
            pipe.recv()  # Stay, so that the caller can find the workers left behind.


def _next_turn(pipe: Connection) -> tuple[float, float] | None:
    try:
        seconds, think_seconds = pipe.recv()
    except (EOFError, ConnectionError):
        return None
    return seconds, think_seconds
