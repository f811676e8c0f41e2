"""Handles an environment's exception in its worker, and brings lost environments back."""

from functools import cached_property, partial

from stepwell._buffers.copying import copy_value
from stepwell._buffers.table import Schema, Table
from stepwell._errors import WorkerDiedError, log
from stepwell._protocol.config import WorkerConfig
from stepwell._protocol.deadlines import Stage
from stepwell._protocol.failures import STEPS_THAT_END_A_STREAK, FailureAction
from stepwell._protocol.replies import Event, Failure, Replayed, cause_of
from stepwell._protocol.state import Episode, FailedCall, Reproducer
from stepwell._protocol.status import Status
from stepwell._worker.envs.exits import as_failure
from stepwell._worker.envs.managed import ManagedEnv
from stepwell._worker.recovery.failure_states import FailureStates
from stepwell._worker.recovery.journal import Journal
from stepwell._worker.recovery.replayer import Replayer, divergence

_KILLED = -9


def was_killed(error: BaseException) -> bool:
    """Return whether a process got SIGKILL. That comes from outside, and is no replay's fault."""
    return isinstance(error, WorkerDiedError) and error.exitcode == _KILLED


class FailureHandler:
    """Asks the failure policy what to do, and then replays, restarts or reports.

    Attributes:
        unreported: By row, the causes of restarts that the next infos must carry.
        replayed: The rows that have been replayed, and have yet to get past their failure.
        steps_to_go: By row, how many more good steps will end its failures in a row.
    """

    def __init__(
        self,
        envs: list[ManagedEnv],
        table: Table,
        schema: Schema,
        config: WorkerConfig,
        status: Status,
        events: list[Event],
        journal: Journal | None,
    ) -> None:
        self.states = FailureStates(table)
        self.unreported: dict[int, str] = {}
        self.replayed = self.states.replayed_rows()
        self.steps_to_go = dict.fromkeys(self.states.rows_with_streaks(), STEPS_THAT_END_A_STREAK)
        self._envs = envs
        self._schema = schema
        self._config = config
        self._policy = config.failure_policy
        self._status = status
        self._events = events
        self._journal = journal
        self._waited = 0.0
        self._waited_at_failure: dict[int, float] = {}

    @cached_property
    def replayer(self) -> Replayer:
        return Replayer(self._schema)

    def handle(self, row: int, error: Exception, call: FailedCall) -> FailureAction:
        """Act on an exception. After `REPLAY`, the failed call is to be made again."""
        env, activity = self._envs[row], self._status.activity()
        action, streak, self.states[row] = self._policy.after_failure(self.states[row])
        stage = activity.stage if activity else None
        failure = Failure(env.env_id, stage, error, streak, action, self._reproducer(row, call))
        self._events.append(failure)
        if action is not FailureAction.RAISE:
            self.steps_to_go[row] = STEPS_THAT_END_A_STREAK
            self._wait_out(row, failure)
        if action is FailureAction.REPLAY:
            self.replayed.add(row)
            is_ready = self._replay_up_to(row, call, failure.cause)
            return action if is_ready else FailureAction.RESTART
        if action is FailureAction.RESTART:
            self.restart(row, failure.cause)
        else:
            self._abandon_episode(row)
            self.unreported.pop(row, None)
            env.after_raised_failure()
        return action

    def restart(self, row: int, cause: str) -> None:
        """Give up a row's episode and its instance."""
        self._abandon_episode(row)
        self.unreported[row] = cause
        self._envs[row].drop_instance()

    def replay_or_restart(self, row: int, episode: Episode | str, cause: str) -> bool:
        """Replay a row's episode, or else restart the row. Return whether it was replayed."""
        obstacle = self.replay(row, episode)
        self._events.append(Replayed(self._envs[row].env_id, obstacle))
        if obstacle:
            self.restart(row, f"{cause}; it could not be replayed, because {obstacle}")
        return not obstacle

    def replay(
        self, row: int, episode: Episode | str, reuses: bool = False, kills: int = 0
    ) -> str | None:
        """Bring an instance to where the episode is, or return why that can't be done.

        The instance is a new one, unless the caller `reuses` the present one. `kills` says how
        often this replay has lost the instance's own process already.
        """
        if isinstance(episode, str):
            return episode
        env = self._envs[row]
        try:
            instance = env.instance_for_replay(episode, reuses)
            same = self.replayer.run(instance, episode, partial(self._status.begin, row))
            if same:
                env.carrier.confirm_replay(instance)
        except BaseException as raised:
            error, policy = as_failure(raised), self._policy
            if not (was_killed(error) and policy.restarts and kills < policy.replays_in_a_row):
                return f"running its episode again raised {cause_of(error)}"
            self._events.append(Failure(env.env_id, None, error, kills + 1, FailureAction.REPLAY))
            env.drop_instance()
            return self.replay(row, episode, kills=kills + 1)
        if not same:
            return divergence(len(episode.actions))
        assert self._journal is not None
        self._journal.adopt(row, episode)
        return None

    def note_recovered(self, rows: set[int]) -> None:
        """Record that these replayed rows have got past their failures."""
        for row in rows:
            self.states[row] = self._policy.after_recovery(self.states[row])
        self.replayed -= rows

    def note_good_steps(self, rows: set[int]) -> None:
        """Count a real step of each of these rows towards the end of its failures in a row."""
        for row in rows & self.steps_to_go.keys():
            self.steps_to_go[row] -= 1
            if not self.steps_to_go[row]:
                del self.steps_to_go[row]
                self.states.end_streak(row)

    def _wait_out(self, row: int, failure: Failure) -> None:
        """Wait out a row's delay, less what it has waited for block-mates in the same outage."""
        shared = self._waited - self._waited_at_failure.get(row, self._waited)
        if (seconds := self._policy.delay(failure.streak) - shared) > 1e-6:
            # The failure itself is logged only with the reply, which may be an outage away.
            message = "Environment %d has failed %d times in a row, and waits %g s: %s"
            log.warning(message, failure.env_id, failure.streak, seconds, failure.cause)
            self._status.wait(seconds)
            self._waited += seconds
        self._waited_at_failure[row] = self._waited

    def _abandon_episode(self, row: int) -> None:
        self._envs[row].carrier.keep()
        self.replayed.discard(row)
        self.states[row] = self._policy.after_failed_replay(self.states[row])
        if self._journal:
            self._journal.forget(row)

    def _reproducer(self, row: int, call: FailedCall) -> Reproducer | str | None:
        if not (self._journal and self._config.writes_failure_files):
            return None
        env = self._envs[row]
        if call.reset is not None:
            call = call._replace(reset=call.reset._replace(seed=env.seed_for(call.reset.seed)))
        return self._journal.reproducer(row, env.history, call, env.carrier.latest)

    def _replay_up_to(self, row: int, call: FailedCall, cause: str) -> bool:
        """Bring a new instance to just before the failed call, and return whether that worked."""
        env = self._envs[row]
        assert self._journal is not None
        episode = self._journal.episode(row, env.history.settings)
        seeded = call.reset is not None and env.seed_for(call.reset.seed) is not None
        # The episode before a seeded reset is replayed only to find state that outlives it.
        if (seeded and (env.has_left_episode or isinstance(episode, str))) or (
            call.reset is not None and isinstance(episode, Episode) and episode.borrowed
        ):
            env.carrier.keep()
            env.drop_instance()
            self._events.append(Replayed(env.env_id, None))
        else:
            if not self.replay_or_restart(row, episode, cause):
                return False
            if call.reset is not None and not self._repeat_last_step(row, call, cause):
                return False
        if call.reset is not None and call.reset.seed is None:
            env.episode[0] -= 1
        return True

    def _repeat_last_step(self, row: int, call: FailedCall, cause: str) -> bool:
        try:
            for action in call.actions:
                self._status.begin(row, Stage.STEP)
                self._envs[row].live().step(copy_value(action))
        except BaseException as raised:
            as_failure(raised)
            self.restart(row, cause)
            return False
        return True
