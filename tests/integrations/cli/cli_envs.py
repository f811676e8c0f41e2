"""Environments that the tests name on the command line, with this directory as the current one."""

import os
import signal
import threading

import gymnasium
import numpy as np
from gymnasium import spaces

print("cli_envs prints when imported")


class Corridor(gymnasium.Env):
    """Ends after `length` steps, counts them, and insists on the actions a vector env gives."""

    observation_space = spaces.Discrete(2)
    action_space = spaces.Discrete(3)
    steps_taken = 0

    def __init__(self, length=3, objectives=None):
        os.write(1, b"Corridor prints like a C library\n")
        self.length = length
        self.reward = 1.0
        if objectives:
            self.reward_space = spaces.Box(0, 1, (objectives,))
            self.reward = np.ones(objectives, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0
        return 0, {}

    def step(self, action):
        assert isinstance(action, np.int64)
        assert self.position < self.length
        Corridor.steps_taken += 1
        self.position += 1
        return 1, self.reward, self.position == self.length, False, {}


def make_corridor(**kwargs):
    return Corridor(**kwargs)


def raising():
    raise RuntimeError("no [/licence] :smile:\nfor this simulator")


def needs_package():
    import a_missing_simulator  # noqa: F401


def single_seat(lock_path):
    """Belongs to one process, so it passes the command's trial and fails in every contender."""
    if not os.path.exists(f"{lock_path}-{os.getpid()}"):
        open(lock_path, "x").close()
        open(f"{lock_path}-{os.getpid()}", "x").close()
    return Corridor()


def raising_vector_env(num_envs):
    raising()


def crash(actions):
    os.kill(os.getpid(), signal.SIGKILL)


def hang(actions):
    threading.Event().wait()


gymnasium.register("Corridor-v0", Corridor, vector_entry_point=raising_vector_env)


class OldGym(Corridor):
    def step(self, action):
        return 1, 0.0, False, {}


class Pendulum(Corridor):
    """Has the name of a registered id."""
