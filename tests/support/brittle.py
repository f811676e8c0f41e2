"""Environments whose failures depend on their episode, for `stepwell replay` to reproduce."""

import gymnasium as gym

from tests.support.envs import Counter, break_down
from tests.support.faults import segfault
from tests.support.runs import SENSITIVE


def _in_step(hook):
    def check(env):
        if env.goal and env.actions[::-1][: env.t][:2] == [4, 3] and env.np_random.random() < 0.5:
            hook(env)

    return Counter(length=5, on_step=check, **SENSITIVE)


def _in_reset(hook):
    return Counter(on_reset=lambda env: env.np_random.random() < 0.1 and hook(env), **SENSITIVE)


def raises_in_step():
    return _in_step(break_down)


def crashes_in_step():
    return _in_step(segfault)


def raises_in_reset():
    return _in_reset(break_down)


def crashes_in_reset():
    return _in_reset(segfault)


def mended():
    return _in_step(lambda env: None)


def cartpole():
    """Its own assertion refuses the action 2."""
    return gym.make("CartPole-v1", max_episode_steps=50, sutton_barto_reward=True)
