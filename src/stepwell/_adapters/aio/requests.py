"""Turns a lease's calls into requests to the pool, and their results into the environment's own.

A request is a generator that the driver's thread runs. It yields each future that it awaits, and
returns its result. A lost episode is an error, and never a row that stands in for a step, since the
lease's user would take that for a real end.
"""

from collections.abc import Generator, Mapping, Sequence
from typing import Any, TypeAlias

from gymnasium.error import ResetNeeded

from stepwell import Batch, EnvStatus, MultiAgentBatch, PendingCall, Pool, StepwellError
from stepwell.adapting import OnePerEnv, Tree, copy_value

Request: TypeAlias = Generator[PendingCall[Any], None, Any]

_GONE = -1


class EpisodeLostError(StepwellError, RuntimeError):
    """A failure has cost a lease of `stepwell.aio.Pool` its episode. The message has the cause.

    The lease still holds its environment, and can reset it to try again.

    Attributes:
        env_id: The environment.
    """

    __module__ = "stepwell.aio"

    env_id: int | None = None


class EnvUse:
    """Makes the requests of one lease or broadcast, and notices when its episode is lost.

    Attributes:
        resets: How many resets this user has made.
    """

    def __init__(self, pool: Pool, observations: Tree, env_id: int) -> None:
        self.env_id, self.resets = env_id, 0
        self._pool, self._observations = pool, observations
        self._as_batch = OnePerEnv if pool.possible_agents is None else list
        self._restarts: int | None = None
        """How often the environment had been restarted at this user's last reset, if any."""
        self._interruptions: int | None = None
        """How many failures it had had at this user's last `call`, which no replay would repeat."""
        self._status: EnvStatus
        """As of this user's latest result."""

    def reset(self, seed: int | None, options: Any) -> Request:
        yield (future := self._pool.send_reset([self.env_id], seed=[seed], options=[options]))
        self._restarts = None
        self.resets += 1
        batch, status = self._result(future), self._status
        if seed is not None and status.episodes_since_seed:
            # The failure policy has gone on with another seed, which would be another task.
            raise self._lost(f"its reset with seed {seed} keeps failing")
        self._restarts = status.restarts
        observation, *_, info = self._transition(batch)
        info.pop("env_failure", None)  # It is about an episode that its user has been told of.
        return observation, info

    def step(self, action: Any) -> Request:
        if self._restarts is None:
            raise ResetNeeded("reset the environment before its first step in this lease")
        # A restart since the latest result shows in the result of this step.
        self._check_episode(self._status.restarts)
        yield (future := self._pool.send(self._as_batch([action]), [self.env_id]))
        return self._transition(self._result(future))

    def call(
        self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], repeat: bool
    ) -> Request:
        pool = self._pool
        self._check_episode(pool.status(self.env_id).restarts)
        yield (future := pool.send_call(name, args, kwargs, env_ids=[self.env_id], repeat=repeat))
        (result,) = self._result(future)
        self._interruptions = self._status.interruptions
        return copy_value(result) if pool.options["workers"] == 0 else result

    def _result(self, future: PendingCall[Any]) -> Any:
        """Return a future's result. Raise if it failed, or the episode or a call was lost."""
        status = self._status = self._pool.status(self.env_id)
        lacks_calls = self._interruptions not in (None, status.interruptions)
        if lacks_calls:
            self._interruptions = None
            self._restarts = None if self._restarts is None else _GONE
        result = future.result()
        if lacks_calls:
            raise self._lost("it was rebuilt without what this lease's calls had done")
        self._check_episode(status.restarts)
        return result

    def _transition(self, batch: Batch) -> tuple[Any, ...]:
        if isinstance(batch, MultiAgentBatch):
            return next(batch.by_env())
        reward = batch.rewards[0] if self._pool.reward_space else batch.rewards.item()
        flags = batch.terminated.item(), batch.truncated.item()
        return self._observations.row(batch.obs, 0), reward, *flags, batch.info_list[0]

    def _check_episode(self, restarts: int) -> None:
        """Raise if the episode that this user began is gone."""
        if self._restarts is not None and (
            self._restarts != restarts or self.env_id in self._pool.needs_reset
        ):
            raise self._lost("it has lost its episode")

    def _lost(self, what: str) -> EpisodeLostError:
        env_id, self._interruptions = self.env_id, None  # Its user starts again.
        cause = self._pool.needs_reset.get(env_id) or self._pool.status(env_id).cause
        error = EpisodeLostError(f"environment {env_id} must be reset, since {what} ({cause})")
        error.env_id = env_id
        return error
