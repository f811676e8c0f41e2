"""The results of a call, still to come."""

from collections.abc import Callable
from typing import Any

from stepwell._pool.line import Ticket


class PendingCall:
    """A call that is running in the workers. Dropping it abandons its results."""

    def __init__(
        self, wait: Callable[[list[Ticket], float | None], None], tickets: list[Ticket], count: int
    ) -> None:
        self._wait = wait
        self._tickets = tickets
        self._count = count

    def result(self, timeout: float | None = None) -> tuple[Any, ...]:
        """A value for each environment. After a `TimeoutError` it can be asked for again."""
        self._wait(self._tickets, timeout)
        results: list[Any] = [None] * self._count
        for ticket in self._tickets:
            for position, result in zip(ticket.share.positions, ticket.result, strict=True):
                results[position] = result
        return tuple(results)
