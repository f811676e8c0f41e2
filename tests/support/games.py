"""A turn-based game with every awkward feature, and PettingZoo's own loop as the reference."""

import copy

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv


class Knockout(AECEnv):
    """Four players take turns. Move 0 earns another turn, and move 1 knocks out the next player.

    Every move pays its player, and charges the others. The game is cut short after 12 moves. With
    the option "walkover", that many are out from the start. One array holds all observations.
    """

    metadata = {"name": "knockout"}  # noqa: RUF012
    possible_agents = ("a", "b", "c", "d")

    def __init__(self):
        self.shown = np.zeros(2, np.int64)

    def observation_space(self, agent):
        return spaces.Box(0, 99, (2,), np.int64)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def observe(self, agent):
        self.shown[:] = self.moves, self.possible_agents.index(agent)
        return self.shown

    def reset(self, seed=None, options=None):
        out = (options or {}).get("walkover", 0)
        self.agents, self.moves = list(self.possible_agents), 0
        self.rewards = dict.fromkeys(self.agents, 0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.5 * bool(out))
        self.terminations = {agent: at >= 4 - out for at, agent in enumerate(self.agents)}
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {agent: {"action_mask": np.ones(3, np.int8)} for agent in self.agents}
        self.agent_selection, self._skip_agent_selection = "a", None
        self._deads_step_first()

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            return self._was_dead_step(action)
        self.moves += 1
        self._cumulative_rewards[mover] = 0
        self.rewards = {agent: 1 + action if agent == mover else -0.25 for agent in self.agents}
        at = self.agents.index(mover)
        order = [*self.agents[at + 1 :], *self.agents[: at + 1]] * 2
        if action == 1:
            self.terminations[order.pop(0)] = True
        if sum(not self.terminations[agent] for agent in self.agents) <= 1:
            self.terminations = dict.fromkeys(self.agents, True)
        elif self.moves == 12:
            self.truncations = {agent: not self.terminations[agent] for agent in self.agents}
        self.agent_selection = mover if action == 0 else order[0]
        self._accumulate_rewards()
        self._deads_step_first()
        return None


def choose(obs, info, number, cheats=False):
    """Picks a legal move by a number. One who `cheats` now and then picks an illegal one."""
    mask = obs["action_mask"] if isinstance(obs, dict) else info.get("action_mask", [1] * 3)
    moves = np.flatnonzero(mask)
    if cheats and number % 7 == 0 and len(moves) < len(mask):
        moves = np.flatnonzero(np.logical_not(mask))
    return int(moves[number % len(moves)])


def own_loop(env, seed, numbers, cheats=False, options=None):
    """Plays one game by `agent_iter`. Returns each agent with what `last` gave, and the moves."""
    env.reset(seed=seed, options=options)
    turns, moves = [], []
    for agent in env.agent_iter():
        obs, _, terminated, truncated, info = last = env.last()
        turns.append((agent, copy.deepcopy(last)))
        if not (terminated or truncated):
            moves.append((agent, choose(obs, info, next(numbers), cheats)))
        env.step(None if terminated or truncated else moves[-1][1])
    return turns, moves
