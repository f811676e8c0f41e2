"""The queue of commands that await one worker, and the futures of their results."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from stepwell._backends.base import Listener, RunningWorker
from stepwell._protocol.commands import Apply, Close
from stepwell._protocol.replies import Notices


@dataclass(frozen=True, slots=True)
class WorkerSlice:
    """The environments of one call that one worker holds, in each of the three numberings."""

    worker: int
    env_ids: list[int]
    """Their ids in the pool."""
    rows: list[int] | None
    """Their rows in the worker's block; `None` for the whole block, in order."""
    positions: Sequence[int]
    """Their places in the call's arguments and results."""


class Future:
    """One command for one worker. Once `done`, it has a `result` or an `error`.

    A caller abandons a command by forgetting its future. The command still runs.
    """

    __slots__ = ("command", "done", "error", "message", "part", "result")

    is_answered_in_parts = False
    """Whether the worker may leave partial replies, and wait for the pool to read them."""

    def __init__(self, part: WorkerSlice, command: Any, message: Any) -> None:
        self.part = part
        self.command = command
        self.message = message
        self.done = False
        self.result: Any = None
        self.error: BaseException | None = None

    def take(self, result: Any) -> None:
        """Keep the result that a reply carries."""
        self.result = result


class WorkerHandle:
    """Numbers one worker's commands, posts them in order, and matches each reply to its future.

    Attributes:
        unanswered: The futures that await a reply, oldest first.
        answered: How many replies have been taken, which is the number of the next.
        ended: Whether the worker is gone, and has not been replaced.
        reports_empty_replies: Whether `on_reply` is called for those too.
    """

    def __init__(self, worker: RunningWorker, on_reply: Callable[[Future, Any], Any]) -> None:
        """If a command is unfinished, `on_reply` returns what is to run next, with its future."""
        self.worker = worker
        self.unanswered: deque[Future] = deque()
        self.answered = self._posted = 0
        self.ended = self.reports_empty_replies = False
        self._on_reply = on_reply
        self._post, self._reply = worker.post, worker.reply

    @property
    def busy(self) -> bool:
        return bool(self.unanswered) and not self.ended

    @property
    def needs_pool(self) -> bool:
        """Whether the worker may run out of work that it has been sent, until a reply is taken."""
        unanswered = self.unanswered
        is_held_back = self._posted - self.answered < len(unanswered)
        return is_held_back or (bool(unanswered) and unanswered[-1].is_answered_in_parts)

    def submit(self, future: Future) -> None:
        self.unanswered.append(future)
        if len(self.unanswered) == 1:
            self._post(self.answered, future.message)
            self._posted = self.answered + 1
        else:
            self._post_waiting()

    def adopt(self, future: Future) -> None:
        """Await a command that has been posted already, to a worker that had no other."""
        self.unanswered.append(future)
        self._posted = self.answered + 1

    def collect_one(self, spin: bool) -> bool:
        """Take the next reply, and return whether it was there. With `spin`, wait briefly."""
        reply = self._reply(self.answered, spin)
        if reply is None:
            return False
        future = self.unanswered.popleft()
        self.answered += 1
        next_up = None
        try:
            if reply or self.reports_empty_replies:
                next_up = self._on_reply(future, reply)
        finally:
            if next_up:
                self._put_first(next_up)
            else:
                future.done = True
        if self.unanswered:
            self._post_waiting()
        return True

    def collect(self) -> bool:
        """Take every reply that is there, and return whether there was one."""
        before = self.answered
        self._post_waiting()
        while self.unanswered and self.collect_one(False):
            pass
        return self.answered > before

    def pass_notices(self, event: Notices, listener: Listener) -> None:
        """Give `listener` all the notices that an event announces, in their order."""
        self.worker.pass_notices(listener)
        for notice in event.overflow:
            listener(notice)

    def fail(self, error: BaseException) -> None:
        """Give up on the worker, and give every command that awaits it this error."""
        self.ended = True
        while self.unanswered:
            future = self.unanswered.popleft()
            future.error, future.done = error, True

    def _put_first(self, futures: list[Future]) -> None:
        """Have these run before all others.

        A paused worker refuses the commands that were posted to it meanwhile. Those are posted
        again, and futures without a command take the refusals.
        """
        refused = [Future(futures[0].part, None, None) for _ in range(self.answered, self._posted)]
        self.unanswered.extendleft(reversed(refused + futures))

    def _post_waiting(self) -> None:
        if self._posted - self.answered == len(self.unanswered):
            return
        self._posted = max(self._posted, self.answered)
        limit = min(len(self.unanswered), self.worker.window)
        while (ahead := self._posted - self.answered) < limit:
            # The journal dates a setting by the table, which a later step would change. A link has
            # room for the partial replies of one rollout.
            before = self.unanswered[ahead - 1]
            if ahead and (type(before.command) is Apply or before.is_answered_in_parts):
                return
            # `Close` would end a pause, and the commands that were refused would never run.
            if ahead > 1 and type(self.unanswered[ahead].command) is Close:
                return
            self._post(self._posted, self.unanswered[ahead].message)
            self._posted += 1
