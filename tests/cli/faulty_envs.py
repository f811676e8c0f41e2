"""An environment for each fault that `stepwell check` looks for."""

import os
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Sound(gym.Env):
    observation_space = spaces.Box(0, 9, (2,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        return self.observe(), float(action), self.t == 5, False, self.inform()

    def observe(self):
        return np.array([self.draw(), self.t], np.float32)

    def draw(self):
        return self.np_random.random()

    def inform(self):
        return {"score": 0 if self.np_random.random() < 0.5 else 0.5}


class OutOfBounds(Sound):
    observation_space = spaces.Box(0, 3, (2,))


class ReusesBuffer(Sound):
    def __init__(self):
        self.buffer = np.zeros(2, np.float32)

    def observe(self):
        self.buffer[:] = super().observe()
        return self.buffer


class IgnoresSeed(Sound):
    def draw(self):
        return np.random.default_rng().random()


class GlobalGenerator(Sound):
    def draw(self):
        return np.random.random()


class SharesState(Sound):
    level = 0

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        SharesState.level = self.np_random.random()
        return result

    def draw(self):
        return SharesState.level if self.t else 0


class OwnGenerator(Sound):
    def reset(self, *, seed=None, options=None):
        if seed is not None or not hasattr(self, "own"):
            self.own = np.random.default_rng(seed)
        return super().reset(seed=seed)

    def draw(self):
        return self.own.random()


class ReportsTime(Sound):
    def inform(self):
        return {"clock": time.time()}


class Crashes(Sound):
    def draw(self):
        return os.abort() if self.t == 3 else 0


class Waits(Sound):
    def draw(self):
        time.sleep(0.005)
        return 0


def normalised():
    return gym.wrappers.NormalizeReward(Sound())
