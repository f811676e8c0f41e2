"""Runs a generator in a process of its own, where an environment can crash or hang.

The caller keeps what the generator yielded before that.
"""

import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from stepwell._backends import pickling
from stepwell._backends.process.link import ServerEnd
from stepwell._backends.process.serve import Handler
from stepwell._backends.process.single_worker import FreshWorker
from stepwell._protocol.commands import Close
from stepwell._protocol.deadlines import Deadlines, Stage
from stepwell._protocol.replies import Reply
from stepwell._protocol.status import Status
from stepwell._tools.errors import CannotRunError, CommandError, Fault, FaultError, fault_of
from stepwell._worker.envs.blocking import blocking
from stepwell._worker.envs.exits import Interrupted

T = TypeVar("T")

_CLOSE_SECONDS = 3.0

_status = Status()
_left_open: list[Callable[[], object]] = []


def mark(stage: Stage) -> None:
    """Start the deadline of the call that follows. Outside `run_in_process` this has no effect."""
    _status.begin(0, stage)


def watched(make_env: Callable[[], Any], calls: Iterable[Stage] = (Stage.STEP, Stage.RESET)) -> Any:
    """Build an environment that marks its construction, its `close` and these `calls`."""
    mark(Stage.CONSTRUCTION)
    env = blocking(make_env)
    with suppress(AttributeError):  # It is no environment, which its user will say.
        for stage in calls:
            setattr(env, str(stage), partial(_marked, stage, getattr(env, str(stage))))
        env.close = partial(_close, env.close)
    return env


def _marked(stage: Stage, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    mark(stage)
    return method(*args, **kwargs)


def _close(close: Callable[[], object]) -> None:
    if sys.exception() is None:
        _marked(Stage.CLOSE, close)
    else:
        _left_open.append(close)  # A broken instance's `close` must not hide what broke it.


def close_broken() -> None:
    """Close the watched environments that an exception has left open."""
    while _left_open:
        with suppress(Exception, SystemExit):
            _left_open.pop()()


class LoopWorker(FreshWorker):
    """A fresh process that runs `loop()`, up to its next item each time that it is asked.

    The deadlines apply to the calls that the loop marks. Between two items it uses no CPU.
    """

    def __init__(self, loop: Callable[[], Iterable[Any]], deadlines: Deadlines) -> None:
        super().__init__(_Program(pickling.Pickled.of(loop)), deadlines)

    def ask(self, value: object = None) -> None:
        """Have the loop go on, with `value` as the result of its last `yield`."""
        self._future = self.submit(_Next(value))

    def has_answered(self, seconds: float) -> bool:
        """Wait for the loop's next item, its end or its failure, and return whether it has come."""
        return self.wait(self._future, seconds)

    def answer(self) -> list[Any]:
        """Wait for the next item, and return it in a list, which is empty if the loop has ended.

        Raises:
            CommandError, CannotRunError: The loop raised this, which is no environment's fault.
            FaultError: The loop raised anything else, exited, crashed or hung.
        """
        self.wait(self._future)
        if loss := self.loss:
            raise FaultError(fault_of(loss.error, loss.stage))
        result = fault_of(self._future.error) if self._future.error else self._future.result
        if isinstance(result, Fault):
            raise FaultError(result)
        if isinstance(result, Exception):
            raise result
        return list(result)


def finish_all(processes: Sequence[LoopWorker]) -> list[Fault]:
    """Close the loops together, kill those that take too long, and return what closing raised."""
    deadline, faults = monotonic() + _CLOSE_SECONDS, []
    with ExitStack() as stack:
        for process in processes:
            stack.callback(process.close)
        closings = [(it, it.submit(Close())) for it in processes]
        for worker, future in closings:
            if worker.wait(future, deadline - monotonic()) and not worker.loss:
                faults += [future.result] if future.result else []
                worker.process.terminate(max(deadline - monotonic(), 0))
    return faults


def run_in_process(loop: Callable[[], Iterable[T]], deadlines: Deadlines) -> Iterator[T]:
    """Run `loop()` in a fresh process, and yield what it yields.

    The loop may yield new `Deadlines`, which then apply and are not passed on.

    Raises:
        CommandError, FaultError: As `LoopWorker.answer` does.
    """
    process = LoopWorker(loop, deadlines)
    try:
        process.ask()
        while answer := process.answer():
            if isinstance(answer[0], Deadlines):
                process.deadlines = answer[0]
            else:
                yield answer[0]
            process.ask()
    except (CommandError, FaultError):
        finish_all([process])
        raise
    else:
        finish_all([process])
    finally:
        process.close()


@dataclass(frozen=True)
class _Next:
    """The command to run the loop up to its next item."""

    value: object


@dataclass(frozen=True)
class _Program:
    """What the worker process runs: the loop, one item for each `_Next`."""

    loop: pickling.Pickled

    def open(self, link: ServerEnd, status: Status) -> Handler:
        global _status
        _status = status
        return partial(_handle, self._items())

    def _items(self) -> Generator[Any, Any, None]:
        mark(Stage.CONSTRUCTION)  # Unpickling imports the user's module.
        yield from self.loop.open()()


def _handle(items: Generator[Any, Any, None], command: _Next | Close) -> Reply:
    try:
        if isinstance(command, _Next):
            return Reply([items.send(command.value)])
        mark(Stage.CLOSE)
        items.close()
        close_broken()
        return Reply(None)
    except StopIteration:
        return Reply([])
    except (CommandError, CannotRunError) as error:
        return Reply(error)
    except Interrupted:
        raise
    except BaseException as error:
        activity = _status.activity()
        return Reply(fault_of(error, activity.stage if activity else None))
