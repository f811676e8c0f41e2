"""Decides which environment plays which episode, and what follows the loss of one."""

from collections import Counter, deque
from collections.abc import Iterable

_LOSSES_BEFORE_ISOLATION = 3


class Schedule:
    """Hands out episodes by their index, in order, and hands out again those that were lost.

    An episode is given up when it has caused more failures than `max_restarts`. Losses that are
    attributed to no environment can't be counted so. An episode that has had several is played at
    the end, with no other, where any failure is its own.

    Attributes:
        running: By `env_id`, the episode that it plays.
    """

    def __init__(self, episodes: Iterable[int], max_restarts: int | None) -> None:
        self.running: dict[int, int] = {}
        self._waiting = deque(episodes)
        self._to_isolate: deque[int] = deque()
        self._retries: dict[int, int] = {}
        self._most_failures = max_restarts
        self._failures: Counter[int] = Counter()
        self._unexplained: Counter[int] = Counter()
        self._policy_failures: Counter[int] = Counter()

    @property
    def is_done(self) -> bool:
        return not (self.running or self._waiting or self._to_isolate or self._retries)

    def assign(self, env_ids: Iterable[int]) -> list[int]:
        """Give an episode to each of these environments that lacks one. Return those served."""
        started = []
        for env_id in env_ids:
            if env_id not in self.running and (episode := self._next(env_id)) is not None:
                self.running[env_id] = episode
                started.append(env_id)
        return started

    def finish(self, env_id: int) -> int:
        """Note that an environment has finished its episode, and return that episode."""
        return self.running.pop(env_id)

    def lose(self, env_id: int, caused_it: bool, is_explained: bool) -> int | None:
        """Note that an environment has lost its episode. Return that if it is given up.

        The loss `is_explained` if any environment is known to have caused it.
        """
        episode = self.running.pop(env_id)
        is_alone = self._unexplained[episode] >= _LOSSES_BEFORE_ISOLATION
        self._failures[episode] += caused_it or is_alone
        self._unexplained[episode] += not is_explained
        if self._most_failures is not None and self._failures[episode] > self._most_failures:
            return episode
        if self._unexplained[episode] >= _LOSSES_BEFORE_ISOLATION:
            self._to_isolate.appendleft(episode)
        else:
            self._retries[env_id] = episode  # The pool counts its failures in a row by environment.
        return None

    def lose_to_policy(self, env_id: int) -> bool:
        """Note that the policy has cost an environment its episode. Return whether to try again."""
        episode = self._retries[env_id] = self.running.pop(env_id)
        self._policy_failures[episode] += 1
        return self._most_failures is None or self._policy_failures[episode] <= self._most_failures

    def _next(self, env_id: int) -> int | None:
        if env_id in self._retries:
            return self._retries.pop(env_id)
        if self._waiting:
            return self._waiting.popleft()
        if self._to_isolate and not (self.running or self._retries):
            return self._to_isolate.popleft()
        return None
