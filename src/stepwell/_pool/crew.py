"""A pool's workers: starts them, waits for them, and replaces those that die or hang."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from time import monotonic
from typing import Any

from stepwell._pool.journals import Journals
from stepwell._pool.ledger import Ledger
from stepwell._pool.line import Line, Ticket
from stepwell._pool.selection import Layout, Selection
from stepwell._schema.table import Schema, Table
from stepwell._shard.messages import Description, Failure, Request, Rules, ShardSpec
from stepwell._shard.progress import BACKED_UP
from stepwell._supervisor.deadlines import Stage
from stepwell._supervisor.restarts import Verdict
from stepwell._transport import losses
from stepwell._transport.base import Transport

_BLAMELESS_REPLAYS = 2


class Crew:
    def __init__(self, transport: Transport, layout: Layout, rules: Rules) -> None:
        self.transport = transport
        self.lines: list[Line] = []
        self.rules = rules
        self.layout = layout
        self.ledger = Ledger(len(layout.worker_of), transport.decode, rules)
        self._specs: list[ShardSpec] = []
        self._attachment: Request | None = None
        self._blameless_deaths: Counter[int] = Counter()
        self._next_inspection = 0.0

    def build(self, factories: Sequence[Callable[[], Any]]) -> list[Description]:
        distinct = {id(factory): factory for factory in factories}
        parcels = {key: self.transport.wrap_factory(each) for key, each in distinct.items()}
        for index, block in enumerate(self.layout.blocks):
            own = [parcels[id(factories[env_id])] for env_id in block]
            self._specs.append(ShardSpec(block, own, self.rules))
            self.lines.append(self._start(index))
        return [each for ticket in self._tell_all(("build",)) for each in ticket.result]

    def attach(self, schema: Schema) -> Table:
        buffer, handle = self.transport.allocate(schema)
        self.ledger.table = Table(schema, buffer, range(schema.num_envs))
        if schema.with_journal:
            self.ledger.journals = Journals(self.layout, schema, buffer, self.ledger.histories)
            for line in self.lines:
                line.note = self.ledger.journals.note
        self._tell_all(("attach", schema, handle))
        self._attachment = ("attach", schema, handle)
        self._blameless_deaths.clear()
        return self.ledger.table

    def submit(self, tickets: list[Ticket]) -> None:
        lines = self.lines
        for ticket in tickets:
            index = ticket.share.worker
            if lines[index].ended:
                self._replace(index, "", [], restarted=self.layout.blocks[index])
            lines[index].submit(ticket)
        self.transport.flush()

    def wait(self, tickets: list[Ticket], timeout: float | None = None) -> None:
        """Returns when all are done, and raises the error of the first that has one."""
        lines = self.lines
        for ticket in tickets:
            if not ticket.done:
                line = lines[ticket.share.worker]
                if not line.ended:
                    # A worker with more to do keeps its core from a caller that only yields.
                    line.collect_one(timeout is None and line.queued == line.answered + 1)
            if not ticket.done or ticket.error:
                break
        else:
            return
        self.wait_until(
            lambda: all([each.done for each in tickets]) or any([each.error for each in tickets]),
            timeout,
        )
        for ticket in tickets:
            if ticket.error:
                raise ticket.error

    def wait_until(self, satisfied: Callable[[], bool], timeout: float | None) -> None:
        deadline = math.inf if timeout is None else monotonic() + timeout
        interval = self.rules.deadlines.inspection_interval
        slept = False
        while True:
            progressed = False
            for line in self.lines:
                if line.answered < line.queued and not line.ended and line.collect():
                    progressed = True
            now = monotonic()
            if now >= self._next_inspection or (slept and not progressed):
                self._next_inspection = now + interval
                for index, line in enumerate(self.lines):
                    if line.busy:
                        self._inspect(index, now)
            if satisfied():
                return
            if now >= deadline and slept:
                raise TimeoutError(f"the environments were not ready within {timeout:g} s")
            self.sleep(min(self._next_inspection, deadline) - now)
            slept = True

    def settle(self, selection: Selection) -> None:
        """Waits out any abandoned work that could still write these environments' rows."""
        wanted = set(selection.env_ids)
        tickets = [
            ticket
            for line in self.lines
            if line.busy
            for ticket in line.unanswered()
            if not wanted.isdisjoint(ticket.share.env_ids)
        ]
        if tickets:
            self.wait_until(lambda: all([ticket.done for ticket in tickets]), None)

    def sleep(self, seconds: float) -> None:
        self.transport.flush()
        awaited = [(line.worker, line.answered) for line in self.lines if line.busy]
        self.transport.wait(awaited, max(seconds, 0))

    def ticket(self, index: int, request: Request) -> Ticket:
        """For a request to the whole of one worker."""
        return Ticket(self.layout.everyone.shares[index], request, self.transport.encode(request))

    def _tell_all(self, request: Request) -> list[Ticket]:
        tickets = [self.ticket(index, request) for index in range(len(self.lines))]
        self.submit(tickets)
        self.wait(tickets)
        return tickets

    def _start(self, index: int) -> Line:
        return Line(self.transport.start(index, self._specs[index]), self.ledger.digest)

    def _inspect(self, index: int, now: float) -> None:
        line, block, deadlines = self.lines[index], self.layout.blocks[index], self.rules.deadlines
        if self.rules.isolates(block):
            deadlines = deadlines.backstop()
        if failure := losses.inspect(line.worker, line.answered, block, deadlines, now):
            self._lose(index, failure)

    def _lose(self, index: int, failure: Failure) -> None:
        line, block = self.lines[index], self.layout.blocks[index]
        line.worker.halt()
        line.collect()
        unanswered = line.unanswered()
        if unanswered and line.worker.progress.words[BACKED_UP] == line.answered:
            self.ledger.table.roll_back(unanswered[0].share.env_ids)
        line.worker.dismiss(0)
        failure = self._judge(index, failure)
        restarted: Sequence[int] = block
        if self._attachment:
            failure = self._settle_accounts(failure, unanswered)
            if self.rules.restart_policy.on_failure == "replay":
                failed_again = failure.verdict is Verdict.RESTART
                restarted = [it for it in block if failed_again and failure.env_id in (it, None)]

        error = self.ledger.record(failure, block, restarted)
        if error is None:
            try:
                self._replace(index, failure.cause, unanswered, restarted)
                return
            except (OSError, RuntimeError, MemoryError) as obstacle:
                error = obstacle
                error.__context__ = failure.error
        self.ledger.spoil(block, error)
        for ticket in unanswered:
            ticket.error, ticket.done = error, True
        line.ended = True

    def _settle_accounts(self, failure: Failure, unanswered: list[Ticket]) -> Failure:
        ledger = self.ledger
        if unanswered and ledger.write_failure:
            incident = ledger.journals.incident(failure, unanswered[0], ledger.table, self.rules)
            failure = replace(failure, incident=incident)
        if failure.stage is Stage.RESET and failure.verdict is not Verdict.REPLAY:
            ledger.table.episodes[failure.env_id] += 1  # That seed is not tried again.
            for ticket in unanswered[:1] if failure.streak > 1 else ():
                if ticket.request[0] == "reset" and failure.env_id in ticket.share.env_ids:
                    ticket.request[3][ticket.share.env_ids.index(failure.env_id)] = None
                    ticket.payload = self.transport.encode_builtin(ticket.request)
        return failure

    def _judge(self, index: int, failure: Failure) -> Failure:
        """Counts one more failure in a row. The count starts again if it is fatal."""
        streaks: Any = self._blameless_deaths
        culprit = failure.env_id if self._attachment else None
        retried = self._attachment is None
        if culprit is not None:
            streaks, index = self.ledger.table.failure_streaks, culprit
            retried = bool(self.ledger.table.retrying[culprit])
        elif self._attachment and self.lines[index].answered > 2:
            streaks[index] = 0  # It had done more than attach and take over.
        streak = int(streaks[index]) + 1
        retried |= culprit is None and streak > _BLAMELESS_REPLAYS
        verdict = self.rules.restart_policy.decide(streak, retried)
        streaks[index] = 0 if verdict is Verdict.RAISE else streak
        if culprit is not None:
            self.ledger.table.retrying[culprit] = verdict is Verdict.REPLAY
        return replace(failure, streak=streak, verdict=verdict)

    def _replace(
        self, index: int, cause: str, unanswered: list[Ticket], restarted: Sequence[int]
    ) -> None:
        """Those of its environments that are in use, and not `restarted`, are replayed."""
        block, ledger = self.layout.blocks[index], self.ledger
        line = self._start(index)
        if self._attachment:
            where = slice(block.start, block.stop)
            in_use = [env_id for env_id in block if env_id not in ledger.need_reset]
            resetting = [it.share.env_ids for it in unanswered if it.request[0] == "reset"]
            in_use += set(restarted).intersection(chain(*resetting)).difference(in_use)
            replayed = set(in_use).difference(restarted)
            episodes = ledger.journals.episodes(replayed) if replayed else {}
            lost = {env_id - block.start: episodes.get(env_id) for env_id in in_use}
            line.note = self.lines[index].note
            variable = ledger.table.observations.read_variable(block)
            line.submit(self.ticket(index, self._attachment))
            line.submit(
                self.ticket(index, ("take_over", ledger.histories[where], variable, lost, cause))
            )
            unanswered = [t for t in unanswered if t.request[0] not in ("attach", "take_over")]
        for ticket in unanswered:
            line.submit(ticket)
        self.lines[index] = line
