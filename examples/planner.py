"""Swings a pendulum up with no training, by trying plans on branches of the real episode.

Before each move, a snapshot of the episode is loaded into a second pool, each of whose environments
tries one plan. The simulator needs no way to copy or set its state.
"""

import argparse
from functools import partial

import gymnasium
import numpy as np

import stepwell

PLANS, MOVES_AHEAD, STEPS_PER_MOVE = 32, 6, 4

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=200)
args = parser.parse_args()


def choose(branches, snapshot, last_best):
    """Returns the best of some random plans and of what remains of the last best."""
    space = branches.single_action_space
    plans = random.normal(np.roll(last_best, -1, 0)[:, None], 1.5, (MOVES_AHEAD, PLANS, 1))
    plans[:, 0] = np.roll(last_best, -1, 0)
    plans = plans.clip(space.low, space.high).astype(space.dtype)
    branches.load_snapshot(snapshot)
    rollout = branches.step_many(plans.repeat(STEPS_PER_MOVE, 0))
    # What comes after an episode's end is the branch's own next episode, and does not count.
    counts = rollout.ended.cumsum(0) - rollout.ended == 0
    return plans[:, (rollout.rewards * counts).sum(0).argmax()]


make_env, random = partial(gymnasium.make, "Pendulum-v1"), np.random.default_rng(0)
with (
    stepwell.Pool([make_env], workers=0, journal=True, autoreset_mode="SameStep") as real,
    stepwell.Pool([make_env] * PLANS, journal=True, autoreset_mode="SameStep") as branches,
):
    real.reset(seed=0)
    best, total, returns = np.zeros((MOVES_AHEAD, 1), np.float32), 0.0, []
    for step in range(args.steps):
        if step % STEPS_PER_MOVE == 0:
            best = choose(branches, real.snapshot(0), best)
        batch = real.step(best[:1])
        total += batch.rewards[0]
        if batch.ended[0]:
            returns.append(total)
            total = 0.0

print(f"{len(returns)} episodes, with a mean return of {np.mean(returns):.0f}")
