"""An environment's faults, in a form that can be sent and printed, and the commands' errors."""

import importlib
import os
import traceback
from collections import Counter
from dataclasses import dataclass
from typing import Literal

import stepwell
from stepwell._errors import EnvExitError, EnvTimeoutError, WorkerDiedError
from stepwell._protocol.deadlines import Stage

FAILED = 1
"""The environment failed. For `replay`, in the way that was recorded."""
MISUSED = 2
"""The command could not begin, because of what it was given or what is installed."""
FAILED_OTHERWISE = 3
"""`replay` met another failure than the recorded one."""

_PACKAGE = os.path.dirname(stepwell.__file__) + os.sep


class CommandError(Exception):
    """Ends the command with its message, which says what went wrong and what to do.

    Attributes:
        where: A traceback or a stack, to be shown before the message.
    """

    def __init__(self, message: str, *, status: int = MISUSED, where: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.where = where


class CannotRunError(Exception):
    """A contender is not installed, or does not support the workload."""


@dataclass(frozen=True)
class Fault:
    """One failure of an environment.

    Attributes:
        summary: One line.
        where: A traceback or a stack. Empty if the process left none.
        stage: The call that failed, if that is known.
        exitcode: The exit code of a process that ended, or the negated number of its signal.
    """

    kind: Literal["raised", "crashed", "hung"]
    summary: str
    where: str = ""
    stage: Stage | None = None
    exitcode: int | None = None

    def __str__(self) -> str:
        if self.kind == "raised":
            return self.where or self.summary
        return f"{self.summary}\n{self.where}".strip()

    @property
    def place(self) -> tuple[str, str]:
        """A key that is equal for two failures of one kind at the same line."""
        frames = [line for line in self.where.splitlines() if line.startswith("  File ")]
        return self.kind, frames[-1] if frames else self.summary.partition(":")[0]


class FaultError(Exception):
    """An environment failed in another process. The message is one line."""

    def __init__(self, fault: Fault, message: str = "") -> None:
        super().__init__(message or fault.summary)
        self.fault = fault


def one_line(error: BaseException) -> str:
    """Return an exception's type and the first line of its message."""
    try:
        message = str(error)
    except Exception:
        message = ""
    return ": ".join([type(error).__name__, *message.strip().splitlines()[:1]])


def fault_of(error: BaseException, stage: Stage | None = None) -> Fault:
    """Return the fault for an environment's exception, or a pool's error about a lost worker."""
    if isinstance(error, FaultError):
        return error.fault
    if isinstance(error, EnvExitError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, WorkerDiedError | EnvTimeoutError):
        summary, _, where = str(error).partition("\n")
        if isinstance(error, WorkerDiedError):
            return Fault("crashed", summary, where, stage, error.exitcode)
        for call in ("step", "reset"):
            summary = summary.replace(f"{call}_timeout=", f"--{call}-timeout=")
        return Fault("hung", summary, where, stage)
    return Fault("raised", one_line(error), _traceback(error), stage)


def _traceback(error: BaseException) -> str:
    """Format a traceback without Stepwell's frames, unless there are no others."""
    whole = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = whole
    while link is not None:
        link.stack[:] = [it for it in link.stack if not _is_ours(it.filename)] or link.stack
        link = link.__cause__ or link.__context__
    return "".join(whole.format()).strip()


def _is_ours(filename: str) -> bool:
    return filename.startswith((_PACKAGE, "<frozen importlib", importlib.__file__))


class FaultLog:
    """The different faults of one command, in the order in which they were first seen."""

    def __init__(self) -> None:
        self._first: dict[tuple[str, str], Fault] = {}
        self._counts: Counter[tuple[str, str]] = Counter()

    def add(self, fault: Fault) -> None:
        self._first.setdefault(fault.place, fault)
        self._counts[fault.place] += 1

    @property
    def faults(self) -> list[Fault]:
        return list(self._first.values())

    @property
    def lost_episodes(self) -> list[Fault]:
        """The faults that a long run would have to survive, which those of `close` are not."""
        return [fault for fault in self.faults if fault.stage is not Stage.CLOSE]

    def as_json(self) -> list[dict[str, object]]:
        return [
            {"kind": it.kind, "summary": it.summary, "where": it.where, "times": self._counts[key]}
            for key, it in self._first.items()
        ]
