"""A multi-agent environment whose agents come and go, in PettingZoo's form."""

from functools import partial

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

# The times at which each agent is in the episode. It is terminated at the end of a stretch.
STRETCHES = {"a": [range(7)], "b": [range(2), range(5, 7)], "c": [range(3, 7)]}


class Relay(ParallelEnv):
    """`b` leaves at step 2 and returns at 5, `c` joins at 3, and time runs out at 7."""

    metadata = {"name": "relay"}  # noqa: RUF012
    possible_agents = ("a", "b", "c")
    render_mode = None

    def __init__(self, index=0, alike=False, objectives=None, on_step=lambda env: None):
        self.index, self.alike, self.objectives, self.on_step = index, alike, objectives, on_step
        self.goal = 0

    def observation_space(self, agent):
        box = spaces.Box(0, 99, (3,))
        if agent == "c" and not self.alike:
            return spaces.Dict(observation=box, action_mask=spaces.MultiBinary(3))
        return box

    def action_space(self, agent):
        return spaces.Box(-1, 1, (2,)) if agent == "b" and not self.alike else spaces.Discrete(3)

    def reward_space(self, agent):
        return spaces.Box(0, 99, (self.objectives[agent],), np.int32)

    def reset(self, seed=None, options=None):
        if seed is not None or not hasattr(self, "np_random"):
            self.np_random = np.random.default_rng(seed)
        self.t, self.agents, self.given = 0, ["a", "b"], None
        return self._observe(self.agents), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert sorted(actions) == self.agents
        self.t, self.given, before = self.t + 1, actions, self.agents
        self.on_step(self)
        self.agents = [a for a, own in STRETCHES.items() if any(self.t in each for each in own)]
        told = sorted({*before, *self.agents})
        rewards = {a: self.t + int(np.sum(actions[a]) > 0) if a in before else 0 for a in told}
        if self.objectives:
            rewards = {a: np.full(self.objectives[a], reward) for a, reward in rewards.items()}
        return (
            self._observe(told),
            rewards,
            {agent: agent not in self.agents and self.t < 7 for agent in told},
            dict.fromkeys(told, self.t == 7),
            {agent: {"t": self.t} if agent == "a" else {} for agent in told},
        )

    def state(self):
        return np.array([self.index, self.t])

    def _observe(self, agents):
        obs = {a: np.array([self.t + 1, self.goal, self.np_random.random()], "f") for a in agents}
        if "c" in obs and not self.alike:
            obs["c"] = {"observation": obs["c"], "action_mask": np.array([1, 0, 1], np.int8)}
        return obs


def relays(count=3, **config):
    return [partial(Relay, index, **config) for index in range(count)]
