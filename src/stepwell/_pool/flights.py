"""Work that was sent and not yet received, and the choice of what a `recv` returns."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError

from stepwell._errors import name_environments
from stepwell._pool.crew import Crew
from stepwell._pool.line import Ticket
from stepwell._pool.selection import Selection
from stepwell._schema import packed_infos
from stepwell._shard.messages import Extras

Landing: TypeAlias = tuple[Selection, list[tuple[Sequence[int], Extras]]]
"""The environments of a batch, and the extras that go with some of its rows."""


@dataclass(eq=False, slots=True)
class _Leg:
    """One worker's part of one send."""

    number: int
    sent: Selection
    ticket: Ticket
    rows: Sequence[int]
    """Those of the ticket that are still in flight."""


def extras_of(tickets: list[Ticket]) -> list[tuple[Sequence[int], Extras]]:
    extras = []
    for ticket in tickets:
        if ticket.result:
            extras.append((ticket.share.positions, ticket.result))
    return extras


class Flights:
    def __init__(self, crew: Crew) -> None:
        self.of_env: dict[int, _Leg] = {}
        self._crew = crew
        self._legs: list[_Leg] = []
        self._sends = 0

    def in_order(self) -> tuple[int, ...]:
        return tuple(leg.ticket.share.env_ids[row] for leg, row in _in_order(self._legs))

    def check_free(self, env_ids: list[int]) -> None:
        if not self.of_env.keys().isdisjoint(env_ids):
            busy = [env_id for env_id in env_ids if env_id in self.of_env]
            method = self.of_env[busy[0]].ticket.request[0]
            message = f"the {method} of {name_environments(busy)} is in flight; call recv() first"
            raise AlreadyPendingCallError(message, method)

    def add(self, selection: Selection, tickets: list[Ticket]) -> None:
        self._sends += 1
        for ticket in tickets:
            env_ids = ticket.share.env_ids
            leg = _Leg(self._sends, selection, ticket, range(len(env_ids)))
            self.of_env.update(dict.fromkeys(env_ids, leg))
            self._legs.append(leg)

    def remove(self, env_ids: Iterable[int]) -> None:
        of_env = self.of_env
        for leg in {of_env.pop(env_id) for env_id in env_ids if env_id in of_env}:
            own = leg.ticket.share.env_ids
            leg.rows = [row for row in leg.rows if of_env.get(own[row]) is leg]
        self._legs = [leg for leg in self._legs if leg.rows] if of_env else []

    def land(self, min_envs: int | None, max_envs: int | None, timeout: float | None) -> Landing:
        least, most = self._bounds(min_envs, max_envs)
        oldest = self._legs[0]
        if oldest.number == self._legs[-1].number and least == len(oldest.sent.env_ids):
            return self.land_one(oldest.sent, timeout)
        self._crew.wait_until(lambda: self._ready() >= least, timeout)
        done = [leg for leg in self._legs if leg.ticket.done]
        self._raise_failure(done)
        env_ids: list[int] = []
        taken: dict[_Leg, dict[int, int]] = {}
        for leg, row in _in_order(done)[:most]:
            if leg.ticket.result:
                taken.setdefault(leg, {})[row] = len(env_ids)
            env_ids.append(leg.ticket.share.env_ids[row])
        extras = [_some_extras(leg.ticket, position_of) for leg, position_of in taken.items()]
        selection = self._crew.layout.select(env_ids)
        self.remove(env_ids)
        return selection, extras

    def land_one(self, selection: Selection, timeout: float | None) -> Landing:
        """The whole of one send."""
        first = self.of_env.get(selection.env_ids[0])
        legs = [leg for leg in self._legs if first and leg.number == first.number]
        whole = sum([len(leg.rows) for leg in legs]) == len(selection.env_ids)
        if not (first and whole and first.sent.env_ids == selection.env_ids):
            named = name_environments(selection.env_ids)
            raise NoAsyncCallError(f"no one send that is in flight was given {named}", "recv")
        tickets = [leg.ticket for leg in legs]
        try:
            self._crew.wait(tickets, timeout)
        except Exception:
            self._raise_failure(legs)
            raise
        if len(legs) == len(self._legs):
            self._legs, self.of_env = [], {}
        else:
            self._legs = [leg for leg in self._legs if leg.number != first.number]
            for env_id in selection.env_ids:
                del self.of_env[env_id]
        return first.sent, extras_of(tickets)

    def _bounds(self, min_envs: int | None, max_envs: int | None) -> tuple[int, int]:
        count = len(self.of_env)
        if not self._legs or not count:
            raise NoAsyncCallError("no environment is in flight; call send() first", "recv")
        for name, value in (("min_envs", min_envs), ("max_envs", max_envs)):
            if value is not None and not (hasattr(value, "__index__") and value >= 1):
                raise ValueError(f"{name} must be a whole number from 1 up, not {value!r}")
        most = count if max_envs is None else min(max_envs, count)
        if min_envs is not None and min_envs > most:
            limit = f"max_envs={max_envs}" if most < count else f"the {count} in flight"
            raise ValueError(f"min_envs={min_envs} is more than {limit}")
        return min_envs or most, most

    def _ready(self) -> int:
        """A failure counts as everything, since it ends the wait."""
        count = 0
        for leg in self._legs:
            if leg.ticket.done:
                count += len(self.of_env if leg.ticket.error else leg.rows)
        return count

    def _raise_failure(self, legs: list[_Leg]) -> None:
        """Only the environments that the error spoiled leave the air."""
        for leg in legs:
            if error := leg.ticket.error:
                spoiled = [each for each in self._legs if each.ticket.error is error]
                self.remove([env_id for env_id, own in self.of_env.items() if own in spoiled])
                raise error


def _in_order(legs: list[_Leg]) -> list[tuple[_Leg, int]]:
    """Their rows, in the order in which they were sent."""
    rows = [(leg, row) for leg in legs for row in leg.rows]
    if len(legs) > 1:
        rows.sort(key=lambda it: (it[0].number, it[0].ticket.share.positions[it[1]]))
    return rows


def _some_extras(ticket: Ticket, position_of_row: dict[int, int]) -> tuple[Sequence[int], Extras]:
    extras: Extras = ticket.result
    count = len(ticket.share.env_ids)
    if len(position_of_row) < count:
        rows, infos = list(position_of_row), packed_infos.unpack(extras[0], count)
        invalid = [index for index, row in enumerate(rows) if row in extras[2]]
        ended = {index: extras[3][row] for index, row in enumerate(rows) if row in extras[3]}
        extras = packed_infos.pack([infos[row] for row in rows]), None, invalid, ended
    return list(position_of_row.values()), extras
