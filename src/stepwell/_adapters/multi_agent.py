"""A vector environment for PettingZoo's parallel environments and RLlib's multi-agent ones."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepwell._adapters.agent_rows import AgentRows
from stepwell._adapters.gymnasium import AsyncVectorEnv
from stepwell._pool.pool import EnvFactory


class MultiAgentVectorEnv(AsyncVectorEnv):
    """`reset` and `step` as in Gymnasium, with every value a dict by agent, of arrays that have a
    row for each environment. Absent agents' rows are zero, and their actions are not used.

    Args:
        env_fns: Functions that each build one environment.
        **options: See `PoolOptions`.

    Attributes:
        possible_agents: Empty if the environments make their agents up as they go.
        single_observation_space: A `Dict` by agent, as are the other spaces.
        pool: The `Pool` underneath.
    """

    __module__ = "stepwell"

    _multi_agent = True
    _other_kind = "use stepwell.AsyncVectorEnv"

    def __init__(self, env_fns: Iterable[EnvFactory], **options: Any) -> None:
        super().__init__(env_fns, **options)
        self.possible_agents = list(self.pool.possible_agents or ())

    @property
    def agent_mask(self) -> dict[Any, NDArray[np.bool_]]:
        """By agent, the environments whose next step uses its action."""
        return self.pool.agent_mask()

    @property
    def episode_ended(self) -> NDArray[np.bool_]:
        """The environments whose latest step ended their episode, and not just an agent's part."""
        return self.pool.ended()

    def state(self) -> NDArray[Any]:
        """Each environment's global `state()`."""
        return np.stack(self.call("state"))

    def action_masks(self, obs: Mapping[Any, Any], infos: Mapping[Any, Any]) -> dict[Any, Any]:
        """Each agent's `action_mask`, whether its environment puts it in observations or infos."""
        return {
            agent: _as_bools(source["action_mask"])
            for agent in obs
            for source in (infos.get(agent), obs[agent])
            if isinstance(source, dict) and "action_mask" in source
        }

    def agents_as_rows(self) -> AgentRows:
        """A single-agent vector environment with a row for each agent of each environment, for
        agents that are alike. `stepwell.sb3.Sb3VecEnvWrapper` hands it to SB3."""
        return AgentRows(self.pool)


def _as_bools(column: NDArray[Any]) -> NDArray[np.bool_]:
    if column.dtype != object:
        return column.astype(np.bool_)
    none = np.zeros_like(next(mask for mask in column if mask is not None))
    return np.array([none if mask is None else mask for mask in column], np.bool_)
