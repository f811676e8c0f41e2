"""Presents each agent of each environment as a row, so that one policy can be trained for all."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from stepwell import Batch, Pool
from stepwell._adapters.idle_threads import IdleThreads
from stepwell._adapters.restart_infos import LastInfos
from stepwell.adapting import Tree, batch_infos, copy_value

_OF_THE_ENVIRONMENT = "episode", "env_failure"


class AgentRows(VectorEnv[Any, Any, Any]):
    """A single-agent vector environment with a row for each agent of a multi-agent pool.

    Row `i * len(possible_agents) + j` is agent `j` of environment `i`. Autoreset is same-step.

    While an agent is absent its row is zero, and `infos["agent_present"]` is false. That stretch
    terminates when the agent comes back, so no transition joins two of its episodes.
    """

    def __init__(self, pool: Pool) -> None:
        self.closed = True  # Until there is something to close.
        self._agents = agents = list(pool.possible_agents or ())
        observations: Any = pool.single_observation_space
        actions: Any = pool.single_action_space
        if not agents:
            raise ValueError("agents can be rows only if the environment names its possible_agents")
        of_first = observations[agents[0]], actions[agents[0]]
        for agent in agents:
            if (observations[agent], actions[agent]) != of_first:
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
        self._last_infos = LastInfos.of(pool)
        self._idle_threads = IdleThreads.of(pool)
        self._obs, self._present = self._current()

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if "reset_mask" in (options or ()):
            raise ValueError("agents share their environment, so a row can't be reset alone")
        batch = self._filled(self.pool.reset(seed=seed, options=options))
        self._obs, self._present = self._current()
        infos = batch_infos(self._by_row(batch.info_list))
        return copy_value(self._obs), {**infos, "agent_present": self._present.copy()}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        tree, count = self._actions, len(self._agents)
        if self._idle_threads:
            self._idle_threads.before_step()
        batch: Any = self.pool.step(
            {
                agent: tree.join([leaf.pick(actions)[index::count] for leaf in tree.leaves])
                for index, agent in enumerate(self._agents)
            }
        )
        before, acted = self._obs, self._present
        if (self._join(batch.valid) & ~acted).any():
            raise ValueError("agents that take turns can't be rows, which act on every step")
        outcomes = list(self._filled(batch).by_env())
        each = self._with_new_episodes(batch, outcomes)
        self._obs, self._present = self._current()
        terminated, truncated = self._join(batch.terminated), self._join(batch.truncated)
        terminated |= self._present & ~acted

        by_row, ended = self._by_row(each), terminated | truncated
        final_obs = np.full(self.num_envs, None)
        for row in np.flatnonzero(ended).tolist():
            info, agent = each[row // count], self._agents[row % count]
            last = info.get("final_obs", outcomes[row // count].obs) if acted[row] else {}
            final_obs[row] = last[agent] if agent in last else self._observations.row(before, row)
            by_row[row] = {**by_row[row], "final_info": info.get("final_info", info).get(agent, {})}
        infos = {**batch_infos(by_row), "agent_present": acted}
        if ended.any():
            infos["final_obs"], infos["_final_obs"] = final_obs, ended
        return copy_value(self._obs), self._join(batch.rewards), terminated, truncated, infos

    def render(self) -> tuple[Any, ...]:
        return self.pool.render()

    def close_extras(self, **_: Any) -> None:
        self.pool.close()

    def __del__(self) -> None:
        """Leave the pool open: it may have other users, and closes itself once it has none."""

    def _go_on_from(self, restored: Batch) -> Any:
        """Take up the episodes that the pool has restored, and return their observations."""
        self._obs, self._present = self._current()
        return copy_value(self._obs)

    def _filled(self, batch: Any) -> Any:
        if self._last_infos:
            self._last_infos.fill(batch)
        return batch

    def _with_new_episodes(self, batch: Any, outcomes: list[Any]) -> list[dict[Any, Any]]:
        """Return each environment's infos as under same-step autoreset, resetting it if need be."""
        each: list[dict[Any, Any]] = list(batch.info_list)
        if batch.ended.any() and self.pool.autoreset_mode is not AutoresetMode.SAME_STEP:
            ended = np.flatnonzero(batch.ended).tolist()
            fresh = self._filled(self.pool.reset(ended)).info_list
            for env_id, new in zip(ended, fresh, strict=True):
                old = each[env_id]
                own = {key: old[key] for key in _OF_THE_ENVIRONMENT if key in old}
                each[env_id] = {**new, **own, "final_obs": outcomes[env_id].obs, "final_info": old}
        return each

    def _by_row(self, each: list[dict[Any, Any]]) -> list[dict[Any, Any]]:
        """Split each environment's infos into an info for each of its agents."""
        rows = []
        for info in each:
            for agent in self._agents:
                own = {key: info[key] for key in _OF_THE_ENVIRONMENT if key in info}
                if totals := own.get("episode"):
                    own["episode"] = {**totals, "r": totals["r"][agent], "dr": totals["dr"][agent]}
                rows.append({**info.get(agent, {}), **own})
        return rows

    def _current(self) -> tuple[Any, Any]:
        """Return the latest observations by row, and a mask of the agents that are present."""
        obs, present = self._rows(self.pool.observe()), self._join(self.pool.agent_mask())
        for leaf in self._observations.leaves:
            leaf.pick(obs)[~present] = 0
        return obs, present

    def _rows(self, obs: dict[Any, Any]) -> Any:
        """Turn observations by agent into one batch of rows."""
        tree = self._observations
        return tree.join(
            [self._join({agent: leaf.pick(obs[agent]) for agent in obs}) for leaf in tree.leaves]
        )

    def _join(self, by_agent: dict[Any, Any]) -> Any:
        """Interleave the agents' arrays into one, with a row for each agent and environment."""
        stacked = np.stack([by_agent[agent] for agent in self._agents], axis=1)
        return stacked.reshape(self.num_envs, *stacked.shape[2:])
