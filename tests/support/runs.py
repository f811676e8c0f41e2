"""Runs in which every result depends on all that came before it in its episode."""

import numpy as np
from gymnasium.vector import AutoresetMode


def _observe(env):
    level = (env.options[-1] or {}).get("level", -1)
    moves = sum(step * int(action) for step, action in enumerate(env.actions[::-1][: env.t], 1))
    return np.array([env.np_random.random() + level, moves + env.goal / 8, env.t], np.float32)


SENSITIVE = {
    "observe": _observe,
    "pay": lambda env: env.np_random.normal(),
    "inform": lambda env: {"t": env.t},
}
"""Hooks for a `Counter` that carries nothing but its generator from one episode to the next."""


def results(batch):
    for info in batch.info_list:
        info.get("episode", {}).pop("t", None)
    return batch.obs, batch.rewards, batch.terminated, batch.truncated, batch.valid, batch.info_list


def play(pool, steps, seed=None):
    """The results of random actions, after a reset if there is a seed."""
    pool.action_space.seed(steps)
    seen = [] if seed is None else [results(pool.reset(seed=seed))]
    for _ in range(steps):
        if pool.autoreset_mode is AutoresetMode.DISABLED and (ended := pool.ended()).any():
            seen.append(results(pool.reset(np.flatnonzero(ended))))
        seen.append(results(pool.step(pool.action_space.sample())))
    return seen
