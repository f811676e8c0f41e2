"""Meta-World as it is evaluated: several tasks, an end at success, and its scripted policies."""

import warnings
from functools import cache

import gymnasium as gym
import metaworld
import numpy as np
from metaworld.policies import ENV_POLICY_MAP

from stepwell import Episode

NAMES = "reach-v3", "pick-place-v3", "drawer-open-v3", "door-open-v3"
LONGEST = 200


@cache
def _benchmark(name):
    return metaworld.MT1(name, seed=0)


class Tasks(gym.Env):
    """Plays the task that `options` names. Meta-World ignores seeds, so the seed picks the goal."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (40,), np.float64)
    action_space = gym.spaces.Box(-1, 1, (4,))

    def __init__(self):
        self.envs = {name: _benchmark(name).train_classes[name]() for name in NAMES}

    def reset(self, *, seed=None, options=None):
        name = options["task"]
        self.env, self.t, self.kind = self.envs[name], 0, NAMES.index(name)
        self.env.set_task(_benchmark(name).train_tasks[seed % 50])
        obs, info = self.env.reset()
        return np.append(obs, self.kind), info

    def step(self, action):
        obs, reward, _, _, info = self.env.step(action)
        self.t += 1
        return np.append(obs, self.kind), reward, bool(info["success"]), self.t == LONGEST, info


def episodes_of(count):
    return [Episode(index // 4, {"task": NAMES[index % 4]}) for index in range(count)]


_POLICIES = [ENV_POLICY_MAP[name]() for name in NAMES]


def scripted(obs, env_ids, episode_start, steps=None):
    """With `steps`, repeats a gentler action that often, which fails some tasks."""
    with warnings.catch_warnings(action="ignore"):  # Each warns that its gain is high.
        actions = [_POLICIES[int(row[-1])].get_action(row[:-1].copy()) for row in obs]
    actions = np.clip(actions, -1, 1).astype(np.float32)
    if steps is None:
        return actions
    return np.repeat(actions[:, None] * np.float32([0.5, 0.5, 0.5, 1]), steps, axis=1)
