"""The least that any lock-step vector environment must do, as a yardstick. Linux on x86 only.

The limit's loops never wait for each other. This one does, so the gap between the two is the
price of lock step on the machine at hand: hand-overs, and waiting for the slowest core. It returns
observations and nothing else: no rewards, flags, final observations, infos, checks or errors.
"""

import itertools
import math
import mmap
import os
import time

import numpy as np
from gymnasium import spaces

from stepwell._bench.contenders import Contender
from stepwell._bench.stepper import Stepper

WORDS_PER_CACHE_LINE = 16
YIELDS_BEFORE_NAPPING = 5000


def shared(shape, dtype):
    return np.ndarray(shape, dtype, mmap.mmap(-1, math.prod(shape) * np.dtype(dtype).itemsize))


def serve(env_fns, actions, observations, counters, mine, key):
    caller = os.getppid()
    envs = [make_env() for make_env in env_fns]
    for env in envs:
        env.reset()
    for number in itertools.count(1):
        tries = 0
        while counters[0] < number:
            os.sched_yield()
            tries += 1
            if tries > YIELDS_BEFORE_NAPPING or number == 1:
                time.sleep(0.005)
                if os.getppid() != caller:
                    return
        results = []
        for env, action in zip(envs, actions.copy(), strict=True):
            observation, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                observation, _ = env.reset()
            results.append(observation[key] if key else observation)
        observations[:] = results
        counters[mine] = number


def build(workload):
    count, example = workload.num_envs, workload.action_batches[0]
    key = "image" if isinstance(workload.observation_space, spaces.Dict) else None
    space = workload.observation_space[key] if key else workload.observation_space
    actions = shared(example.shape, example.dtype)
    observations = shared((count, *space.shape), space.dtype)
    cores = sorted(os.sched_getaffinity(0))[:count]
    counters = shared((WORDS_PER_CACHE_LINE * (len(cores) + 1),), np.int64).data
    words = [WORDS_PER_CACHE_LINE * (index + 1) for index in range(len(cores))]
    for index, core in enumerate(cores):
        block = slice(count * index // len(cores), count * (index + 1) // len(cores))
        if os.fork() == 0:
            os.sched_setaffinity(0, {core})
            own = workload.env_fns[block], actions[block], observations[block]
            serve(*own, counters, words[index], key)
            os._exit(0)

    def step(batch):
        actions[:] = batch
        counters[0] = number = counters[0] + 1
        for word in words:
            while counters[word] < number:
                os.sched_yield()
        return observations.copy()

    step(example)
    return Stepper(step, lambda: None, workload.action_batches, count)


BARE_LOCK_STEP = Contender("Bare lock step", [build], required=True)
