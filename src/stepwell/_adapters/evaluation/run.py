"""The loop of an evaluation: starts episodes, asks the policy, and takes in what has ended."""

from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepwell._adapters.evaluation.episodes import Episode, Outcome
from stepwell._adapters.evaluation.schedule import Schedule
from stepwell._backends.handle import Future
from stepwell._backends.losses import was_in_policy
from stepwell._envs.whole_games import GAME_LENGTH
from stepwell._errors import log
from stepwell._pool.episode_pool import EpisodePool
from stepwell._rollouts.actors import actions_of
from stepwell._rollouts.success import either

Policy = Callable[[Any, NDArray[np.int64], NDArray[np.bool_]], Any]

_SHORTEST_WAIT = 0.001


@dataclass(frozen=True)
class Method:
    """How episodes are to be played."""

    policy: Policy
    is_chunked: bool
    in_workers: bool
    in_lock_step: bool


class Run:
    """Serves each worker as soon as it has nothing to do or, in lock step, all of them together."""

    def __init__(
        self,
        pool: EpisodePool,
        method: Method,
        episodes: list[Episode],
        schedule: Schedule,
        on_outcome: Callable[[int, Outcome], None],
    ) -> None:
        self._pool, self._method, self._episodes = pool, method, episodes
        self._schedule, self._on_outcome = schedule, on_outcome
        self._busy: dict[int, Future] = {}
        """By worker, its one command."""
        self._successes: dict[int, bool | None] = {}
        self._starts = np.zeros(pool.num_envs, np.bool_)
        self._failures_at_start: dict[int, tuple[int, int]] = {}
        self._policy_seconds = 0.0
        self._survives_failures = pool.options["on_failure"] != "raise"

    def run(self) -> None:
        while not self._schedule.is_done:
            self._start_episodes()
            if not (self._method.in_lock_step and self._busy):
                self._act()
            self._wait()
            for worker in [it for it, future in self._busy.items() if future.done]:
                self._take(self._busy.pop(worker))
            for env_id in self._pool.awaiting_reset(self._idle_envs()):
                if env_id in self._schedule.running:
                    self._lose(env_id)

    def _idle_envs(self) -> list[int]:
        blocks = enumerate(self._pool.blocks)
        return [env_id for worker, block in blocks if worker not in self._busy for env_id in block]

    def _start_episodes(self) -> None:
        if env_ids := self._schedule.assign(self._idle_envs()):
            episodes = [self._episodes[self._schedule.running[it]] for it in env_ids]
            seeds, options = [it.seed for it in episodes], [it.options for it in episodes]
            for env_id in env_ids:
                self._successes[env_id] = None
                self._failures_at_start[env_id] = self._failures(env_id)
            self._note(self._pool.start_resets(env_ids, seeds, options))

    def _act(self) -> None:
        pool, method = self._pool, self._method
        env_ids = [it for it in self._idle_envs() if it in self._schedule.running]
        if not env_ids:
            return
        if method.in_workers:
            self._note(pool.start_policy(env_ids, method.policy, method.is_chunked))
            return
        obs, start = pool.observe(env_ids), perf_counter()
        actions = actions_of(method.policy(obs, np.array(env_ids), self._starts[env_ids]))
        self._policy_seconds = perf_counter() - start
        start_steps = pool.start_chunks if method.is_chunked else pool.start_step
        try:
            self._note(start_steps(env_ids, actions))
        except ValueError as error:
            if type(actions) is tuple:
                error.add_note("The policy returned a tuple. Of SB3's predict, return item 0.")
            raise

    def _note(self, futures: list[Future]) -> None:
        self._busy.update({future.part.worker: future for future in futures})

    def _wait(self) -> None:
        futures = self._busy.values()

        def all_are_done() -> bool:
            return all([it.done for it in futures]) or any([it.error for it in futures])

        if self._method.in_lock_step or len(futures) <= 1:
            self._pool.wait_until(all_are_done)
            return
        self._pool.wait_until(lambda: any([it.done for it in futures]))
        # Waiting for the others pays if that takes less time than another call of the policy.
        if self._policy_seconds > _SHORTEST_WAIT:
            self._pool.wait_until(all_are_done, self._policy_seconds)

    def _take(self, future: Future) -> None:
        if error := future.error:
            if self._survives_failures and self._pool.failures.has_given_up_on(error):
                return  # Its environments now await a reset.
            raise error
        for env_id, success, info, is_lost, is_at_start in self._pool.progress(future):
            self._starts[env_id] = is_at_start
            self._successes[env_id] = success = either(self._successes[env_id], success)
            if is_lost:
                self._lose(env_id)
            elif info is not None:
                totals = info.pop("episode")
                length = int(info.pop(GAME_LENGTH, totals["l"]))
                outcome = Outcome(totals["r"], totals["dr"], length, success, info)
                self._on_outcome(self._schedule.finish(env_id), outcome)

    def _lose(self, env_id: int) -> None:
        failures = self._pool.failures
        error = failures.last_errors.get(env_id)
        if error and (was_in_policy(error) or not self._survives_failures):
            if self._survives_failures and self._schedule.lose_to_policy(env_id):
                return
            raise error
        (own, unexplained), before = self._failures(env_id), self._failures_at_start[env_id]
        index = self._schedule.lose(env_id, own > before[0], unexplained == before[1])
        if index is None:
            return
        seed, cause = self._episodes[index].seed, failures.causes[env_id]
        log.warning("Episode %d (seed %d) keeps failing, and is given up: %s", index, seed, cause)
        self._on_outcome(index, Outcome(error=cause))

    def _failures(self, env_id: int) -> tuple[int, int]:
        """Return how many failures an environment has caused, and had that none had caused."""
        failures = self._pool.failures
        return failures.caused[env_id], failures.unexplained[env_id]
