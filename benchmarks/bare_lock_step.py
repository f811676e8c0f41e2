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
from operator import itemgetter

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from stepwell._tools.contenders import Contender
from stepwell._tools.stepper import Stepper

WORDS_PER_CACHE_LINE = 16
YIELDS_BEFORE_NAPPING = 5000


def shared(shape, dtype):
    return np.ndarray(shape, dtype, mmap.mmap(-1, math.prod(shape) * np.dtype(dtype).itemsize))


def serve(envs, actions, observations, counters, mine, agents, read):
    caller = os.getppid()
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
        results, own = [], actions.copy()
        if agents:
            own = [dict(zip(agents, row, strict=True)) for row in own]
        for env, action in zip(envs, own, strict=True):
            observation, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                observation, _ = env.reset()
            results.append(read(observation) if read else observation)
        observations[:] = results
        counters[mine] = number


def build(workload):
    count, batches, space = workload.num_envs, workload.action_batches, workload.observation_space
    agents = read = None
    if workload.multi_agent:  # They must be alike, and become the second axis.
        agents = list(space)
        batches = [np.stack([batch[agent] for agent in agents], 1) for batch in batches]
        space, read = batch_space(space[agents[0]], len(agents)), itemgetter(*agents)
    elif isinstance(space, spaces.Dict):
        space, read = space["image"], itemgetter("image")
    example = batches[0]
    actions = shared(example.shape, example.dtype)
    observations = shared((count, *space.shape), space.dtype)
    cores = sorted(os.sched_getaffinity(0))[:count]
    counters = shared((WORDS_PER_CACHE_LINE * (len(cores) + 1),), np.int64).data
    words = [WORDS_PER_CACHE_LINE * (index + 1) for index in range(len(cores))]
    for index, core in enumerate(cores):
        block = slice(count * index // len(cores), count * (index + 1) // len(cores))
        if os.fork() == 0:
            os.sched_setaffinity(0, {core})
            envs = [workload.make_plain() for _ in range(count)[block]]
            serve(envs, actions[block], observations[block], counters, words[index], agents, read)
            os._exit(0)

    def step(batch):
        actions[:] = batch
        counters[0] = number = counters[0] + 1
        for word in words:
            while counters[word] < number:
                os.sched_yield()
        return observations.copy()

    step(example)
    return Stepper(step, lambda: None, batches, count)


BARE_LOCK_STEP = Contender("Bare lock step", [build], required=True)
