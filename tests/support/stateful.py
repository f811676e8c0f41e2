"""Environments that remember something from one episode to the next."""

import io

import gymnasium as gym
import numpy as np
from gymnasium import wrappers

from stepwell import Pool
from tests.support.compare import assert_identical


class Hooked(gym.Wrapper):
    """Calls `hook(self)` before the call `at`, "step" or "reset", on which `marker` exists.

    It removes that file, so a test decides when and where a failure comes, from outside.
    """

    def __init__(self, env, marker, hook, at="step"):
        super().__init__(env)
        self.marker, self.hook, self.at = marker, hook, at

    def reset(self, **kwargs):
        self._maybe("reset")
        return super().reset(**kwargs)

    def step(self, action):
        self._maybe("step")
        return super().step(action)

    def _maybe(self, call):
        if call == self.at and self.marker and self.marker.exists():
            self.marker.unlink()
            self.hook(self)


class Curriculum(gym.Wrapper):
    """Counts all its steps, and pays more as that count grows."""

    def __init__(self, env, raise_every=7):
        super().__init__(env)
        self.lifetime, self.raise_every, self.bonus = 0, raise_every, 0.0

    def step(self, action):
        obs, reward, *rest = super().step(action)
        self.lifetime += 1
        return obs, reward + self.lifetime // self.raise_every + self.bonus, *rest


def pendulum(marker=None, hook=None, at="step", length=5):
    return Hooked(gym.make("Pendulum-v1", max_episode_steps=length), marker, hook, at)


def normalised(*args, **kwargs):
    """CleanRL's stack for continuous control."""
    env = wrappers.ClipAction(wrappers.RecordEpisodeStatistics(pendulum(*args, **kwargs)))
    env = wrappers.NormalizeObservation(env)
    env = wrappers.TransformObservation(env, lambda obs: np.clip(obs, -10, 10), None)
    return wrappers.NormalizeReward(env)


def with_curriculum(*args, raise_every=7, **kwargs):
    return Curriculum(pendulum(*args, **kwargs), raise_every)


def torques(step, count):
    return np.sin(np.arange(count, dtype=np.float32) + step)[:, None]


def run(pool, steps, before=lambda step: None):
    """The results of these steps, whose actions depend only on their numbers."""
    seen = []
    for step in steps:
        before(step)
        batch = pool.step(torques(step, pool.num_envs))
        seen.append((batch.obs, batch.rewards, batch.terminated, batch.truncated, batch.valid))
    return seen


def assert_goes_on_alike(pool, other, steps=range(100, 120)):
    assert_identical(run(pool, steps), run(other, steps))


def started(make, steps=23, **options):
    pool = Pool([make] * 3, journal=True, **{"workers": 0, **options})
    pool.reset(seed=0)
    run(pool, range(steps))
    return pool


def saved(pool):
    file = io.BytesIO()
    pool.save(file)
    file.seek(0)
    return file
