"""Makes a PettingZoo or RLlib environment step like a single-agent one. See `_schema.roster`."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from stepwell._schema.roster import (
    ACTS,
    ALIVE,
    OBSERVED,
    STATUS,
    TERMINATED,
    TOOK_PART,
    TRUNCATED,
    Agent,
    AnyValue,
    Roster,
    Turn,
    blank,
)
from stepwell._shard.attributes import get_attribute
from stepwell._shard.messages import Description

ALL = "__all__"

_NUMBERS = frozenset({int, float, np.float32, np.float64})


def is_multi_agent(env: Any) -> bool:
    """Goes by what `env` offers, so that neither library is imported."""
    if hasattr(env, "agent_iter"):
        raise TypeError(
            f"{env} is a turn-based (AEC) environment, and Stepwell steps parallel ones. Use its "
            "parallel_env(), or pettingzoo.utils.conversions.turn_based_aec_to_parallel(env)"
        )
    of_rllib = "possible_agents", "get_observation_space", "get_action_space"
    return is_pettingzoo(env) or all(hasattr(env.unwrapped, name) for name in of_rllib)


def is_pettingzoo(env: Any) -> bool:
    return callable(getattr(env, "observation_space", None))


def find_roster(env: Any, vector_rewards: bool) -> Roster | None:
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
    return Roster(agents, by_agent(observation_of), by_agent(action_of), rewards)


def _reward_space_of(env: Any) -> Callable[[Agent], Any]:
    for name in ("reward_spaces", "reward_space"):
        try:
            found = get_attribute(env, name)
        except AttributeError:
            continue
        if callable(found):
            return found  # type: ignore[no-any-return]
        return found.__getitem__ if isinstance(found, dict | spaces.Dict) else lambda _: found  # noqa: B023
    raise ValueError("vector_rewards needs reward_space(agent), which the environment lacks")


class Team:
    """In PettingZoo, `env.agents` act, and an episode ends when none is left. In RLlib, those
    that were just given an observation act, and `"__all__"` ends the episode."""

    def __init__(self, env: Any, vector_rewards: bool) -> None:
        self._env = env
        self._pettingzoo = is_pettingzoo(env)
        self._roster = roster = find_roster(env, vector_rewards)
        self._blanks = {a: blank(s) for a, s in roster.observation_space.items()} if roster else {}
        self._acting: list[Agent] = []
        self._alive: Iterable[Agent] = ()

    def describe(self) -> Description:
        roster, env = self._roster, self._env
        unknown = AnyValue(), AnyValue(), None
        observations, actions, rewards = roster.row_spaces() if roster else unknown
        metadata, render_mode = (
            dict(getattr(env, "metadata", {})),
            getattr(env, "render_mode", None),
        )
        return Description(
            observations, actions, rewards, metadata, render_mode, None, True, roster
        )

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        obs, infos = self._env.reset(seed=seed, options=options)
        obs, infos = self._set_aside(obs, infos)
        self._alive = self._acting = list(self._env.agents if self._pettingzoo else obs)
        return self._fold_observation(Turn(obs, self._statuses(obs), {}, {})), _filled(infos)

    def step(self, actions: Any) -> tuple[Any, Any, bool, bool, Any]:
        wanted = {agent: actions[agent] for agent in self._acting}
        obs, rewards, terminated, truncated, infos = self._env.step(wanted)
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
        turn = Turn(obs, self._statuses(obs), rewards, outcomes)
        reward = self._fold_rewards(turn)
        return self._fold_observation(turn), reward, finished, cut_short, _filled(infos)

    def _set_aside(self, obs: Any, infos: Any) -> tuple[Any, Any]:
        """Observations that are no agent's, such as PettingZoo's "common", become infos."""
        if not (self._pettingzoo and self._roster) or obs.keys() <= self._blanks.keys():
            return obs, infos
        others = {key: {**infos.get(key, {}), "obs": obs[key]} for key in obs.keys() - self._blanks}
        return {key: obs[key] for key in obs if key not in others}, {**infos, **others}

    def _statuses(self, obs: dict[Agent, Any]) -> dict[Agent, int]:
        statuses = dict.fromkeys(self._alive, ALIVE)
        for agent in self._acting:
            statuses[agent] = ALIVE | ACTS
        for agent in obs:
            statuses[agent] = statuses.get(agent, 0) | OBSERVED
        return statuses

    def _fold_observation(self, turn: Turn) -> Any:
        if self._roster is None:
            return turn
        self._check_known(turn.statuses)
        status = [turn.statuses.get(agent, 0) for agent in self._roster.agents]
        return {**self._blanks, **turn.obs, STATUS: np.array(status, np.uint8)}

    def _fold_rewards(self, turn: Turn) -> Any:
        roster = self._roster
        if roster is None:
            return sum(turn.rewards.values())
        self._check_known(turn.rewards)
        outcomes = [turn.outcomes.get(agent, 0) for agent in roster.agents]
        if roster.reward_space is None and _NUMBERS.issuperset(map(type, turn.rewards.values())):
            return np.array(
                [turn.rewards.get(it, 0) for it in roster.agents] + outcomes, np.float64
            )
        vector = np.zeros(roster.outcomes.stop)
        for agent, reward in turn.rewards.items():
            place = roster.reward_places[agent]
            size = place.stop - place.start
            if np.size(reward) != size:
                advice = "" if roster.reward_space else "; for vectors, pass vector_rewards=True"
                raise ValueError(
                    f"the reward of {agent!r}, {reward}, is not of size {size}{advice}"
                )
            vector[place] = np.ravel(reward)
        vector[roster.outcomes] = outcomes
        return vector

    def _check_known(self, by_agent: dict[Agent, Any]) -> None:
        if not by_agent.keys() <= self._blanks.keys():
            strangers = [agent for agent in by_agent if agent not in self._blanks]
            raise ValueError(f"the environment reports {strangers}, not among its possible_agents")


def _filled(infos: dict[Agent, Any]) -> dict[Agent, Any]:
    """Agents' empty infos would make every step need a reply."""
    return {key: info for key, info in infos.items() if type(info) is not dict or info}
