"""What a shard does about an environment that has failed, or that it has to bring back."""

from functools import cached_property, partial

from stepwell._schema.snapshot import snapshot
from stepwell._schema.table import Schema, Table
from stepwell._shard.incident import Attempt, Incident, reconstruct
from stepwell._shard.journal import Episode, Journal
from stepwell._shard.messages import Event, Failure, Replay, Rules
from stepwell._shard.progress import Progress
from stepwell._shard.rehearsal import Rehearsal
from stepwell._shard.slot import Slot
from stepwell._supervisor.deadlines import Stage
from stepwell._supervisor.restarts import Verdict


class Recovery:
    """Turns the supervisor's verdicts into deeds.

    Attributes:
        unreported: By row, the causes of restarts that the next infos must carry.
        retrying: The rows that have been replayed, and have yet to get past their failure.
    """

    def __init__(
        self,
        slots: list[Slot],
        table: Table,
        schema: Schema,
        rules: Rules,
        progress: Progress,
        events: list[Event],
        journal: Journal | None,
    ) -> None:
        self.unreported: dict[int, str] = {}
        self.retrying = set(table.retrying.nonzero()[0].tolist())
        self._slots = slots
        self._table = table
        self._schema = schema
        self._rules = rules
        self._progress = progress
        self._events = events
        self._journal = journal

    @cached_property
    def rehearsal(self) -> Rehearsal:
        return Rehearsal(self._schema)

    def judge(self, row: int, error: Exception, attempt: Attempt) -> Verdict:
        """After `REPLAY`, the slot is ready for the failed call to be made again."""
        slot, table, activity = self._slots[row], self._table, self._progress.activity()
        table.failure_streaks[row] += 1
        streak = int(table.failure_streaks[row])
        verdict = self._rules.restart_policy.decide(streak, retried=row in self.retrying)
        stage = activity.stage if activity else None
        failure = Failure(slot.env_id, stage, error, streak, verdict, self._incident(row, attempt))
        self._events.append(failure)
        if verdict is Verdict.REPLAY:
            self.retrying.add(row)
            table.retrying[row] = True
            if self._prepare_again(row, attempt, failure.cause):
                return verdict
            return Verdict.RESTART
        if verdict is Verdict.RESTART:
            self.restart(row, failure.cause)
        else:
            self._abandon_episode(row)
            self.unreported.pop(row, None)
            table.failure_streaks[row] = 0
            slot.distrust()
        return verdict

    def restart(self, row: int, cause: str) -> None:
        self._abandon_episode(row)
        self.unreported[row] = cause
        self._slots[row].discard()

    def replay(self, row: int, episode: Episode | str, cause: str) -> bool:
        """Restarts the environment if it can't be replayed."""
        obstacle = self.rehearse(row, episode)
        self._events.append(Replay(self._slots[row].env_id, obstacle))
        if obstacle:
            self.restart(row, f"{cause}; it could not be replayed, because {obstacle}")
        return not obstacle

    def rehearse(self, row: int, episode: Episode | str) -> str | None:
        """Brings a new instance to where the episode is, or says why that can't be done."""
        if isinstance(episode, str):
            return episode
        try:
            instance = self._slots[row].begin_again(episode.settings)
            same = self.rehearsal.run(instance, episode, partial(self._progress.begin, row))
        except Exception as error:
            return f"running its episode again raised {Failure(None, None, error).cause}"
        if not same:
            return (
                f"the same reset and {len(episode.actions):,} actions gave other observations, "
                "rewards or flags"
            )
        assert self._journal is not None
        self._journal.adopt(row, episode)
        return None

    def forgive(self, rows: set[int]) -> None:
        """A failure that a replay has undone is no longer one in a row."""
        for row in rows:
            self._table.retrying[row] = False
            self._table.failure_streaks[row] = max(self._table.failure_streaks[row] - 1, 0)
        self.retrying -= rows

    def _abandon_episode(self, row: int) -> None:
        self.retrying.discard(row)
        self._table.retrying[row] = False
        if self._journal:
            self._journal.forget(row)

    def _incident(self, row: int, attempt: Attempt) -> Incident | str | None:
        if not (self._journal and self._rules.reports_incidents):
            return None
        slot = self._slots[row]
        if attempt.reset is not None:
            attempt = attempt._replace(
                reset=attempt.reset._replace(seed=slot.seed_for(attempt.reset.seed))
            )
        return reconstruct(self._journal, row, slot.history.settings, attempt)

    def _prepare_again(self, row: int, attempt: Attempt, cause: str) -> bool:
        slot = self._slots[row]
        assert self._journal is not None
        episode = self._journal.episodes({row: slot.history.settings})[row]
        seeded = attempt.reset is not None and slot.seed_for(attempt.reset.seed) is not None
        # The episode before a seeded reset is replayed only to find state that outlives it.
        if seeded and (self._rules.prefetch or isinstance(episode, str)):
            slot.discard()
            self._events.append(Replay(slot.env_id, None))
        else:
            if not self.replay(row, episode, cause):
                return False
            if attempt.reset is not None and not self._repeat_last_step(row, attempt, cause):
                return False
        if attempt.reset is not None and attempt.reset.seed is None:
            slot.episode[0] -= 1
        return True

    def _repeat_last_step(self, row: int, attempt: Attempt, cause: str) -> bool:
        try:
            for action in attempt.actions:
                self._progress.begin(row, Stage.STEP)
                self._slots[row].live().step(snapshot(action))
        except Exception:
            self.restart(row, cause)
            return False
        return True
