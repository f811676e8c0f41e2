"""A small task with episodes of uneven length, its policy, and a plain loop that evaluates it."""

import copy

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from stepwell import Episode


class Reach(gym.Env):
    """A point that is to reach the origin. `options["task"]` sets the episode's length."""

    observation_space = action_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)

    def __init__(self, on_reset=lambda env: None, on_step=lambda env: None):
        self.on_reset, self.on_step = on_reset, on_step

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.task, self.t, self.place = options["task"], 0, self.np_random.uniform(-2, 2, 2)
        self.on_reset(self)
        return self.place.copy(), {}

    def step(self, action):
        assert self.t < self.length, "stepped past the end"
        self.t, self.place = self.t + 1, self.place + action
        self.on_step(self)
        distance = float(np.abs(self.place).max())
        info = {"task": {"is_success": distance < 0.12, "place": self.place.copy()}, "t": self.t}
        return self.place.copy(), -distance, False, self.t == self.length, info

    @property
    def length(self):
        return 3 + 7 * self.task % 11


def episodes_of(count):
    return [Episode(100 + task // 2, {"task": task}) for task in range(count)]


def steer(obs, env_ids, episode_start, steps=None):
    actions = -0.3 * np.sign(obs)
    return actions if steps is None else actions[:, None] / np.arange(1, steps + 1)[:, None]


def plain_loop(policy, make_env, episodes, succeeded=lambda info: info["task"]["is_success"]):
    """Returns the returns, lengths, successes and last infos of one environment in a loop."""
    env, rows = make_env(), []
    for episode in episodes:
        obs, _ = env.reset(seed=episode.seed, options=episode.options)
        total, length, success, ended = 0.0, 0, False, False
        while not ended:
            (actions,) = policy(obs[None], np.array([0]), np.array([length == 0]))
            for action in np.atleast_2d(actions):
                obs, reward, terminated, truncated, info = env.step(action)
                total, length, success = (
                    total + float(reward),
                    length + 1,
                    success or succeeded(info),
                )
                if ended := terminated or truncated:
                    break
        rows.append((total, length, bool(success), copy.deepcopy(info)))
    env.close()
    returns, lengths, successes, infos = zip(*rows, strict=True)
    return np.array(returns), np.array(lengths), np.array(successes), list(infos)
