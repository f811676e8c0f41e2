"""Turns the rows of multi-agent environments into dicts by agent, and actions the other way."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from stepwell._schema.roster import OBSERVED, STATUS, Agent, Roster, Turn, blank
from stepwell._schema.tree import Tree

ByAgent = dict[Agent, Any]
Masks = Mapping[Agent, NDArray[np.bool_]]


class Agents(Protocol):
    """`rows` are observations as the table holds them."""

    def observations(self, rows: Any) -> tuple[ByAgent, ByAgent]:
        """Each agent's batch of observations, and of status bits."""

    def results(self, rows: Any, rewards: Any, finals: dict[int, Any]) -> tuple[ByAgent, ByAgent]:
        """Each agent's batch of rewards, and of outcome bits."""

    def one(self, row: Any) -> tuple[ByAgent, dict[Agent, int]]:
        """The observations that one environment really gave, and its agents' status bits."""

    def row(self, obs: ByAgent, agent: Agent, row: int) -> Any:
        """One observation out of the result of `observations`."""

    def actions(self, each: Sequence[ByAgent]) -> Any:
        """A batch of rows' actions, from a dict for each environment."""

    def complete(self, actions: ByAgent, count: int) -> Any:
        """A batch of rows' actions, from a batch for each of some agents."""


class KnownAgents:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._trees = {agent: Tree(space) for agent, space in roster.observation_space.items()}
        self._action_tree = Tree(roster.action_space)
        self._blank_actions = blank(roster.action_space)

    def observations(self, rows: Any) -> tuple[ByAgent, ByAgent]:
        agents = self._roster.agents
        statuses = dict(zip(agents, rows[STATUS].T, strict=True))
        return {agent: rows[agent] for agent in agents}, statuses

    def results(self, rows: Any, rewards: Any, finals: dict[int, Any]) -> tuple[ByAgent, ByAgent]:
        outcomes = rewards[:, self._roster.outcomes].T.astype(np.uint8, order="C")
        by_agent = dict(zip(self._roster.agents, outcomes, strict=True))
        return self._roster.split_rewards(rewards), by_agent

    def one(self, row: Any) -> tuple[ByAgent, dict[Agent, int]]:
        statuses = dict(zip(self._roster.agents, row[STATUS].tolist(), strict=True))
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
                known = list(self._roster.agents)
                raise ValueError(f"there is an action for {agent!r}, but the agents are {known}")


class OpenAgents:
    """For environments that make their agents up as they go. A batch has those that it mentions."""

    def __init__(self) -> None:
        self._mentioned: set[Agent] = set()

    def observations(self, rows: Sequence[Turn]) -> tuple[ByAgent, ByAgent]:
        agents = dict.fromkeys(agent for turn in rows for agent in turn.statuses)
        self._mentioned.update(agents)
        obs = {agent: _stack([turn.obs.get(agent) for turn in rows]) for agent in agents}
        return obs, _columns([turn.statuses for turn in rows], agents, np.uint8)

    def results(self, rows: Any, rewards: Any, finals: dict[int, Any]) -> tuple[ByAgent, ByAgent]:
        turns = [finals.get(row, turn) for row, turn in enumerate(rows)]
        named = [(*turn.statuses, *turn.rewards, *turn.outcomes) for turn in (*rows, *turns)]
        agents = dict.fromkeys(agent for names in named for agent in names)
        self._mentioned.update(agents)
        return (
            _columns([turn.rewards for turn in turns], agents, np.float64),
            _columns([turn.outcomes for turn in turns], agents, np.uint8),
        )

    def one(self, row: Turn) -> tuple[ByAgent, dict[Agent, int]]:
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


def fold_actions(
    agents: Agents, actions: Any, env_ids: list[int], acting: Callable[[], Masks]
) -> Any:
    """`acting` is slow, and needed only if some agent has been left out."""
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
        for row in np.flatnonzero(mask).tolist():
            if agent not in each[row]:
                raise ValueError(f"environment {env_ids[row]} needs an action for {agent!r}")
    return folded


def _columns(each: list[ByAgent], agents: Iterable[Agent], dtype: type) -> ByAgent:
    return {agent: np.array([own.get(agent, 0) for own in each], dtype) for agent in agents}


def _stack(values: list[Any]) -> Any:
    """Zeros where a value is `None`; objects if the others have no common shape."""
    present = [value for value in values if value is not None]
    if present and all(isinstance(v, dict) and v.keys() == present[0].keys() for v in present):
        return {key: _stack([value and value[key] for value in values]) for key in present[0]}
    numeric = all(isinstance(value, np.ndarray | np.generic | int | float) for value in present)
    if numeric and len(set(map(np.shape, present))) == 1:
        zeros = np.zeros_like(present[0])
        return np.stack([zeros if value is None else value for value in values])
    return np.fromiter(values, object, len(values))
