"""Steps two halves of a pool in turn, so that the policy and the environments work at once."""

import argparse
from functools import partial

import gymnasium
import numpy as np

import stepwell

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=200_000)
args = parser.parse_args()


def policy(obs):
    """Pushes the cart the way that the pole leans."""
    return (obs[:, 2] > 0).astype(np.int64)


env_fns = [partial(gymnasium.make, "CartPole-v1")] * 64
with stepwell.Pool(env_fns, autoreset_mode="SameStep") as pool:
    # Every other environment, so that each half has work for every worker.
    halves = pool.env_ids[0::2], pool.env_ids[1::2]
    for half in halves:
        pool.send_reset(half, seed=0)
    steps = episodes = 0
    while steps < args.steps:
        for half in halves:
            batch = pool.recv(env_ids=half)  # The other half goes on stepping.
            pool.send(policy(batch.obs), half)
            steps += batch.valid.sum()
            episodes += batch.ended.sum()

print(f"{steps} steps, {episodes} episodes")
