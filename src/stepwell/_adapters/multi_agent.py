"""A vector environment for PettingZoo's environments and RLlib's multi-agent ones."""

from collections.abc import Iterable, Mapping
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from stepwell import PoolOptions
from stepwell._adapters.agent_rows import AgentRows
from stepwell._adapters.gymnasium import AsyncVectorEnv
from stepwell.adapting import EnvFactory


class MultiAgentVectorEnv(AsyncVectorEnv):
    """Steps multi-agent environments in parallel, with Gymnasium's `reset` and `step`.

    Every value is a dict by agent, of arrays that have a row for each environment. Absent agents'
    rows are zero, and their actions are not used.

        with stepwell.MultiAgentVectorEnv([make_parallel_env] * 8) as envs:
            obs, infos = envs.reset(seed=0)
            actions = {agent: act(obs[agent]) for agent in envs.possible_agents}
            obs, rewards, terminated, truncated, infos = envs.step(actions)

    Args:
        env_fns: Functions that each build one environment.
        **options: See `PoolOptions`.

    Attributes:
        possible_agents: The agents' names. Empty if the environments create agents as they go.
        single_observation_space: A `Dict` by agent, as are the other spaces.
        pool: The `Pool` underneath.
    """

    __module__ = "stepwell"

    _multi_agent = True
    _other_kind = "use stepwell.AsyncVectorEnv"

    def __init__(self, env_fns: Iterable[EnvFactory], **options: Unpack[PoolOptions]) -> None:
        super().__init__(env_fns, **options)
        self.possible_agents = list(self.pool.possible_agents or ())

    @property
    def agent_mask(self) -> dict[Any, NDArray[np.bool_]]:
        """For each agent, a mask of the environments whose next step uses its action."""
        return self.pool.agent_mask()

    @property
    def episode_ended(self) -> NDArray[np.bool_]:
        """A mask of the environments whose latest step ended their episode for all agents."""
        return self.pool.ended()

    def state(self) -> NDArray[Any]:
        """Return the environments' global `state()`, with a row for each."""
        return np.stack(self.call("state"))

    def action_masks(self, obs: Mapping[Any, Any], infos: Mapping[Any, Any]) -> dict[Any, Any]:
        """Return each agent's `action_mask` as bools, whether it is in observations or infos."""
        return {
            agent: _as_bools(source["action_mask"])
            for agent in obs
            for source in (infos.get(agent), obs[agent])
            if isinstance(source, dict) and "action_mask" in source
        }

    def agents_as_rows(self) -> AgentRows:
        """Return a single-agent vector environment with a row for each agent of each environment.

        It trains one policy for agents that have the same spaces, and shares this one's pool:

            model = PPO("MlpPolicy", stepwell.sb3.Sb3VecEnvWrapper(envs.agents_as_rows()))
        """
        return AgentRows(self.pool)


def _as_bools(column: NDArray[Any]) -> NDArray[np.bool_]:
    """Return a column of masks as one array of bools, all false in rows that have no mask."""
    if column.dtype != object:
        return column.astype(np.bool_)
    none = np.zeros_like(next(mask for mask in column if mask is not None))
    return np.array([none if mask is None else mask for mask in column], np.bool_)
