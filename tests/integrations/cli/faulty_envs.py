"""An environment for each fault that `stepwell check` looks for."""

import asyncio
import ctypes
import os
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from tests.support.stateful import Curriculum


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


class Waits(Sound):
    def draw(self):
        time.sleep(0.005)
        return 0


class Awaits(Sound):
    async def step(self, action):
        await asyncio.sleep(0.005)
        return super().step(action)


class Flaky(Sound):
    """Fails in `how` at every `every`-th call of `where`, unless this process is spared.

    With `spare`, the name of a file, the first process to build one never fails.
    """

    def __init__(self, how="raise", where="step", every=100, spare=None):
        self.how, self.where, self.every, self.calls = how, where, every, 0
        if spare:
            if not os.path.exists(spare):
                Path(spare).write_text(str(os.getpid()))
            if Path(spare).read_text() == str(os.getpid()):
                self.where = None
        self.count("construction")

    def count(self, call):
        if call == self.where:
            self.calls += 1
            if self.calls % self.every == 0:
                self.misbehave()

    def misbehave(self):
        if self.how == "raise":
            raise ConnectionError("the [/licence] server said no")
        if self.how == "exit":
            sys.exit(0)
        subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"])
        if self.how == "crash":
            os.abort()
        while self.how == "hang-in-c":
            ctypes.PyDLL(None).sleep(300)
        time.sleep(300)

    def reset(self, *, seed=None, options=None):
        self.count("reset")
        return super().reset(seed=seed)

    def step(self, action):
        self.count("step")
        return super().step(action)

    def close(self):
        self.count("close")


def with_a_curriculum():
    return Curriculum(Sound(), raise_every=1)


def normalised():
    return gym.wrappers.NormalizeReward(Sound())
