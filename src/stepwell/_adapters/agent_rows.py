"""Presents each agent of each environment as a row, so that one policy can be trained for all."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from stepwell._pool.pool import Pool
from stepwell._schema.tree import Tree


class AgentRows(VectorEnv[Any, Any, Any]):
    """Row `i * len(possible_agents) + j` is agent `j` of environment `i`. Autoreset is same-step.

    While an agent is absent its row is zero, and `infos["agent_present"]` is false. That stretch
    terminates when the agent comes back, so no transition joins two of its lives.
    """

    def __init__(self, pool: Pool) -> None:
        self.closed = True  # Until there is something to close.
        self._agents = agents = list(pool.possible_agents or ())
        observations: Any = pool.single_observation_space
        actions: Any = pool.single_action_space
        if not agents:
            raise ValueError("agents can be rows only if the environment names its possible_agents")
        for agent in agents:
            if (observations[agent], actions[agent]) != (
                observations[agents[0]],
                actions[agents[0]],
            ):
                raise ValueError(f"agents {agents[0]!r} and {agent!r} have different spaces")
        self.pool, self.closed = pool, False
        self.num_envs = pool.num_envs * len(agents)
        self.autoreset_mode = AutoresetMode.SAME_STEP
        self.metadata = {**pool.metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = pool.render_mode
        self.single_observation_space = observations[agents[0]]
        self.single_action_space = actions[agents[0]]
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._observations = Tree(self.single_observation_space)
        self._actions = Tree(self.single_action_space)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self.pool.reset(seed=seed, options=options)
        obs, present = self._current()
        return obs, {"agent_present": present}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        tree, count = self._actions, len(self._agents)
        batch: Any = self.pool.step(
            {
                agent: tree.join([leaf.pick(actions)[index::count] for leaf in tree.leaves])
                for index, agent in enumerate(self._agents)
            }
        )
        last = self._rows(batch.obs)
        if batch.ended.any() and self.pool.autoreset_mode is not AutoresetMode.SAME_STEP:
            self.pool.reset(np.flatnonzero(batch.ended))
        obs, present = self._current()
        terminated, truncated = self._join(batch.terminated), self._join(batch.truncated)
        took_part = self._join(batch.valid) | truncated
        terminated |= present & ~took_part
        infos: dict[str, Any] = {"agent_present": took_part}
        if (ended := terminated | truncated).any():
            infos["final_obs"], infos["_final_obs"] = np.full(self.num_envs, None), ended
            for row in np.flatnonzero(ended).tolist():
                env_id, index = divmod(row, count)
                own = self._observations.row(last, row)
                final = batch.info_list[env_id].get("final_obs", {})
                infos["final_obs"][row] = final.get(self._agents[index], own)
        return obs, self._join(batch.rewards), terminated, truncated, infos

    def render(self) -> tuple[Any, ...]:
        return self.pool.render()

    def close_extras(self, **_: Any) -> None:
        self.pool.close()

    def __del__(self) -> None:
        """The pool may have other users, and closes itself once it has none."""

    def _current(self) -> tuple[Any, Any]:
        obs, present = self._rows(self.pool.observe()), self._join(self.pool.agent_mask())
        for leaf in self._observations.leaves:
            leaf.pick(obs)[~present] = 0
        return obs, present

    def _rows(self, obs: dict[Any, Any]) -> Any:
        tree = self._observations
        return tree.join(
            [self._join({agent: leaf.pick(obs[agent]) for agent in obs}) for leaf in tree.leaves]
        )

    def _join(self, by_agent: dict[Any, Any]) -> Any:
        stacked = np.stack([by_agent[agent] for agent in self._agents], axis=1)
        return stacked.reshape(self.num_envs, *stacked.shape[2:])
