"""Makes a PettingZoo or RLlib environment step like a single-agent one.

`_buffers.agent_spaces` describes the observations and rewards that result.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from stepwell._buffers.agent_spaces import (
    ACTS,
    ALIVE,
    OBSERVED,
    STATUS,
    TERMINATED,
    TOOK_PART,
    TRUNCATED,
    Agent,
    AgentSpaces,
    AgentStep,
    AnyValue,
    blank,
)
from stepwell._envs.attributes import core_of, get_attribute
from stepwell._protocol.replies import Description

ALL = "__all__"

_NUMBERS = frozenset({int, float, np.float32, np.float64})


def is_multi_agent(env: Any) -> bool:
    """Return whether `env` is a multi-agent environment, and raise if it is turn-based.

    This goes by the attributes of `env`, so that neither PettingZoo nor RLlib is imported.
    """
    if hasattr(env, "agent_iter"):
        raise TypeError(
            f"{env} is a turn-based (AEC) environment, and Stepwell steps parallel ones. Use its "
            "parallel_env(), or pettingzoo.utils.conversions.turn_based_aec_to_parallel(env)"
        )
    of_rllib = "possible_agents", "get_observation_space", "get_action_space"
    return is_pettingzoo(env) or all(hasattr(core_of(env), name) for name in of_rllib)


def is_pettingzoo(env: Any) -> bool:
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


class ParallelEnvAdapter:
    """Gives a multi-agent environment the `reset` and `step` of a single-agent one.

    In PettingZoo, `env.agents` act, and an episode ends when none is left. In RLlib, the agents
    that were just given an observation act, and `"__all__"` ends the episode.
    """

    def __init__(self, env: Any, vector_rewards: bool, plain: Callable[[Any], Any]) -> None:
        """`plain` turns a method of `env` into one that is no coroutine function."""
        self._env, self._reset, self._step = env, plain(env.reset), plain(env.step)
        self._pettingzoo = is_pettingzoo(env)
        self._agent_spaces = agent_spaces = find_agent_spaces(env, vector_rewards)
        self._blanks = (
            {a: blank(s) for a, s in agent_spaces.observation_space.items()} if agent_spaces else {}
        )
        self._acting: list[Agent] = []
        self._alive: Iterable[Agent] = ()
        # What `_is_uneventful` steps have in common.
        self._everyone = list(self._blanks) if agent_spaces and not vector_rewards else None
        self._all_act = np.full(len(self._blanks), ALIVE | ACTS | OBSERVED, np.uint8)
        self._all_took_part = [TOOK_PART] * len(self._blanks)

    def describe(self) -> Description:
        agent_spaces, env = self._agent_spaces, self._env
        unknown = AnyValue(), AnyValue(), None
        observations, actions, rewards = agent_spaces.row_spaces() if agent_spaces else unknown
        metadata, render_mode = (
            dict(getattr(env, "metadata", {})),
            getattr(env, "render_mode", None),
        )
        return Description(
            observations, actions, rewards, metadata, render_mode, None, True, agent_spaces
        )

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        obs, infos = self._reset(seed=seed, options=options)
        obs, infos = self._set_aside(obs, infos)
        self._alive = self._acting = list(self._env.agents if self._pettingzoo else obs)
        return self._fold_observation(AgentStep(obs, self._statuses(obs), {}, {})), _nonempty(infos)

    def step(self, actions: Any) -> tuple[Any, Any, bool, bool, Any]:
        wanted = {agent: actions[agent] for agent in self._acting}
        obs, rewards, terminated, truncated, infos = self._step(wanted)
        if self._is_uneventful(obs, rewards, terminated, truncated):
            vector = np.array([*rewards.values(), *self._all_took_part], np.float64)
            return {**obs, STATUS: self._all_act}, vector, False, False, _nonempty(infos)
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
        return self._fold_observation(agent_step), reward, finished, cut_short, _nonempty(infos)

    def _is_uneventful(self, obs: Any, rewards: Any, terminated: Any, truncated: Any) -> bool:
        """Return whether every agent acted, got an observation and a number, and goes on.

        Most steps are so, and need none of the bookkeeping.
        """
        return (
            self._everyone == self._acting == list(obs) == list(rewards)
            and not (any(terminated.values()) or any(truncated.values()))
            and (not self._pettingzoo or list(self._env.agents) == self._everyone)
            and _NUMBERS.issuperset(map(type, rewards.values()))
        )

    def _set_aside(self, obs: Any, infos: Any) -> tuple[Any, Any]:
        """Move observations that are no agent's, such as PettingZoo's "common", to the infos."""
        if not (self._pettingzoo and self._agent_spaces) or obs.keys() <= self._blanks.keys():
            return obs, infos
        others = {key: {**infos.get(key, {}), "obs": obs[key]} for key in obs.keys() - self._blanks}
        return {key: obs[key] for key in obs if key not in others}, {**infos, **others}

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
        if agent_spaces.reward_space is None and _NUMBERS.issuperset(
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


def _nonempty(infos: dict[Agent, Any]) -> dict[Agent, Any]:
    """Drop agents' empty infos, which would make every step send its infos in the reply."""
    return {key: info for key, info in infos.items() if type(info) is not dict or info}
