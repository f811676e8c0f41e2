"""The requests that await one worker, in order.

Each reply is matched to its request by number, so a late one is never taken for a fresh one. A
caller abandons a request just by forgetting its ticket, as a KeyboardInterrupt makes it do.
"""

from collections.abc import Callable
from typing import Any

from stepwell._pool.selection import Share
from stepwell._transport.base import CUT_SHORT, Worker


class Ticket:
    """One request to one worker. Once `done`, it has a `result` or an `error`."""

    done = False
    result: Any = None
    error: BaseException | None = None

    def __init__(self, share: Share, request: tuple[Any, ...], payload: Any) -> None:
        self.share = share
        self.request = request
        self.payload = payload


class Line:
    def __init__(self, worker: Worker, digest: Callable[[Ticket, Any], None]) -> None:
        self.worker = worker
        self.ended = False
        self.answered = self.queued = self._posted = 0
        self._tickets: dict[int, Ticket] = {}
        self._digest = digest
        self.note: Callable[[Ticket], None] | None = None
        """Is told of each request that has been served, once."""
        self._noted = -1
        self._post, self._reply, self._window = worker.post, worker.reply, worker.window

    @property
    def busy(self) -> bool:
        return self.answered < self.queued and not self.ended

    def unanswered(self) -> list[Ticket]:
        return [self._tickets[number] for number in range(self.answered, self.queued)]

    def submit(self, ticket: Ticket) -> None:
        number = self.queued
        self._tickets[number] = ticket
        self.queued = number + 1
        if number == self.answered:
            self._post(number, ticket.payload)
            self._posted = number + 1
        else:
            self._pump()

    def collect_one(self, spin: bool) -> bool:
        number = self.answered
        reply = self._reply(number, spin)
        if reply is None:
            return False
        ticket = self._tickets[number]
        if self.note and self._noted < number and reply is not CUT_SHORT:
            self._noted = number
            self.note(ticket)
        if reply:
            self._digest(ticket, reply)
        ticket.done = True
        self.answered = number + 1
        del self._tickets[number]
        if self._posted < self.queued:
            self._pump()
        return True

    def collect(self) -> bool:
        """Takes every reply that is there. Returns whether there was one."""
        before = self.answered
        if self._posted < self.queued:
            self._pump()
        while self.answered < self.queued and self.collect_one(False):
            pass
        return self.answered > before

    def _pump(self) -> None:
        self._posted = max(self._posted, self.answered)
        while self._posted < min(self.queued, self.answered + self._window):
            self._post(self._posted, self._tickets[self._posted].payload)
            self._posted += 1
