"""Makes one of PettingZoo's turn-based (AEC) games step like a single-agent environment."""

from collections.abc import Callable
from typing import Any

import numpy as np

from stepwell._buffers.agent_spaces import (
    ACTS,
    ALIVE,
    OBSERVED,
    STATUS,
    TERMINATED,
    TOOK_PART,
    TRUNCATED,
    Agent,
    AgentStep,
)
from stepwell._buffers.copying import copy_value
from stepwell._worker.envs.agents import NUMBERS, AgentsAdapter, nonempty

_Turn = tuple[Agent, tuple[Any, ...]] | None
"""The selected player, and what `last` gives it. `None` once the game is over."""


class TurnBasedAdapter(AgentsAdapter):
    """Runs the loop over `agent_iter`, one living player's turn to a step.

    A step makes one move. Its results are what `last` then gives for each player that leaves, whose
    closing `step(None)` is made here, and for the player whose turn is next.
    """

    def __init__(self, env: Any, vector_rewards: bool, plain: Callable[[Any], Any]) -> None:
        super().__init__(env, vector_rewards, plain)
        self._owed: AgentStep | None = None
        """The rewards and endings that `last` gave at the reset, which has no place for them."""
        # Most turns find every player still in the game, and differ only in whose turn is next.
        count = len(self._blanks)
        statuses = ALIVE | np.eye(count, dtype=np.uint8) * np.uint8(ACTS | OBSERVED)
        self._turns = {agent: (at, statuses[at]) for at, agent in enumerate(self._blanks)}
        self._no_rewards = np.repeat([0.0, TOOK_PART], count)

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        self._reset(seed=seed, options=options)
        first = AgentStep({}, {}, {}, {})
        infos = self._advance(first, self._next_turn())
        leaving = {agent: first.obs.pop(agent) for agent in first.outcomes if agent in first.obs}
        self._owed = AgentStep(leaving, {}, first.rewards, first.outcomes)
        shown = AgentStep(first.obs, self._statuses(first.obs), {}, {})
        return self._fold_observation(shown), nonempty(infos)

    def step(self, actions: Any) -> tuple[Any, Any, bool, bool, Any]:
        for agent in self._acting:
            self._step(actions[agent])
        before, turn = self._alive, self._next_turn()
        if turn and before == self._alive == self._everyone and not self._owed:
            agent, (observation, reward, terminated, truncated, info) = turn
            if not (terminated or truncated or observation is None) and type(reward) in NUMBERS:
                (at, statuses), rewards = self._turns[agent], self._no_rewards.copy()
                self._acting, rewards[at] = [agent], reward
                row = {**self._blanks, agent: observation, STATUS: statuses}
                return row, rewards, False, False, {agent: info} if info else {}

        result, self._owed = self._owed or AgentStep({}, {}, {}, {}), None
        for agent in before:
            result.outcomes[agent] = TOOK_PART
        infos = self._advance(result, turn)
        result.statuses.update(self._statuses(result.obs))
        is_over = not self._acting
        # An illegal move sets both flags, and is a real end.
        cut_short = is_over and TOOK_PART | TRUNCATED in result.outcomes.values()
        observation, reward = self._fold_observation(result), self._fold_rewards(result)
        return observation, reward, is_over and not cut_short, cut_short, nonempty(infos)

    def _next_turn(self) -> _Turn:
        self._alive = list(self._env.agents)
        return (self._env.agent_selection, self._env.last()) if self._alive else None

    def _advance(self, result: AgentStep, turn: _Turn) -> dict[Agent, Any]:
        """Go on to the next living player's turn. Add what `last` gives, and return the infos."""
        infos: dict[Agent, Any] = {}
        self._acting = []
        while turn:
            agent, (observation, reward, terminated, truncated, info) = turn
            if agent in result.rewards:
                reward = reward + result.rewards[agent]
            if terminated or truncated:
                if agent in infos:
                    raise RuntimeError(f"{agent!r} has ended, but step(None) did not remove it")
                flags = TERMINATED * bool(terminated) | TRUNCATED * bool(truncated)
                result.outcomes[agent] = TOOK_PART | flags
                # The game may fill the same arrays for the next player.
                observation, reward, info = copy_value((observation, reward, info))
                self._step(None)
                turn = self._next_turn()
            else:
                self._acting, turn = [agent], None
            result.rewards[agent], infos[agent] = reward, info
            if observation is not None:
                result.obs[agent] = observation
        return infos
