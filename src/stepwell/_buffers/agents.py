"""Turns the rows of multi-agent environments into dicts by agent, and actions the other way."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from stepwell._buffers.agent_spaces import (
    ACTS,
    OBSERVED,
    STATUS,
    Agent,
    AgentSpaces,
    AgentStep,
    blank,
)
from stepwell._buffers.buffers import Buffers
from stepwell._buffers.columns import Rows
from stepwell._buffers.tree import Tree

ByAgent = dict[Agent, Any]
Masks = Mapping[Agent, NDArray[np.bool_]]


class Agents(Protocol):
    """Converts between the table's rows and dicts by agent.

    `rows` is a batch of observations as the table holds them.
    """

    def observations(self, rows: Any) -> tuple[ByAgent, ByAgent]:
        """Return each agent's batch of observations, and its batch of status bits."""

    def results(self, rows: Any, rewards: Any, finals: dict[int, Any]) -> tuple[ByAgent, ByAgent]:
        """Return each agent's batch of rewards, and its batch of outcome bits."""

    def one(self, row: Any) -> tuple[ByAgent, dict[Agent, int]]:
        """Return the observations that one environment really gave, and its agents' status bits."""

    def row(self, obs: ByAgent, agent: Agent, row: int) -> Any:
        """Return one agent's observation in one row of what `observations` returned."""

    def actions(self, each: Sequence[ByAgent]) -> Any:
        """Return a batch of actions for the pool to pack, from a dict for each environment."""

    def complete(self, actions: ByAgent, count: int) -> Any:
        """Return a batch of actions for the pool to pack, from a batch for each of some agents."""


class KnownAgents:
    """Implements `Agents` for environments that name their `possible_agents`."""

    def __init__(self, agent_spaces: AgentSpaces) -> None:
        self._agent_spaces = agent_spaces
        self._trees = {
            agent: Tree(space) for agent, space in agent_spaces.observation_space.items()
        }
        self._action_tree = Tree(agent_spaces.action_space)
        self._blank_actions = blank(agent_spaces.action_space)

    def observations(self, rows: Any) -> tuple[ByAgent, ByAgent]:
        agents = self._agent_spaces.agents
        statuses = dict(zip(agents, rows[STATUS].T, strict=True))
        return {agent: rows[agent] for agent in agents}, statuses

    def results(self, rows: Any, rewards: Any, finals: dict[int, Any]) -> tuple[ByAgent, ByAgent]:
        outcomes = rewards[:, self._agent_spaces.outcomes].T.astype(np.uint8, order="C")
        by_agent = dict(zip(self._agent_spaces.agents, outcomes, strict=True))
        return self._agent_spaces.split_rewards(rewards), by_agent

    def one(self, row: Any) -> tuple[ByAgent, dict[Agent, int]]:
        statuses = dict(zip(self._agent_spaces.agents, row[STATUS].tolist(), strict=True))
        return {agent: row[agent] for agent in statuses if statuses[agent] & OBSERVED}, statuses

    def row(self, obs: ByAgent, agent: Agent, row: int) -> Any:
        return self._trees[agent].row(obs[agent], row)

    def actions(self, each: Sequence[ByAgent]) -> Any:
        for actions in each:
            self._check_known(actions)
        return self._action_tree.stack([self._blank_actions | dict(actions) for actions in each])

    def complete(self, actions: ByAgent, count: int) -> Any:
        if actions.keys() == self._blank_actions.keys():
            return actions
        self._check_known(actions)
        return self._action_tree.stack([self._blank_actions] * count) | dict(actions)

    def _check_known(self, agents: Iterable[Agent]) -> None:
        for agent in agents:
            if agent not in self._blank_actions:
                known = list(self._agent_spaces.agents)
                raise ValueError(f"there is an action for {agent!r}, but the agents are {known}")


class OpenAgents:
    """Implements `Agents` for environments that create agents as they run.

    A batch has an entry for each agent that any of its rows mentions.
    """

    def __init__(self) -> None:
        self._mentioned: set[Agent] = set()

    def observations(self, rows: Sequence[AgentStep]) -> tuple[ByAgent, ByAgent]:
        agents = dict.fromkeys(agent for agent_step in rows for agent in agent_step.statuses)
        self._mentioned.update(agents)
        obs = {
            agent: stack_present([agent_step.obs.get(agent) for agent_step in rows])
            for agent in agents
        }
        return obs, _columns([agent_step.statuses for agent_step in rows], agents, np.uint8)

    def results(self, rows: Any, rewards: Any, finals: dict[int, Any]) -> tuple[ByAgent, ByAgent]:
        agent_steps = [finals.get(row, agent_step) for row, agent_step in enumerate(rows)]
        named = [
            (*agent_step.statuses, *agent_step.rewards, *agent_step.outcomes)
            for agent_step in (*rows, *agent_steps)
        ]
        agents = dict.fromkeys(agent for names in named for agent in names)
        self._mentioned.update(agents)
        return (
            _columns([agent_step.rewards for agent_step in agent_steps], agents, np.float64),
            _columns([agent_step.outcomes for agent_step in agent_steps], agents, np.uint8),
        )

    def one(self, row: AgentStep) -> tuple[ByAgent, dict[Agent, int]]:
        return row.obs, row.statuses

    def row(self, obs: ByAgent, agent: Agent, row: int) -> Any:
        own = obs[agent]
        return {key: self.row(own, key, row) for key in own} if isinstance(own, dict) else own[row]

    def actions(self, each: Sequence[ByAgent]) -> Any:
        for actions in each:
            for agent in actions.keys() - self._mentioned:
                raise ValueError(f"there is an action for {agent!r}, whom no environment has had")
        return list(map(dict, each))

    def complete(self, actions: ByAgent, count: int) -> Any:
        for agent, batch in actions.items():
            if not hasattr(batch, "__len__") or len(batch) != count:
                raise ValueError(f"actions[{agent!r}] must hold one for each of {count} rows")
        return self.actions([{a: actions[a][row] for a in actions} for row in range(count)])


def acting_masks(agents: Agents, buffers: Buffers, where: Rows, same_step: bool) -> ByAgent:
    """Return, by agent, whether the next step of each of these rows uses its action."""
    going_on = ~(buffers.terminated[where] | buffers.truncated[where]) | same_step
    statuses = agents.observations(buffers.observations.read(where, False))[1]
    return {agent: (bits & ACTS > 0) & going_on for agent, bits in statuses.items()}


def fold_actions(
    agents: Agents, actions: Any, env_ids: list[int], acting: Callable[[], Masks]
) -> Any:
    """Return a batch of actions for the pool to pack, and raise if an acting agent has none.

    `actions` is a batch for each agent in a dict, or a dict for each environment. `acting` returns
    where each agent must act. It is slow, so a dict that has every known agent is spared the call.
    """
    if isinstance(actions, Mapping):
        folded = agents.complete(dict(actions), len(env_ids))
        if isinstance(folded, dict) and len(folded) == len(actions):
            return folded
        each: Sequence[Any] = [actions] * len(env_ids)
    else:
        each = list(actions) if isinstance(actions, Iterable) else []
        if len(each) != len(env_ids) or not all(isinstance(own, Mapping) for own in each):
            raise ValueError(f"actions must be a dict by agent, or {len(env_ids)} such dicts")
        folded = agents.actions(each)
    for agent, mask in acting().items():
        for position in np.flatnonzero(mask).tolist():
            if agent not in each[position]:
                raise ValueError(f"environment {env_ids[position]} needs an action for {agent!r}")
    return folded


def _columns(each: list[ByAgent], agents: Iterable[Agent], dtype: type) -> ByAgent:
    """Return an array for each agent, with zero for an environment that has no value for it."""
    return {agent: np.array([own.get(agent, 0) for own in each], dtype) for agent in agents}


def stack_present(values: list[Any]) -> Any:
    """Stack values, with zeros for each `None`, or as objects if they have no common shape."""
    present = [value for value in values if value is not None]
    if present and all(isinstance(v, dict) and v.keys() == present[0].keys() for v in present):
        return {
            key: stack_present([value and value[key] for value in values]) for key in present[0]
        }
    numeric = all(isinstance(value, np.ndarray | np.generic | int | float) for value in present)
    if numeric and len(set(map(np.shape, present))) == 1:
        zeros = np.zeros_like(present[0])
        return np.stack([zeros if value is None else value for value in values])
    return np.fromiter(values, object, len(values))
