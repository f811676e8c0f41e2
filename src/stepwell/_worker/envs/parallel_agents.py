"""Makes a parallel PettingZoo environment, or one of RLlib's, step like a single-agent one."""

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
    AgentStep,
)
from stepwell._worker.envs.agents import NUMBERS, AgentsAdapter, is_pettingzoo, nonempty

ALL = "__all__"


class ParallelEnvAdapter(AgentsAdapter):
    """Adapts an environment whose agents act together.

    In PettingZoo, `env.agents` act, and an episode ends when none is left. In RLlib, the agents
    that were just given an observation act, and `"__all__"` ends the episode.
    """

    def __init__(self, env: Any, vector_rewards: bool, plain: Callable[[Any], Any]) -> None:
        super().__init__(env, vector_rewards, plain)
        self._pettingzoo = is_pettingzoo(env)
        # What `_is_uneventful` steps have in common.
        self._all_act = np.full(len(self._blanks), ALIVE | ACTS | OBSERVED, np.uint8)
        self._all_took_part = [TOOK_PART] * len(self._blanks)

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        obs, infos = self._reset(seed=seed, options=options)
        obs, infos = self._set_aside(obs, infos)
        self._alive = self._acting = list(self._env.agents if self._pettingzoo else obs)
        return self._fold_observation(AgentStep(obs, self._statuses(obs), {}, {})), nonempty(infos)

    def step(self, actions: Any) -> tuple[Any, Any, bool, bool, Any]:
        wanted = {agent: actions[agent] for agent in self._acting}
        obs, rewards, terminated, truncated, infos = self._step(wanted)
        if self._is_uneventful(obs, rewards, terminated, truncated):
            vector = np.array([*rewards.values(), *self._all_took_part], np.float64)
            return {**obs, STATUS: self._all_act}, vector, False, False, nonempty(infos)
        obs, infos = self._set_aside(obs, infos)
        outcomes = dict.fromkeys(self._alive, TOOK_PART)
        gone = set()
        for flags, bit in (terminated, TERMINATED), (truncated, TRUNCATED):
            if any(flags.values()):
                everyone = [*self._alive, *obs] if flags.get(ALL) else []
                # Some environments go on flagging an agent that left, but it ends only once.
                flagged = [a for a in flags if flags[a] and (a in outcomes or a in obs)]
                for agent in flagged + [a for a in everyone if a not in gone]:
                    outcomes[agent] = outcomes.get(agent, 0) | bit
                    gone.add(agent)

        if self._pettingzoo:
            self._alive = self._acting = [agent for agent in self._env.agents if agent not in gone]
            cut_short = not self._acting and any(truncated.values())
            finished = not self._acting and not cut_short
        else:
            self._acting = [agent for agent in obs if agent not in gone]
            self._alive = {*self._alive, *self._acting} - gone
            finished, cut_short = bool(terminated.get(ALL)), bool(truncated.get(ALL))
        agent_step = AgentStep(obs, self._statuses(obs), rewards, outcomes)
        reward = self._fold_rewards(agent_step)
        return self._fold_observation(agent_step), reward, finished, cut_short, nonempty(infos)

    def _is_uneventful(self, obs: Any, rewards: Any, terminated: Any, truncated: Any) -> bool:
        """Return whether every agent acted, got an observation and a number, and goes on.

        Most steps are so, and need none of the bookkeeping.
        """
        return (
            self._everyone == self._acting == list(obs) == list(rewards)
            and not (any(terminated.values()) or any(truncated.values()))
            and (not self._pettingzoo or list(self._env.agents) == self._everyone)
            and NUMBERS.issuperset(map(type, rewards.values()))
        )

    def _set_aside(self, obs: Any, infos: Any) -> tuple[Any, Any]:
        """Move observations that are no agent's, such as PettingZoo's "common", to the infos."""
        if not (self._pettingzoo and self._agent_spaces) or obs.keys() <= self._blanks.keys():
            return obs, infos
        others = {key: {**infos.get(key, {}), "obs": obs[key]} for key in obs.keys() - self._blanks}
        return {key: obs[key] for key in obs if key not in others}, {**infos, **others}
