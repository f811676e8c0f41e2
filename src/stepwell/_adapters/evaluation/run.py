"""The loop of an evaluation: starts episodes, asks the policy, and takes in what has ended."""

from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepwell import EnvStatus, PendingCall, Pool, Progress
from stepwell._adapters.evaluation.episodes import Episode, Outcome
from stepwell._adapters.evaluation.schedule import Schedule
from stepwell._adapters.evaluation.whole_games import GAME_LENGTH
from stepwell._adapters.logs import log

Policy = Callable[[Any, NDArray[np.int64], NDArray[np.bool_]], Any]

_SHORTEST_WAIT = 0.001


@dataclass(frozen=True)
class Method:
    """Holds the policy of an evaluation, and says where and how it is called."""

    policy: Policy
    is_chunked: bool
    in_workers: bool
    in_lock_step: bool


class Run:
    """Plays an evaluation's episodes on a pool.

    It serves each worker as soon as that has nothing to do or, in lock step, all of them together.
    """

    def __init__(
        self,
        pool: Pool,
        method: Method,
        episodes: list[Episode],
        schedule: Schedule,
        on_outcome: Callable[[int, Outcome], None],
    ) -> None:
        self._pool, self._method, self._episodes = pool, method, episodes
        self._schedule, self._on_outcome = schedule, on_outcome
        self._busy: dict[int, PendingCall[Any]] = {}
        """By block, the future of its one request."""
        self._successes: dict[int, bool | None] = {}
        self._starts = np.zeros(pool.num_envs, np.bool_)
        self._at_start: dict[int, EnvStatus] = {}
        self._policy_seconds = 0.0
        self._survives_failures = pool.options["on_failure"] != "raise"

    def run(self) -> None:
        while not self._schedule.is_done:
            self._start_episodes()
            if not (self._method.in_lock_step and self._busy):
                self._act()
            done = set(self._wait())
            for block in [it for it, future in self._busy.items() if future in done]:
                self._take_result(block)
            if needs_reset := self._pool.needs_reset:
                for env_id in self._idle_envs():
                    if env_id in needs_reset and env_id in self._schedule.running:
                        self._lose(env_id)

    def _idle_envs(self) -> list[int]:
        blocks = enumerate(self._pool.blocks)
        return [env_id for index, block in blocks if index not in self._busy for env_id in block]

    def _start_episodes(self) -> None:
        pool = self._pool
        if not (started := set(self._schedule.assign(self._idle_envs()))):
            return
        self._successes |= dict.fromkeys(started)
        self._at_start |= {env_id: pool.status(env_id) for env_id in started}
        with pool.together():
            for index, block in enumerate(pool.blocks):
                if env_ids := [it for it in block if it in started]:
                    episodes = [self._episodes[self._schedule.running[it]] for it in env_ids]
                    seeds, options = [it.seed for it in episodes], [it.options for it in episodes]
                    self._busy[index] = pool.send_reset(env_ids, seed=seeds, options=options)

    def _act(self) -> None:
        pool, method = self._pool, self._method
        env_ids = [it for it in self._idle_envs() if it in self._schedule.running]
        if not env_ids:
            return
        if method.in_workers:
            self._busy |= pool.send_play(method.policy, env_ids, chunked=method.is_chunked)
            return
        obs, start = pool.observe(env_ids), perf_counter()
        actions = method.policy(obs, np.array(env_ids), self._starts[env_ids])
        self._policy_seconds = perf_counter() - start
        try:
            self._busy |= pool.send_play(actions, env_ids, chunked=method.is_chunked)
        except ValueError as error:
            if type(actions) is tuple:
                error.add_note("The policy returned a tuple. Of SB3's predict, return item 0.")
            raise

    def _wait(self) -> list[PendingCall[Any]]:
        futures = list(self._busy.values())
        if self._method.in_lock_step or len(futures) <= 1:
            return self._pool.wait(futures)
        done = self._pool.wait(futures, 1)
        # Waiting for the others pays if that takes less time than another call of the policy.
        if self._policy_seconds > _SHORTEST_WAIT:
            return self._pool.wait(futures, timeout=self._policy_seconds)
        return done

    def _take_result(self, block: int) -> None:
        pool = self._pool
        try:
            result = self._busy.pop(block).result()
        except Exception as error:
            statuses = map(pool.status, pool.blocks[block])
            if self._survives_failures and any(it.given_up is error for it in statuses):
                return  # Its environments now await a reset.
            raise
        if isinstance(result, list):
            for progress in result:
                self._record_progress(progress)
            return
        for env_id in result.env_ids.tolist():
            self._starts[env_id] = True
            # After failures, the pool goes on with another seed, which is another episode.
            if pool.status(env_id).episodes_since_seed:
                self._lose(env_id)

    def _record_progress(self, progress: Progress) -> None:
        env_id, success, info, is_at_start = progress
        self._starts[env_id] = is_at_start
        if success is not None:
            self._successes[env_id] = self._successes[env_id] or success
        if info is None:
            return
        if "env_failure" in info:
            self._lose(env_id)
            return
        totals = info.pop("episode")
        length = int(info.pop(GAME_LENGTH, totals["l"]))
        outcome = Outcome(totals["r"], totals["dr"], length, self._successes[env_id], info)
        self._on_outcome(self._schedule.finish(env_id), outcome)

    def _lose(self, env_id: int) -> None:
        now, before = self._pool.status(env_id), self._at_start[env_id]
        if now.error and (now.in_policy or not self._survives_failures):
            if self._survives_failures and self._schedule.lose_to_policy(env_id):
                return
            raise now.error
        is_explained = now.unexplained == before.unexplained
        index = self._schedule.lose(env_id, now.caused > before.caused, is_explained)
        if index is None:
            return
        seed, cause = self._episodes[index].seed, now.cause
        log.warning("Episode %d (seed %d) keeps failing, and is given up: %s", index, seed, cause)
        self._on_outcome(index, Outcome(error=cause))
