"""Work that was sent and not yet received, and the choice of what a `recv` returns."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError

from stepwell._errors import name_environments
from stepwell._pool.crew import Crew
from stepwell._pool.line import Ticket
from stepwell._pool.selection import Selection
from stepwell._schema import packed_infos
from stepwell._shard.messages import Extras


@dataclass(eq=False)
class _Flight:
    selection: Selection
    tickets: list[Ticket]
    intact: bool = True


class Flights:
    def __init__(self, crew: Crew) -> None:
        self.of_env: dict[int, _Flight] = {}
        """In the order of sending."""
        self._crew = crew
        self._flights: list[_Flight] = []

    def check_free(self, env_ids: list[int]) -> None:
        if not self.of_env.keys().isdisjoint(env_ids):
            busy = [env_id for env_id in env_ids if env_id in self.of_env]
            method = self.of_env[busy[0]].tickets[0].request[0]
            message = f"the {method} of {name_environments(busy)} is in flight; call recv() first"
            raise AlreadyPendingCallError(message, method)

    def add(self, selection: Selection, tickets: list[Ticket]) -> None:
        flight = _Flight(selection, tickets)
        self.of_env.update(dict.fromkeys(selection.env_ids, flight))
        self._flights.append(flight)

    def remove(self, env_ids: Iterable[int]) -> None:
        for env_id in env_ids:
            if flight := self.of_env.pop(env_id, None):
                flight.intact = False
        for flight in self._flights:
            if not flight.intact:
                flight.tickets = [each for each in flight.tickets if self._rows(flight, each)]
        self._flights = [flight for flight in self._flights if flight.tickets]

    def land(
        self, min_envs: int | None, max_envs: int | None, timeout: float | None
    ) -> tuple[Selection, list[Ticket]]:
        """Tickets that cover the selection. Their shares' positions are rows of its batch."""
        least, most = self._bounds(min_envs, max_envs)
        oldest = self._flights[0]
        whole = oldest.intact and least == most == len(oldest.selection.env_ids)
        if whole and len(self._flights) == 1:
            return self.land_one(oldest.selection, timeout)
        try:
            self._crew.wait_until(lambda: self._ready() >= least, timeout)
        finally:
            self._raise_failure(self._flights)
        if whole and all([ticket.done for ticket in oldest.tickets]):
            return self.land_one(oldest.selection, timeout)
        return self._gather(most)

    def land_one(
        self, selection: Selection, timeout: float | None
    ) -> tuple[Selection, list[Ticket]]:
        flight = self.of_env.get(selection.env_ids[0])
        if not (flight and flight.intact and flight.selection.env_ids == selection.env_ids):
            named = name_environments(selection.env_ids)
            raise NoAsyncCallError(f"no one send that is in flight was given {named}", "recv")
        try:
            self._crew.wait(flight.tickets, timeout)
        except Exception:
            self._raise_failure([flight])
            raise
        if len(self._flights) == 1:
            self.of_env.clear()
        else:
            for env_id in selection.env_ids:
                del self.of_env[env_id]
        self._flights.remove(flight)
        return flight.selection, flight.tickets

    def _bounds(self, min_envs: int | None, max_envs: int | None) -> tuple[int, int]:
        count = len(self.of_env)
        if not self._flights or not count:
            raise NoAsyncCallError("no environment is in flight; call send() first", "recv")
        for name, value in (("min_envs", min_envs), ("max_envs", max_envs)):
            if value is not None and value < 1:
                raise ValueError(f"{name} must be at least 1, not {value}")
        most = count if max_envs is None else min(max_envs, count)
        if min_envs is not None and min_envs > most:
            limit = f"max_envs={max_envs}" if most < count else f"the {count} in flight"
            raise ValueError(f"min_envs={min_envs} is more than {limit}")
        return min_envs or most, most

    def _rows(self, flight: _Flight, ticket: Ticket) -> list[int]:
        """Those of a ticket's rows that are still in flight."""
        env_ids = ticket.share.env_ids
        return [row for row, env_id in enumerate(env_ids) if self.of_env.get(env_id) is flight]

    def _ready(self) -> int:
        """A failure counts as everything, since it ends the wait."""
        count = 0
        for flight in self._flights:
            for ticket in flight.tickets:
                if ticket.error:
                    return len(self.of_env)
                if ticket.done:
                    rows = ticket.share.env_ids if flight.intact else self._rows(flight, ticket)
                    count += len(rows)
        return count

    def _raise_failure(self, flights: list[_Flight]) -> None:
        """Only the environments that the error spoiled leave the air."""
        tickets = [(flight, ticket) for flight in flights for ticket in flight.tickets]
        if errors := [ticket.error for _, ticket in tickets if ticket.error]:
            for flight, ticket in tickets:
                if ticket.error is errors[0]:
                    self.remove([ticket.share.env_ids[row] for row in self._rows(flight, ticket)])
            raise errors[0]

    def _gather(self, most: int) -> tuple[Selection, list[Ticket]]:
        env_ids: list[int] = []
        pieces = []
        for flight in self._flights:
            ready = [
                (ticket.share.positions[row], index, row)
                for index, ticket in enumerate(flight.tickets)
                if ticket.done
                for row in self._rows(flight, ticket)
            ]
            taken: dict[int, dict[int, int]] = {}
            for _, index, row in sorted(ready)[: most - len(env_ids)]:
                taken.setdefault(index, {})[row] = len(env_ids)
                env_ids.append(flight.tickets[index].share.env_ids[row])
            pieces += [_piece(flight.tickets[index], rows) for index, rows in taken.items()]
        self.remove(env_ids)
        return self._crew.layout.select(env_ids), pieces


def _piece(ticket: Ticket, position_of_row: dict[int, int]) -> Ticket:
    """Some rows of a ticket, moved to new positions."""
    share = replace(ticket.share, positions=list(position_of_row.values()))
    piece = Ticket(share, ticket.request, None)
    extras: Extras | None = ticket.result
    if extras and len(position_of_row) < len(ticket.share.env_ids):
        rows = list(position_of_row)
        infos = packed_infos.unpack(extras[0], len(share.env_ids))
        invalid = [index for index, row in enumerate(rows) if row in extras[2]]
        ended = {index: extras[3][row] for index, row in enumerate(rows) if row in extras[3]}
        extras = packed_infos.pack([infos[row] for row in rows]), None, invalid, ended
    piece.result = extras
    return piece
