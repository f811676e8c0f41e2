"""Evaluates Meta-World episodes of uneven length, beside batches on Gymnasium's AsyncVectorEnv.

Meta-World holds MuJoCo back, so it needs an environment of its own: pip install . metaworld
"""

import multiprocessing
import sys
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import claims
import gymnasium
import numpy as np

import stepwell
from stepwell import usable_cores
from stepwell._tools.paired import median, paired_ratio, turn_order

sys.path.append(str(Path(__file__).parents[1]))
from tests.support import metaworld_tasks
from tests.support.robots import plain_loop

NUM_ENVS = 8
BUILT = []
"""Instances that forks inherit, so that no contender pays for building its environments."""


def built():
    return BUILT.pop()


def bare_loop(policy, episodes):
    start = time.perf_counter()
    lengths = plain_loop(policy, lambda: BUILT[0], episodes, lambda info: info["success"])[1]
    return lengths.sum() / (time.perf_counter() - start)


def limit(policy, episodes):
    """Returns the summed rates of a plain loop on each core, which share the episodes out."""
    cores, kinds = usable_cores(), len(metaworld_tasks.NAMES)
    shares = [
        [it for at, it in enumerate(episodes) if at // kinds % cores == core]
        for core in range(cores)
    ]
    with multiprocessing.get_context("fork").Pool(cores) as processes:
        return sum(processes.map(partial(bare_loop, policy), shares, 1))


def ours(policy, episodes, **options):
    # By default, a factory that changes `BUILT` would get a process for each environment.
    options |= {"num_envs": NUM_ENVS, "workers": usable_cores(), "context": "fork"}
    start = time.perf_counter()
    result = stepwell.evaluate(policy, built, episodes, **options)
    return result.lengths.sum() / (time.perf_counter() - start)


class WithEpisodes(gymnasium.Wrapper):
    """Gymnasium gives all environments the same options, so each picks its own from a list."""

    def __init__(self, index):
        super().__init__(BUILT[index])
        self.index = index

    def reset(self, *, seed=None, options=None):
        self.episode = options["episodes"][self.index] if options else self.episode
        return self.env.reset(seed=self.episode.seed, options=self.episode.options)


def in_batches(policy, episodes):
    """Steps each batch of episodes until its longest has ended, and counts only their own steps."""
    start, steps = time.perf_counter(), 0
    env_fns = [partial(WithEpisodes, index) for index in range(NUM_ENVS)]
    with closing(gymnasium.vector.AsyncVectorEnv(env_fns, context="fork")) as envs:
        for first in range(0, len(episodes), NUM_ENVS):
            obs, _ = envs.reset(options={"episodes": episodes[first : first + NUM_ENVS]})
            running, queued = np.ones(NUM_ENVS, bool), []
            while running.any():
                if not queued:
                    actions = policy(obs, None, None)
                    queued = list(actions.reshape(NUM_ENVS, -1, 4).swapaxes(0, 1))
                obs, _, terminated, truncated, _ = envs.step(queued.pop(0))
                steps += running.sum()
                running &= ~(terminated | truncated)
    return steps / (time.perf_counter() - start)


def shares(args, steps):
    BUILT[:] = BUILT or [metaworld_tasks.Tasks() for _ in range(NUM_ENVS)]
    chunked = steps is not None
    ways = {
        "limit": limit,
        "Stepwell": partial(ours, chunked=chunked),
        "with the policy in the workers": partial(ours, chunked=chunked, policy_in="workers"),
        "without lock step": partial(ours, chunked=chunked, lock_step=False),
        "batches on Gymnasium": in_batches,
    }
    policy = partial(metaworld_tasks.scripted, steps=steps)
    rates = {name: [] for name in ways}
    for number in range(args.rounds):
        for name in turn_order(list(ways), number):
            rates[name].append(ways[name](policy, metaworld_tasks.episodes_of(args.episodes)))
    bare = rates.pop("limit")
    each = [f"{name} {paired_ratio(own, bare):.2f}" for name, own in rates.items()]
    return f"Shares of the limit of {median(bare).median:,.0f} steps/s: {'; '.join(each)}"


def chunks_of_8(args):
    return shares(args, 8)


def single_steps(args):
    return shares(args, None)


if __name__ == "__main__":
    claims.run(__doc__, chunks_of_8, single_steps, rounds=7, episodes=192)
