"""MORL-Baselines' multi-objective PPO on `MOAsyncVectorEnv`."""

import argparse
import time
from functools import partial

import mo_gymnasium
import numpy as np
from mo_gymnasium.wrappers.vector import MORecordEpisodeStatistics
from morl_baselines.single_policy.ser.mo_ppo import MOPPO, MOPPONet

import stepwell

NUM_ENVS, ROLLOUT = 8, 256

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=100_000)
args = parser.parse_args()

make_env = partial(mo_gymnasium.make, "mo-mountaincarcontinuous-v0", max_episode_steps=200)
with stepwell.MOAsyncVectorEnv([make_env] * NUM_ENVS) as envs:
    recorded = MORecordEpisodeStatistics(envs)
    shapes = envs.single_observation_space.shape, envs.single_action_space.shape
    networks = MOPPONet(*shapes, reward_dim=envs.reward_space.shape[0])
    weights = np.array([0.9, 0.1], np.float32)
    agent = MOPPO(0, networks, weights, recorded, steps_per_iteration=ROLLOUT, device="cpu")
    start, iterations = time.time(), args.steps // (NUM_ENVS * ROLLOUT)
    for iteration in range(1, iterations + 1):
        agent.train(start, iteration, iterations)

print(f"{len(recorded.return_queue)} episodes, returning {np.mean(recorded.return_queue, axis=0)}")
