"""Presents the results of multi-agent environments by agent."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepwell._buffers.agent_spaces import ACTS, ALIVE, OBSERVED, TERMINATED, TOOK_PART, TRUNCATED
from stepwell._buffers.agents import Agents, ByAgent
from stepwell._pool.batch import Batch


class EnvResult(NamedTuple):
    """Holds one environment's results as PettingZoo gives them, in dicts by agent.

    `obs` has the agents that were given an observation. `rewards`, `terminated` and `truncated`
    also have any other that took part in the step or was rewarded. It unpacks like a step:

        for obs, rewards, terminated, truncated, infos in batch.by_env():
            ...
    """

    obs: ByAgent
    rewards: ByAgent
    terminated: ByAgent
    truncated: ByAgent
    infos: ByAgent


class MultiAgentBatch(Batch):
    """Holds the results of multi-agent environments, with a batch for each agent.

    `obs`, `rewards`, `terminated`, `truncated` and `valid` are dicts by agent. An agent has a row
    for every environment, which is zero where it is absent, so pick its rows with a mask:

        rewards = batch.rewards["player_0"][batch.valid["player_0"]]
        obs_to_act_on = batch.obs["player_0"][batch.agent_mask["player_0"]]

    `by_env` gives the same results one environment at a time.

    Attributes:
        per_env: The same results with a row for each environment as a whole: its flags say how
            the episode ended, and its `valid` whether the environment was stepped.
    """

    __module__ = "stepwell"

    def __init__(self, rows: Batch, agents: Agents, same_step: bool) -> None:
        super().__init__(rows.env_ids, rows._reader, (), {}, {}, {}, b"", [], b"", b"", {})
        self.per_env = rows
        self._agents = agents
        self._ended = rows.ended
        finals = rows._convert_endings(lambda row: agents.one(row)[0])
        self.obs, statuses = agents.observations(rows.obs)
        self.rewards, outcomes = agents.results(rows.obs, rows.rewards, finals)
        for agent in outcomes.keys() - statuses.keys():
            self.obs[agent] = np.full(len(rows), None)
            statuses[agent] = np.zeros(len(rows), np.uint8)
        if not rows._all_valid:
            for row in np.flatnonzero(~rows.valid).tolist():
                last = agents.one(finals[row])[1] if row in finals else None
                self._blank_out(row, outcomes, statuses, last)

        self.terminated = _where(outcomes, TERMINATED)
        self.truncated = _where(outcomes, TRUNCATED)
        self._outcomes, self._statuses = outcomes, statuses
        self._same_step = same_step

    @property
    def ended(self) -> NDArray[np.bool_]:
        """A mask of the environments whose episode ended. One agent's may end sooner."""
        return self._ended

    @property
    def valid(self) -> Any:
        """By agent, a mask of the rows where it was in the episode during this step."""
        return _where(self._outcomes, TOOK_PART)

    @property
    def agent_mask(self) -> ByAgent:
        """By agent, a mask of the rows where the next step needs its action."""
        return _where(self._statuses, ACTS if self._same_step else ACTS * ~self._ended)

    @property
    def observed(self) -> ByAgent:
        """By agent, a mask of the rows where `obs` holds an observation, even its last."""
        return _where(self._statuses, OBSERVED)

    @property
    def infos(self) -> dict[Any, Any]:
        """Each agent's info columns, beside the environment's, such as `final_obs`."""
        infos = self.per_env.infos
        for agent in self.obs:
            if agent not in infos:
                infos[agent], infos[f"_{agent}"] = {}, np.zeros(len(self), np.bool_)
        return infos

    @property
    def info_list(self) -> list[dict[Any, Any]]:
        """A dict for each row, with each observed agent's info beside the environment's keys."""
        infos = self.per_env.info_list
        for agent, observed in self.observed.items():
            for row in observed.nonzero()[0]:
                infos[row].setdefault(agent, {})
        return infos

    def by_env(self) -> Iterator[EnvResult]:
        """Yield the results of each environment in `env_ids`, without its absent agents."""
        observed = {agent: mask.tolist() for agent, mask in self.observed.items()}
        outcomes = {agent: bits.tolist() for agent, bits in self._outcomes.items()}
        for row, infos in enumerate(self.info_list):
            obs = {
                agent: self._agents.row(self.obs, agent, row)
                for agent in observed
                if observed[agent][row]
            }
            reported = [
                a for a in outcomes if a in obs or outcomes[a][row] or self.rewards[a][row].any()
            ]
            yield EnvResult(
                obs,
                {agent: self.rewards[agent][row] for agent in reported},
                {agent: bool(outcomes[agent][row] & TERMINATED) for agent in reported},
                {agent: bool(outcomes[agent][row] & TRUNCATED) for agent in reported},
                infos,
            )

    def _blank_out(self, row: int, outcomes: ByAgent, statuses: ByAgent, last: Any) -> None:
        """Clear the rewards and outcomes of a row that is no real step.

        If a failure ended the episode, every agent that was alive is truncated. `last` holds the
        statuses of the row's final observation, if it has one.
        """
        for agent in outcomes:
            alive = (statuses[agent][row] if last is None else last.get(agent, 0)) & ALIVE
            self.rewards[agent][row] = 0
            outcomes[agent][row] = TRUNCATED if alive and self._ended[row] else 0
            if self._ended[row] and not alive and last is None:
                statuses[agent][row] = 0  # Its last observation has been seen already.


def _where(bits: ByAgent, wanted: Any) -> ByAgent:
    """Return, by agent, a mask of the rows that have any of the `wanted` bits."""
    return {agent: (own & wanted).astype(np.bool_) for agent, own in bits.items()}
