"""Makes one of PettingZoo's turn-based (AEC) games step like a single-agent environment."""

from typing import Any

from stepwell._buffers.agent_spaces import TERMINATED, TOOK_PART, TRUNCATED, Agent, AgentStep
from stepwell._buffers.copying import copy_value
from stepwell._envs.agents import AgentsAdapter, nonempty


class TurnBasedAdapter(AgentsAdapter):
    """Runs the loop over `agent_iter`, one living player's turn to a step.

    A step makes one move. Its results are what `last` then gives for each player that leaves, whose
    closing `step(None)` is made here, and for the player whose turn is next.
    """

    _owed: AgentStep | None = None
    """The rewards and endings that `last` gave at the reset, which has no place for them."""

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        self._reset(seed=seed, options=options)
        first = AgentStep({}, {}, {}, {})
        infos = self._advance(first)
        leaving = {agent: first.obs.pop(agent) for agent in first.outcomes if agent in first.obs}
        self._owed = AgentStep(leaving, {}, first.rewards, first.outcomes)
        shown = AgentStep(first.obs, self._statuses(first.obs), {}, {})
        return self._fold_observation(shown), nonempty(infos)

    def step(self, actions: Any) -> tuple[Any, Any, bool, bool, Any]:
        result, self._owed = self._owed or AgentStep({}, {}, {}, {}), None
        for agent in self._alive:
            result.outcomes[agent] = TOOK_PART
        for agent in self._acting:
            self._step(actions[agent])
        infos = self._advance(result)
        result.statuses.update(self._statuses(result.obs))
        is_over = not self._acting
        # An illegal move sets both flags, and is a real end.
        cut_short = is_over and TOOK_PART | TRUNCATED in result.outcomes.values()
        observation, reward = self._fold_observation(result), self._fold_rewards(result)
        return observation, reward, is_over and not cut_short, cut_short, nonempty(infos)

    def _advance(self, result: AgentStep) -> dict[Agent, Any]:
        """Go on to the next living player's turn. Add what `last` gives, and return the infos."""
        env, infos = self._env, {}
        self._acting = []
        while (alive := env.agents) and not self._acting:
            agent = env.agent_selection
            observation, reward, terminated, truncated, info = env.last()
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
            else:
                self._acting = [agent]
            result.rewards[agent], infos[agent] = reward, info
            if observation is not None:
                result.obs[agent] = observation
        self._alive = list(alive)
        return infos
