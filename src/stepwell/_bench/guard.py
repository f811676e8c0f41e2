"""Runs a plain loop over an environment in a worker process, under the engine's deadlines.

The loop is a generator, so the caller keeps what it yielded before a crash or a hang.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from stepwell._backends import pickling
from stepwell._backends.context.listener import CallerListener
from stepwell._backends.context.state import CallerState
from stepwell._backends.process.launch import Launcher
from stepwell._backends.process.link import ServerEnd
from stepwell._backends.process.serve import Handler
from stepwell._backends.process.single_worker import SingleWorker
from stepwell._bench.faults import Fault, FaultError, fault_of
from stepwell._envs.blocking import blocking
from stepwell._envs.exits import Interrupted
from stepwell._policies.deadlines import Deadlines, Stage
from stepwell._protocol.commands import Close
from stepwell._protocol.replies import Reply
from stepwell._protocol.status import Status

T = TypeVar("T")

_CLOSE_SECONDS = 3.0

_status = Status()
_left_open: list[Callable[[], object]] = []


def mark(stage: Stage) -> None:
    """Start the deadline of the call that follows. Outside `guarded` this has no effect."""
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


def guarded(loop: Callable[[], Iterable[T]], deadlines: Deadlines) -> Iterator[T]:
    """Run `loop()` in a fresh process, and yield what it yields.

    The loop may yield new `Deadlines`, which then apply and are not passed on.

    Raises:
        FaultError: The loop raised, exited, crashed or hung.
    """
    program = _Program(pickling.Pickled(pickling.for_worker(loop)))
    with closing(Launcher("fresh", CallerState.capture())) as launcher:
        worker, grace = SingleWorker(program, launcher, 0, deadlines, CallerListener()), 0.0
        try:
            while isinstance(answer := _next(worker), list) and answer:
                if isinstance(answer[0], Deadlines):
                    worker.deadlines = answer[0]
                else:
                    yield answer[0]
            worker.submit(Close())
            grace = _CLOSE_SECONDS
        finally:
            worker.process.terminate(grace)
    if isinstance(answer, Fault):
        raise FaultError(answer)


class _Next:
    """The command to run the loop up to its next item."""


def _next(worker: SingleWorker) -> list[Any] | Fault:
    future = worker.submit(_Next())
    worker.wait(future)
    if worker.loss:
        raise FaultError(fault_of(worker.loss.error, worker.loss.stage))
    return fault_of(future.error) if future.error else future.result


@dataclass(frozen=True)
class _Program:
    """What the worker process runs: the loop, one item for each `_Next`."""

    loop: pickling.Pickled

    def open(self, link: ServerEnd, status: Status) -> Handler:
        global _status
        _status = status
        return partial(_handle, self._items())

    def _items(self) -> Iterator[Any]:
        mark(Stage.CONSTRUCTION)  # Unpickling imports the user's module.
        yield from self.loop.open()()


def _handle(items: Iterator[Any], command: _Next | Close) -> Reply:
    if isinstance(command, Close):
        close_broken()
        return Reply(None)
    try:
        return Reply([next(items)])
    except StopIteration:
        return Reply([])
    except Interrupted:
        raise
    except BaseException as error:
        activity = _status.activity()
        return Reply(fault_of(error, activity.stage if activity else None))
