"""The results of some multi-agent environments."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepwell._pool.agents import Agents, ByAgent
from stepwell._pool.batch import Batch
from stepwell._schema.roster import ACTS, ALIVE, OBSERVED, TERMINATED, TOOK_PART, TRUNCATED


class EnvResult(NamedTuple):
    """One environment's row, with only the agents that it concerns, as in PettingZoo."""

    obs: ByAgent
    rewards: ByAgent
    terminated: ByAgent
    truncated: ByAgent
    infos: ByAgent


class MultiAgentBatch(Batch):
    """`obs`, `rewards`, `terminated`, `truncated` and `valid` are dicts by agent. The rows of an
    agent that is absent are zero. `valid` says who was in the episode during this step.

    Attributes:
        agent_mask: By agent, where the next step wants an action.
        observed: By agent, where `obs` holds an observation. That includes an agent's last.
        per_env: The same results with a row for each environment as a whole: its flags say how
            the episode ended, and its `valid` whether the environment was stepped.
    """

    __module__ = "stepwell"

    def __init__(self, rows: Batch, agents: Agents, same_step: bool) -> None:
        self.per_env = rows
        self.env_ids = rows.env_ids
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
        """Where the environment's episode ended, which that of one agent need not."""
        return self._ended

    @property
    def valid(self) -> Any:
        return _where(self._outcomes, TOOK_PART)

    @property
    def agent_mask(self) -> ByAgent:
        return _where(self._statuses, ACTS if self._same_step else ACTS * ~self._ended)

    @property
    def observed(self) -> ByAgent:
        return _where(self._statuses, OBSERVED)

    @property
    def infos(self) -> dict[Any, Any]:
        """Each agent's columns, beside `final_obs`, `episode` and others of the environment's."""
        infos = self.per_env.infos
        for agent in self.obs:
            if agent not in infos:
                infos[agent], infos[f"_{agent}"] = {}, np.zeros(len(self), np.bool_)
        return infos

    @property
    def info_list(self) -> list[dict[Any, Any]]:
        infos = self.per_env.info_list
        for agent, observed in self.observed.items():
            for row in observed.nonzero()[0]:
                infos[row].setdefault(agent, {})
        return infos

    def by_env(self) -> Iterator[EnvResult]:
        observed = {agent: mask.tolist() for agent, mask in self.observed.items()}
        outcomes = {agent: bits.tolist() for agent, bits in self._outcomes.items()}
        for row, infos in enumerate(self.info_list):
            obs = {
                agent: self._agents.row(self.obs, agent, row)
                for agent in observed
                if observed[agent][row]
            }
            told = [
                a for a in outcomes if a in obs or outcomes[a][row] or self.rewards[a][row].any()
            ]
            yield EnvResult(
                obs,
                {agent: self.rewards[agent][row] for agent in told},
                {agent: bool(outcomes[agent][row] & TERMINATED) for agent in told},
                {agent: bool(outcomes[agent][row] & TRUNCATED) for agent in told},
                infos,
            )

    def _blank_out(self, row: int, outcomes: ByAgent, statuses: ByAgent, last: Any) -> None:
        """A row that is no step pays nothing. If a failure ended it, that truncates all alive."""
        for agent in outcomes:
            alive = (statuses[agent][row] if last is None else last.get(agent, 0)) & ALIVE
            self.rewards[agent][row] = 0
            outcomes[agent][row] = TRUNCATED if alive and self._ended[row] else 0
            if self._ended[row] and not alive and last is None:
                statuses[agent][row] = 0  # Its last observation has been seen already.


def _where(bits: ByAgent, wanted: Any) -> ByAgent:
    return {agent: (own & wanted).astype(np.bool_) for agent, own in bits.items()}
