"""Reports an environment's exception to the pool, and replays or restarts it as that decides."""

from collections.abc import Generator
from functools import cached_property, partial
from time import perf_counter
from typing import TypeAlias, TypeVar

from stepwell._buffers.copying import copy_value
from stepwell._buffers.table import RECOVERY_COLUMNS, Schema, Table
from stepwell._errors import log, was_killed
from stepwell._protocol.commands import Recover
from stepwell._protocol.deadlines import Stage
from stepwell._protocol.failures import STEPS_THAT_END_A_STREAK, FailureAction, FailureStates
from stepwell._protocol.replies import Event, Failure, GaveUp, Replayed, Stopped, cause_of
from stepwell._protocol.starts import Starts
from stepwell._protocol.state import Episode, FailedCall
from stepwell._protocol.status import Status
from stepwell._worker.envs.exits import as_failure
from stepwell._worker.envs.managed import ManagedEnv
from stepwell._worker.recovery.replayer import Replayer, divergence

_Result = TypeVar("_Result")

Pausable: TypeAlias = Generator[Stopped, Recover, _Result]
"""A part of a command that may pause it: it yields a failure, and is sent the pool's decision."""


class Recoverer:
    """Brings a block's environments back, and notes when each has got past its failures.

    Attributes:
        unreported: By row, the causes of restarts that the next infos must carry.
        replayed: The rows that have been replayed, and have yet to get past their failure.
        steps_to_go: By row, how many more good steps will end its failures in a row.
        paused_seconds: How long the block has waited for the pool's decisions, in all.
    """

    def __init__(
        self,
        envs: list[ManagedEnv],
        table: Table,
        schema: Schema,
        status: Status,
        events: list[Event],
        starts: Starts | None,
    ) -> None:
        self.states = FailureStates(table.columns)
        self.unreported: dict[int, str] = {}
        self.replayed = self.states.replayed_rows()
        self.steps_to_go = dict.fromkeys(self.states.rows_with_streaks(), STEPS_THAT_END_A_STREAK)
        self.paused_seconds = 0.0
        self._envs = envs
        self._columns = {it: table.columns[it] for it in RECOVERY_COLUMNS if it in table.columns}
        self._schema = schema
        self._status = status
        self._events = events
        self._starts = starts
        self._waited = 0.0
        self._waited_at_failure: dict[int, float] = {}

    @cached_property
    def replayer(self) -> Replayer:
        return Replayer(self._schema)

    def failure(self, row: int, raised: BaseException) -> Failure:
        """Return the failure for what a row's present call has raised."""
        activity = self._status.activity()
        stage = activity.stage if activity else None
        return Failure(self._envs[row].env_id, stage, as_failure(raised))

    def recover(self, row: int, failure: Failure, call: FailedCall) -> Pausable[FailureAction]:
        """Do as the pool decides. After `REPLAY`, the failed call is to be made again."""
        env = self._envs[row]
        if call.reset is not None and self._starts:
            reset = call.reset._replace(seed=env.seed_for(call.reset.seed))
            call = FailedCall(call.actions, reset, env.carrier.latest)
        recovery = yield from self._ask(row, failure, call)
        if recovery.action is FailureAction.RAISE:
            self._events.append(GaveUp(env.env_id))
            self._abandon_episode(row)
            self.unreported.pop(row, None)
            env.after_raised_failure()
            return recovery.action
        self._wait_out(row, recovery, failure.cause)
        if recovery.episode is None:
            self.restart(row, failure.cause)
            return FailureAction.RESTART
        self.replayed.add(row)
        is_ready = yield from self._replay_up_to(row, recovery.episode, call, failure.cause)
        return FailureAction.REPLAY if is_ready else FailureAction.RESTART

    def restart(self, row: int, cause: str) -> None:
        """Give up a row's episode and its instance."""
        self._abandon_episode(row)
        self.unreported[row] = cause
        self._envs[row].drop_instance()

    def replay_or_restart(self, row: int, episode: Episode | str, cause: str) -> Pausable[bool]:
        """Replay a row's episode, or else restart the row. Return whether it was replayed."""
        obstacle = yield from self.replay(row, episode)
        self._events.append(Replayed(self._envs[row].env_id, obstacle))
        if obstacle:
            self.restart(row, f"{cause}; it could not be replayed, because {obstacle}")
        return not obstacle

    def replay(
        self, row: int, episode: Episode | str, reuses: bool = False, kills: int = 0
    ) -> Pausable[str | None]:
        """Bring an instance to where the episode is, or return why that can't be done.

        The instance is a new one, unless the caller `reuses` the present one. `kills` says how
        often this replay has lost the instance's own process already.
        """
        if isinstance(episode, str):
            return episode
        env = self._envs[row]
        try:
            instance = env.instance_for_replay(episode, reuses)
            if not self.replayer.run(instance, episode, partial(self._status.begin, row)):
                return divergence(len(episode.actions))
            env.carrier.confirm_replay(instance)
            return None
        except BaseException as raised:
            failure = Failure(env.env_id, None, as_failure(raised), streak=kills + 1)
        if was_killed(failure.error):
            recovery = yield from self._ask(row, failure, None)
            if recovery.action is not FailureAction.RAISE:
                env.drop_instance()
                return (yield from self.replay(row, episode, kills=kills + 1))
        return f"running its episode again raised {cause_of(failure.error)}"

    def note_recovered(self, rows: set[int]) -> None:
        """Record that these replayed rows have got past their failures."""
        for row in rows:
            self.states[row] = self.states[row].after_recovery()
        self.replayed -= rows

    def note_good_steps(self, rows: set[int]) -> None:
        """Count a real step of each of these rows towards the end of its failures in a row."""
        for row in rows & self.steps_to_go.keys():
            self.steps_to_go[row] -= 1
            if not self.steps_to_go[row]:
                del self.steps_to_go[row]
                self.states.end_streak(row)

    def _ask(self, row: int, failure: Failure, call: FailedCall | None) -> Pausable[Recover]:
        start = perf_counter()
        recovery = yield Stopped(failure, call, self._columns)
        self.paused_seconds += perf_counter() - start
        self.states[row] = recovery.state
        if recovery.state.streak:
            self.steps_to_go[row] = STEPS_THAT_END_A_STREAK
        return recovery

    def _wait_out(self, row: int, recovery: Recover, cause: str) -> None:
        """Wait out a row's delay, less what it has waited for block-mates in the same outage."""
        shared = self._waited - self._waited_at_failure.get(row, self._waited)
        if (seconds := recovery.delay - shared) > 1e-6:
            message = "Environment %d has failed %d times in a row, and waits %g s: %s"
            log.warning(message, self._envs[row].env_id, recovery.state.streak, seconds, cause)
            self._status.wait(seconds)
            self._waited += seconds
        self._waited_at_failure[row] = self._waited

    def _abandon_episode(self, row: int) -> None:
        self._envs[row].carrier.keep()
        self.replayed.discard(row)
        self.states[row] = self.states[row].after_failed_replay()
        if self._starts:
            self._starts.forget(row)

    def _replay_up_to(
        self, row: int, episode: Episode | str, call: FailedCall, cause: str
    ) -> Pausable[bool]:
        """Bring a new instance to just before the failed call, and return whether that worked."""
        env = self._envs[row]
        seeded = call.reset is not None and call.reset.seed is not None
        # The episode before a seeded reset is replayed only to find state that outlives it.
        if (seeded and (env.has_left_episode or isinstance(episode, str))) or (
            call.reset is not None and isinstance(episode, Episode) and episode.borrowed
        ):
            env.carrier.keep()
            env.drop_instance()
            self._events.append(Replayed(env.env_id, None))
            return True
        if not (yield from self.replay_or_restart(row, episode, cause)):
            return False
        try:
            for action in call.actions if call.reset is not None else ():
                self._status.begin(row, Stage.STEP)
                env.live().step(copy_value(action))
        except BaseException as raised:
            as_failure(raised)
            self.restart(row, cause)
            return False
        return True
