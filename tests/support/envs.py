"""One configurable environment, and hooks for it.

Workers import this module, so it imports nothing slow: no pytest, no Hypothesis.
"""

import copy
import time
from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium import spaces

INDEX, EPISODE, T = range(3)  # The columns of a Counter's default observation.


class Counter(gym.Env):
    """Observes `[index, episode, t]`, pays 1 a step and terminates at `t == length`.

    Every hook takes the environment. `observe`, `pay` and `inform` give the observation, reward
    and info. The `on_*` hooks run last in the method that they name, for their side effects.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 17}  # noqa: RUF012

    def __init__(
        self,
        index=0,
        length=3,
        *,
        truncate=False,
        observation_space=None,
        action_space=None,
        reward_space=None,
        render_mode=None,
        observe=lambda env: np.array([env.index, env.episode, env.t], np.float32),
        pay=lambda env: 1.0,
        inform=lambda env: {},
        on_init=lambda env: None,
        on_reset=lambda env: None,
        on_step=lambda env: None,
        on_close=lambda env: None,
    ):
        self.index, self.length, self.truncate = index, length, truncate
        self.observation_space = _own(observation_space, spaces.Box(-np.inf, np.inf, (3,)))
        self.action_space = _own(action_space, spaces.Discrete(5))
        if reward_space is not None:
            self.reward_space = reward_space
        self.render_mode = render_mode
        self.observe, self.pay, self.inform = observe, pay, inform
        self.on_reset, self.on_step, self.on_close = on_reset, on_step, on_close

        self.episode, self.t, self.goal, self.renders = -1, 0, 0, 0
        # What the engine passed in, kept uncopied so that any reuse of its memory shows.
        self.actions, self.seeds, self.options = [], [], []
        on_init(self)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode += 1
        self.t = 0
        self.seeds.append(seed)
        self.options.append(options)
        self.on_reset(self)
        return self.observe(self), self.inform(self)

    def step(self, action):
        self.t += 1
        self.actions.append(action)
        self.on_step(self)
        ended = self.t >= self.length
        flags = (False, ended) if self.truncate else (ended, False)
        return self.observe(self), self.pay(self), *flags, self.inform(self)

    def render(self):
        self.renders += 1
        return np.full((2, 2, 3), self.index, np.uint8)

    def close(self):
        self.on_close(self)

    def run(self, function, *args, **kwargs):
        """Lets a test run any function where the environment lives, through `call`."""
        return function(self, *args, **kwargs)


def _own(space, default):
    return default if space is None else copy.deepcopy(space)


def counters(count=4, length=3, **config):
    """Factories for Counters of one length."""
    return [partial(Counter, index, length, **config) for index in range(count)]


def staggered(count=4, **config):
    """Factories for Counters whose episodes last `2 + index` steps."""
    return [partial(Counter, index, 2 + index, **config) for index in range(count)]


def noop(count=4):
    """Actions for Counters with the default action space."""
    return np.zeros(count, np.int64)


def sample_observation(env):
    """An `observe` hook for any space, which repeats in a seeded run."""
    env.observation_space.seed(int(env.np_random.integers(2**31)))
    return env.observation_space.sample()


def when(hook, **state):
    """A hook that runs `hook` only while the environment's attributes equal `state`."""

    def guarded(env):
        if all(getattr(env, name) == value for name, value in state.items()):
            hook(env)

    return guarded


def wait_for(path):
    """A hook that blocks until the test creates `path`."""

    def wait(env):
        while not path.exists():
            time.sleep(0.002)

    return wait


def log_to(path, describe):
    """A hook that appends the line `describe(env)` to a file, from whichever process."""

    def log(env):
        with path.open("a") as file:
            print(describe(env), file=file)

    return log


class SimulatorError(Exception):
    """An exception type that only the tests know."""


def break_down(env):
    raise SimulatorError("the gearbox seized")


class Words(spaces.Space):
    """A custom space of strings, which Gymnasium has no rule for batching."""

    def contains(self, x):
        return isinstance(x, str)

    def sample(self, mask=None, probability=None):
        return "word " * int(self.np_random.integers(5))

    def __eq__(self, other):
        return isinstance(other, Words)
