"""Runs each subworker as a task on one event loop, for environments with `async def` methods."""

import asyncio
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any

from stepwell._backends.main_thread import MainThread
from stepwell._backends.subworkers.scheduler import frames_up_to
from stepwell._backends.subworkers.subworker import Subworker
from stepwell._util import alarms
from stepwell._worker.envs.awaiting import PlainCall, wait_for


class _TaskRunner:
    """A `Runner` whose every call is in the same task, as some clients' contexts require."""

    def __init__(self, subworker: Subworker, tasks: "Tasks") -> None:
        self.subworker = subworker
        self.task: asyncio.Task[None] | None = None
        self._tasks = tasks
        self._messages: deque[Any] = deque()
        self._arrival: asyncio.Future[None] | None = None
        self._call = PlainCall(partial(subworker.serve, self._next_message))

    async def serve(self) -> None:
        await self._call

    def put(self, message: Any) -> None:
        self._tasks.later.append(partial(self._deliver, message))

    def interrupt(self) -> None:
        self._tasks.later.append(self._cancel)

    def frames(self) -> list[FrameType]:
        running = sys._current_frames().get(self._tasks.thread.ident or 0)
        return self._call.waiting_frames() or frames_up_to(running)

    def _deliver(self, message: Any) -> None:
        self._messages.append(message)
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    def _cancel(self) -> None:
        if self.task and not self._arrival:
            self._call.interrupt(self.task)

    def _next_message(self) -> Any:
        while not self._messages:
            self._arrival = asyncio.get_running_loop().create_future()
            try:
                wait_for(self._arrival)
            except BaseException as raised:
                # The environment has cancelled its own task, or the loop is closing.
                if self._tasks.is_closing or isinstance(raised, GeneratorExit):
                    return None
            finally:
                self._arrival = None
        return self._messages.popleft()


class _ThreadForEachCall(ThreadPoolExecutor):
    """Serves `asyncio.to_thread`. The usual few threads would make environments wait in turn."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*args, **kwargs))
                except BaseException as error:
                    future.set_exception(error)

        future: Future[Any] = Future()
        # A daemon, so that a call that was abandoned can't hold up the exit.
        threading.Thread(target=run, name="stepwell-to-thread", daemon=True).start()
        return future


class Tasks:
    """The `Scheduler` of tasks. Its loop has a thread, so that a blocked loop can be noticed.

    In a worker that is the main thread, where alone an environment can handle signals.

    Attributes:
        later: What the next `flush` has the loop call.
    """

    def __init__(self) -> None:
        self.later: list[Callable[[], None]] = []
        self.is_closing = False
        self._runners: dict[asyncio.Task[None], _TaskRunner] = {}
        self._awaits_tick = False
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(_ThreadForEachCall())
        self._stop = self._loop.create_future()
        self.thread: MainThread | threading.Thread
        if MainThread.on_offer:
            self.thread = MainThread.on_offer.take(self._run)
        else:
            alarms.watch()
            self.thread = threading.Thread(target=self._run, name="stepwell-loop", daemon=True)
            self.thread.start()

    def start(self, subworker: Subworker) -> _TaskRunner:
        runner = _TaskRunner(subworker, self)
        self.later.append(partial(self._create_task, runner))
        return runner

    def sleep(self, seconds: float) -> None:
        wait_for(asyncio.sleep(seconds))

    def flush(self) -> None:
        if self.later:
            calls, self.later = self.later, []
            self._loop.call_soon_threadsafe(_call_each, calls)

    def holdup(self) -> object | None:
        if not self._awaits_tick:
            self._awaits_tick = True
            self._loop.call_soon_threadsafe(self._tick)
            return None
        task = asyncio.current_task(self._loop)
        return self._runners.get(task, task) if task else self._loop

    def close(self, seconds: float) -> None:
        self.flush()
        self._loop.call_soon_threadsafe(self._stop.set_result, seconds / 2)
        self.thread.join(seconds)

    def _tick(self) -> None:
        self._awaits_tick = False

    def _create_task(self, runner: _TaskRunner) -> None:
        name = f"stepwell-environment-{runner.subworker.env_id}"
        runner.task = self._loop.create_task(runner.serve(), name=name)
        self._runners[runner.task] = runner
        runner.task.add_done_callback(self._runners.pop)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            asyncio.set_event_loop(self._loop)
            try:
                while not self._stop.done():
                    # A task that an environment started may end the loop's run with these.
                    with suppress(SystemExit, KeyboardInterrupt):
                        self._loop.run_until_complete(self._stop)
                if self._runners:
                    runner.run(asyncio.wait(self._runners, timeout=self._stop.result()))
            finally:
                self.is_closing = True


def _call_each(calls: list[Callable[[], None]]) -> None:
    for call in calls:
        call()
