"""Runs a worker's subworkers: passes commands to them, and gathers their reports."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any

from stepwell._backends.subworkers.building import SubworkerBuilder
from stepwell._backends.subworkers.scheduler import Runner, Scheduler, stack_of
from stepwell._backends.subworkers.subworker import AS_BYTES, AS_THEY_ARE, Subworker
from stepwell._backends.subworkers.threads import Threads
from stepwell._backends.wakeup import Wakeup
from stepwell._buffers.table import Schema
from stepwell._protocol import exchange
from stepwell._protocol.commands import Attach, Close
from stepwell._protocol.config import WorkerSpec
from stepwell._protocol.deadlines import Stage, Stopwatch
from stepwell._protocol.exchange import Exchange, Item
from stepwell._protocol.replies import Reply
from stepwell._protocol.status import Activity

Wait = Callable[[Wakeup, float], bool]
"""Sleeps until the wakeup is set or for some seconds. Returns whether the pool has more orders."""

_SLOW_SECONDS = 0.25
_MOST_BYTES = 8 << 20
_LAST_CLOSE_SECONDS = 1.5
_LAST_CLOSE_SECONDS_IF_ABANDONED = 0.2


@dataclass(slots=True)
class _Watched:
    runner: Runner
    stopwatch: Stopwatch
    reported: Activity | None = None


class Dispatcher:
    """Answers `Exchange` and `Close`. It times its subworkers' calls, and the pool acts on that.

    Unless it `owns_process`, it is in the caller's, and its messages are never turned into bytes.
    """

    def __init__(self, spec: WorkerSpec, wait: Wait, owns_process: bool) -> None:
        self._spec, self._wait = spec, wait
        self._deadlines = spec.config.deadlines
        self._codec = AS_BYTES if owns_process else AS_THEY_ARE
        self._build = SubworkerBuilder(spec.config, len(spec.block), owns_process)
        self._scheduler: Scheduler
        if spec.config.subworkers == "threads":
            self._scheduler = Threads()
        else:
            from stepwell._backends.subworkers.tasks import Tasks

            self._scheduler = Tasks()
        self._watched: dict[int, _Watched] = {}
        self._reports: deque[Item] = deque()
        self._wakeup = Wakeup()
        self._schema: Schema | None = None
        self._next_look = 0.0
        self._holdup_stopwatch = Stopwatch(self._deadlines.longest_gap)

    def handle(self, command: Exchange | Close) -> Reply | None:
        if isinstance(command, Close):
            self._close()
            return None
        for kind, key, _, content in command.orders:
            if kind == exchange.RUN:
                self._watched[key].runner.put(content)
            else:
                self._carry_out(kind, key, content)
        self._scheduler.flush()
        deadline = monotonic() + command.patience
        while not self._reports and (seconds := deadline - monotonic()) > 0:
            self._wakeup.clear()
            if not self._reports and self._wait(self._wakeup, seconds):
                break
        if (now := monotonic()) >= self._next_look:
            self._next_look = now + self._deadlines.inspection_interval / 2
            self._look(now)
        reports, problem = self._take_reports(), self._build.new_problem()
        return Reply(reports, [problem] if problem else ())

    def _carry_out(self, kind: int, key: int, content: Any) -> None:
        if kind == exchange.START:
            self._start(key, content)
            return
        runner = self._watched[key].runner
        if kind == exchange.ATTACH:
            message, table = content
            self._schema = self._schema or self._codec.decode_command(message).schema.of_block(1)
            assert self._schema is not None
            runner.put(Attach(self._schema, table))
        elif kind == exchange.STOP_ROLLOUTS:
            runner.subworker.stop_rollouts()
        elif kind == exchange.INTERRUPT:
            runner.interrupt()
        elif kind in (exchange.KILL, exchange.TERMINATE):
            self._abandon(key)

    def _start(self, key: int, env_id: int) -> None:
        spec, scheduler = self._spec, self._scheduler
        factory = spec.factories[env_id - spec.block.start]
        own = replace(spec, block=range(env_id, env_id + 1), factories=[factory])
        subworker = Subworker(
            key, own, self._build, scheduler.sleep, self._codec, self._send, self._build.streams
        )
        stopwatch = Stopwatch(self._deadlines.longest_gap)
        self._watched[key] = _Watched(scheduler.start(subworker), stopwatch)

    def _abandon(self, key: int) -> None:
        """Cancel a subworker's task or leave its thread, since neither can be killed."""
        runner = self._watched.pop(key).runner
        runner.subworker.abandon()
        runner.interrupt()
        runner.put(None)

    def _send(self, report: Item) -> None:
        """Queue a report for the pool. Any thread may call this."""
        self._reports.append(report)
        self._wakeup.set()

    def _take_reports(self) -> list[Item]:
        """Return the oldest reports, but not so many that they would take much more memory."""
        taken, nbytes = [], 0
        while self._reports and nbytes < _MOST_BYTES:
            taken.append(report := self._reports.popleft())
            if report[0] == exchange.REPLY and self._codec is AS_BYTES:
                message, _, table = report[3]
                nbytes += len(message) + len(table or b"")
        return taken

    def _look(self, now: float) -> None:
        """Time the running calls, and report those that are slow.

        While the event loop is blocked, only the call that blocks it is timed.
        """
        holdup = self._scheduler.holdup()
        held_for = self._holdup_stopwatch.look(holdup, now)
        is_blamed = False
        for key, watched in self._watched.items():
            if holdup is None:
                self._time(key, watched, now, exchange.OVERDUE_CALL)
            elif holdup is watched.runner:
                is_blamed = True
                self._time(key, watched, now, exchange.BLOCKED_LOOP)
        if holdup and not is_blamed and self._deadlines.passed(None, held_for):
            self._reports.append((exchange.BLOCKED_LOOP, exchange.NO_KEY, 0, exchange.NO_CALL))

    def _time(self, key: int, watched: _Watched, now: float, kind_if_overdue: int) -> None:
        activity = watched.runner.subworker.status.activity()
        seconds = watched.stopwatch.look(activity, now)
        if activity and self._deadlines.passed(activity.stage, seconds):
            call = activity, seconds, stack_of(watched.runner.frames())
            self._reports.append((kind_if_overdue, key, 0, call))
            watched.reported = activity
            return
        slow = activity if seconds >= _SLOW_SECONDS else None
        if slow != watched.reported:
            watched.reported = slow
            is_closing = slow and slow.stage is Stage.CLOSE
            stack = stack_of(watched.runner.frames()) if is_closing else ""
            self._reports.append((exchange.CALL, key, 0, (slow, seconds, stack)))

    def _close(self) -> None:
        """End the subworkers that are left, which is all of them only if the pool has gone."""
        seconds = _LAST_CLOSE_SECONDS if self._watched else _LAST_CLOSE_SECONDS_IF_ABANDONED
        for key in list(self._watched):
            self._abandon(key)
        self._scheduler.close(seconds)
        self._wakeup.close()
