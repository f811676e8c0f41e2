"""Recognises multi-agent environments, and folds their results into one row.

`_buffers.agent_spaces` describes the observations and rewards that result.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from stepwell._buffers.agent_spaces import (
    ACTS,
    ALIVE,
    OBSERVED,
    STATUS,
    Agent,
    AgentSpaces,
    AgentStep,
    AnyValue,
    blank,
)
from stepwell._protocol.replies import Description
from stepwell._util.attributes import core_of, get_attribute

NUMBERS = frozenset({int, float, np.float32, np.float64})


def is_multi_agent(env: Any) -> bool:
    """Return whether `env` is a multi-agent environment.

    This goes by the attributes of `env`, so that neither PettingZoo nor RLlib is imported.
    """
    of_rllib = "possible_agents", "get_observation_space", "get_action_space"
    return is_pettingzoo(env) or all(hasattr(core_of(env), name) for name in of_rllib)


def is_turn_based(env: Any) -> bool:
    """Return whether `env` is one of PettingZoo's turn-based (AEC) games."""
    return is_pettingzoo(env) and hasattr(env, "agent_iter")


def is_pettingzoo(env: Any) -> bool:
    """Return whether `env` has PettingZoo's interface, in which the spaces are methods."""
    return callable(getattr(env, "observation_space", None))


def find_agent_spaces(env: Any, vector_rewards: bool) -> AgentSpaces | None:
    """Return the spaces of an environment's agents, or `None` if it does not name them."""
    if is_pettingzoo(env):
        agents = tuple(getattr(env, "possible_agents", ()))
        observation_of, action_of = env.observation_space, env.action_space
    else:
        core = env.unwrapped
        agents = tuple(core.possible_agents or core.observation_spaces or ())
        observation_of, action_of = core.get_observation_space, core.get_action_space
    if not agents:
        if vector_rewards:
            raise ValueError("vector_rewards needs an environment that names its possible_agents")
        return None

    def by_agent(space_of: Callable[[Agent], Space[Any]]) -> spaces.Dict:
        return spaces.Dict([(agent, space_of(agent)) for agent in agents])

    rewards = by_agent(_reward_space_of(env)) if vector_rewards else None
    return AgentSpaces(agents, by_agent(observation_of), by_agent(action_of), rewards)


def _reward_space_of(env: Any) -> Callable[[Agent], Any]:
    """Return a function from agent to reward space, whichever way `env` declares those."""
    for name in ("reward_spaces", "reward_space"):
        try:
            found = get_attribute(env, name)
        except AttributeError:
            continue
        if callable(found):
            return found  # type: ignore[no-any-return]
        return found.__getitem__ if isinstance(found, dict | spaces.Dict) else lambda _: found  # noqa: B023
    raise ValueError("vector_rewards needs reward_space(agent), which the environment lacks")


class AgentsAdapter(ABC):
    """Gives a multi-agent environment the `reset` and `step` of a single-agent one."""

    def __init__(self, env: Any, vector_rewards: bool, plain: Callable[[Any], Any]) -> None:
        """`plain` turns a method of `env` into one that is no coroutine function."""
        self._env, self._reset, self._step = env, plain(env.reset), plain(env.step)
        self._agent_spaces = agent_spaces = find_agent_spaces(env, vector_rewards)
        self._blanks = (
            {a: blank(s) for a, s in agent_spaces.observation_space.items()} if agent_spaces else {}
        )
        self._everyone = list(self._blanks) if agent_spaces and not vector_rewards else None
        """The agents, if a step in which none comes or goes can take a shorter way."""
        self._acting: list[Agent] = []
        self._alive: Iterable[Agent] = ()

    @abstractmethod
    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, Any]: ...

    @abstractmethod
    def step(self, actions: Any) -> tuple[Any, Any, bool, bool, Any]: ...

    def describe(self) -> Description:
        agent_spaces, env = self._agent_spaces, self._env
        unknown = AnyValue(), AnyValue(), None
        observations, actions, rewards = agent_spaces.row_spaces() if agent_spaces else unknown
        metadata = dict(getattr(env, "metadata", {}))
        render_mode = getattr(env, "render_mode", None)
        return Description(
            observations, actions, rewards, metadata, render_mode, None, True, agent_spaces
        )

    def _statuses(self, obs: dict[Agent, Any]) -> dict[Agent, int]:
        """Return the status bits of each agent that is alive or has an observation."""
        statuses = dict.fromkeys(self._alive, ALIVE)
        for agent in self._acting:
            statuses[agent] = ALIVE | ACTS
        for agent in obs:
            statuses[agent] = statuses.get(agent, 0) | OBSERVED
        return statuses

    def _fold_observation(self, agent_step: AgentStep) -> Any:
        """Return the row's observation: an entry for every possible agent, and the statuses."""
        if self._agent_spaces is None:
            return agent_step
        self._check_known(agent_step.statuses)
        status = [agent_step.statuses.get(agent, 0) for agent in self._agent_spaces.agents]
        return {**self._blanks, **agent_step.obs, STATUS: np.array(status, np.uint8)}

    def _fold_rewards(self, agent_step: AgentStep) -> Any:
        """Return the row's reward: a vector of rewards and outcomes, or else the rewards' sum."""
        agent_spaces = self._agent_spaces
        if agent_spaces is None:
            return sum(agent_step.rewards.values())
        self._check_known(agent_step.rewards)
        outcomes = [agent_step.outcomes.get(agent, 0) for agent in agent_spaces.agents]
        if agent_spaces.reward_space is None and NUMBERS.issuperset(
            map(type, agent_step.rewards.values())
        ):
            return np.array(
                [agent_step.rewards.get(it, 0) for it in agent_spaces.agents] + outcomes, np.float64
            )
        vector = np.zeros(agent_spaces.outcomes.stop)
        for agent, reward in agent_step.rewards.items():
            place = agent_spaces.reward_places[agent]
            size = place.stop - place.start
            if np.size(reward) != size:
                advice = (
                    "" if agent_spaces.reward_space else "; for vectors, pass vector_rewards=True"
                )
                raise ValueError(
                    f"the reward of {agent!r}, {reward}, is not of size {size}{advice}"
                )
            vector[place] = np.ravel(reward)
        vector[agent_spaces.outcomes] = outcomes
        return vector

    def _check_known(self, by_agent: dict[Agent, Any]) -> None:
        if not by_agent.keys() <= self._blanks.keys():
            unknown = [agent for agent in by_agent if agent not in self._blanks]
            raise ValueError(f"the environment reports {unknown}, not among its possible_agents")


def nonempty(infos: dict[Agent, Any]) -> dict[Agent, Any]:
    """Drop agents' empty infos, which would make every step send its infos in the reply."""
    return {key: info for key, info in infos.items() if type(info) is not dict or info}
