"""Closes every environment once and ends the workers, in bounded time."""

import math
from time import monotonic

from stepwell._errors import log
from stepwell._pool.crew import Crew
from stepwell._pool.line import Ticket
from stepwell._supervisor.closing import Order, Usher
from stepwell._transport import losses

_TICK = 0.02
_EXIT_GRACE = 2.0


def shut_down(crew: Crew, patience: float | None = None) -> list[BaseException]:
    """Returns the errors of closing. `patience` bounds the wait for calls that are running."""
    tickets: dict[int, Ticket] = {}
    try:
        for index, line in enumerate(crew.lines):
            if not line.ended and not line.worker.death():
                tickets[index] = crew.ticket(index, ("close",))
                line.submit(tickets[index])
        _see_out(crew, tickets, math.inf if patience is None else patience)
    finally:
        deadline = monotonic() + _EXIT_GRACE
        for index, line in enumerate(crew.lines):
            closed = index in tickets and tickets[index].done
            line.worker.dismiss(max(deadline - monotonic(), 0) if closed else 0)
            line.note = None
        crew.lines.clear()
        crew.transport.close()
        crew.layout.release_table()
        for holder_of_shared_memory in ("table", "journals"):
            vars(crew.ledger).pop(holder_of_shared_memory, None)
    return [ticket.error for ticket in tickets.values() if ticket.error]


def shut_down_quietly(crew: Crew) -> None:
    log_all(shut_down(crew))


def log_all(errors: list[BaseException]) -> None:
    for error in errors:
        log.warning("An environment failed to close: %r", error)


def _see_out(crew: Crew, tickets: dict[int, Ticket], patience: float) -> None:
    start = monotonic()
    ushers = {index: Usher(crew.rules.deadlines, start + patience) for index in tickets}
    while True:
        for index in tickets:
            if crew.lines[index].busy:
                _urge(crew, index, ushers[index], tickets[index])
        if not any(crew.lines[index].busy for index in tickets):
            return
        crew.sleep(_TICK)


def _urge(crew: Crew, index: int, usher: Usher, ticket: Ticket) -> None:
    line, block = crew.lines[index], crew.layout.blocks[index]
    death = line.worker.death()
    line.collect()
    if not line.busy:
        return
    activity = line.worker.progress.activity()
    if death:
        if line.unanswered() == [ticket] and activity:
            ticket.error = losses.died(block, activity, death).error
        line.ended = True
        return
    stage = activity.stage if activity else None
    order = usher.decide((line.answered, activity), stage, monotonic())
    if order is Order.INTERRUPT:
        if activity and line.unanswered() == [ticket]:
            log.warning(
                "Environment %d is holding up close(), and is interrupted at:\n%s",
                *(block[activity.row], line.worker.stack()),
            )
        line.worker.interrupt()
    elif order is Order.KILL:
        line.ended = True
