"""Serves each environment of a pool to a user of its own, who takes one episode at a time."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple, Unpack

from gymnasium.error import ResetNeeded

from stepwell._backends.handle import Future
from stepwell._backends.wakeup import Wakeup
from stepwell._buffers.actions import OnePerEnv
from stepwell._buffers.copying import copy_value
from stepwell._errors import EpisodeLostError
from stepwell._pool.batch import overflows_of
from stepwell._pool.closing import log_all
from stepwell._pool.multi_agent_batch import MultiAgentBatch
from stepwell._pool.options import PoolOptions
from stepwell._pool.pool import EnvFactory, Pool

_GONE = -1


@dataclass(slots=True)
class EnvUse:
    """One user's use of one environment."""

    env_id: int
    restarts: int | None = None
    """How often the environment had been restarted at this user's last reset, if there was one."""
    interruptions: int | None = None
    """How many failures it had had at this user's last `call`, which no replay would repeat."""


class Prepared(NamedTuple):
    """A command that is ready to be started, and the function that reads its result."""

    future: Future
    result: Callable[[], Any]


class OneByOnePool(Pool):
    """Runs commands for single environments, and gives their results as the environment would.

    An environment may have one command at a time. A lost episode is an error, and never a row that
    stands in for a step, since its user would take that for a real end.
    """

    def __init__(self, env_fns: Iterable[EnvFactory], **options: Unpack[PoolOptions]) -> None:
        # A reset must not replace the instance that its user has just called.
        self._recycle_after = options.get("recycle_after")
        if self._recycle_after:
            options["recycle_after"] = sys.maxsize
        super().__init__(env_fns, **options)
        self._resets = [0] * self.num_envs
        self._subsets = [self._partition.select([env_id]) for env_id in range(self.num_envs)]

    def prepare_reset(self, use: EnvUse, seed: int | None, options: Any) -> Prepared:
        (future,) = self._commands.reset(self._subsets[use.env_id], [seed], [options])
        return Prepared(future, partial(self._reset_result, use, future, seed))

    def prepare_step(self, use: EnvUse, action: Any) -> Prepared:
        if use.restarts is None:
            raise ResetNeeded("reset the environment before its first step in this lease")
        self._check_episode(use)
        actions = [action] if self._agents else OnePerEnv([action])
        (future,) = self._step_futures(self._subsets[use.env_id], actions)
        return Prepared(future, partial(self._step_result, use, future))

    def prepare_call(
        self, use: EnvUse, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], lasts: bool
    ) -> Prepared:
        """Prepare a `call` or, if its effect `lasts` for later instances, a `broadcast`."""
        self._check_episode(use)
        build = self._commands.broadcast if lasts else self._commands.call
        (future,) = build(self._subsets[use.env_id], name, args, kwargs)
        return Prepared(future, partial(self._call_result, use, future))

    def prepare_recycling(self, env_id: int) -> Prepared | None:
        """Prepare to close an instance that has had `recycle_after` episodes, between two users."""
        if not self._recycle_after or self._resets[env_id] < self._recycle_after:
            return None
        self._resets[env_id] = 0
        (future,) = self._commands.rebuild(self._subsets[env_id])
        return Prepared(future, lambda: log_all([future.error] if future.error else []))

    def start(self, futures: list[Future]) -> None:
        with self._guard:
            self._group.submit(futures)

    def wait_until(self, satisfied: Callable[[], bool], wakeup: Wakeup) -> None:
        """Take replies until `satisfied()`, which is asked again when `wakeup` is set."""
        start, self._group.wakeup = perf_counter(), wakeup
        try:
            with self._guard:
                self._group.wait_until(satisfied, None)
        finally:
            self._group.wakeup = None
            self._waited += perf_counter() - start

    def _reset_result(self, use: EnvUse, future: Future, seed: int | None) -> tuple[Any, Any]:
        use.restarts = None
        self._resets[use.env_id] += 1
        self._check_outcome(use, future)
        if seed is not None and self._states.table.episodes[use.env_id]:
            # The failure policy has gone on with another seed, which would be another task.
            raise self._lost(use, f"its reset with seed {seed} keeps failing")
        use.restarts = self._group.failures.restarts[use.env_id]
        observation, *_, info = self._transition(use, future)
        info.pop("env_failure", None)  # It is about an episode that its user has been told of.
        return observation, info

    def _step_result(self, use: EnvUse, future: Future) -> tuple[Any, ...]:
        self._check_outcome(use, future)
        return self._transition(use, future)

    def _call_result(self, use: EnvUse, future: Future) -> Any:
        self._check_outcome(use, future)
        use.interruptions = self._group.failures.interruptions[use.env_id]
        return copy_value(future.result[0]) if self.options["workers"] == 0 else future.result[0]

    def _check_outcome(self, use: EnvUse, future: Future) -> None:
        """Raise a command's error, or that the episode or the effect of a call is gone."""
        count = self._group.failures.interruptions[use.env_id]
        lacks_calls = use.interruptions not in (None, count)
        if lacks_calls:
            use.interruptions = None
            use.restarts = use.restarts if use.restarts is None else _GONE
        if future.error:
            raise future.error
        if lacks_calls:
            raise self._lost(use, "it was rebuilt without what this lease's calls had done")
        self._check_episode(use)

    def _transition(self, use: EnvUse, future: Future) -> tuple[Any, ...]:
        batch = self._batch(self._subsets[use.env_id], overflows_of([future]))
        if isinstance(batch, MultiAgentBatch):
            return next(batch.by_env())
        observation = self._states.table.buffers.observations.read_one(use.env_id)
        reward = batch.rewards[0] if self.reward_space else batch.rewards.item()
        flags = batch.terminated.item(), batch.truncated.item()
        return observation, reward, *flags, batch.info_list[0]

    def _check_episode(self, use: EnvUse) -> None:
        """Raise if the episode that this user began is gone."""
        restarts = self._group.failures.restarts[use.env_id]
        if use.restarts is not None and (
            use.restarts != restarts or use.env_id in self._states.need_reset
        ):
            raise self._lost(use, "it has lost its episode")

    def _lost(self, use: EnvUse, what: str) -> EpisodeLostError:
        cause = self._states.need_reset.get(use.env_id) or self._group.failures.causes[use.env_id]
        error = EpisodeLostError(f"environment {use.env_id} must be reset, since {what} ({cause})")
        error.env_id, use.interruptions = use.env_id, None  # Its user starts again.
        return error
