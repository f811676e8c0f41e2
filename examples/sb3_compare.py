"""Trains PPO on CartPole with SB3's class and with Stepwell's, and compares time and weights."""

import argparse
import time

import numpy as np
import stable_baselines3
import torch

import stepwell.sb3

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=10_000)
steps = parser.parse_args().steps
torch.set_num_threads(1)  # With a network this small, SB3 is fastest so.

seconds, weights = [], []
for library in stable_baselines3, stepwell.sb3:
    model = library.PPO("MlpPolicy", "CartPole-v1", seed=0, device="cpu")
    start = time.perf_counter()
    model.learn(steps)
    seconds.append(time.perf_counter() - start)
    weights.append(model.policy.parameters_to_vector())
    returns = [episode["r"] for episode in model.ep_info_buffer]
    print(f"{library.__name__:>17}: {seconds[-1]:5.2f} s, mean return {np.mean(returns):.2f}")

print(
    f"Stepwell's learn was {seconds[0] / seconds[1]:.1f} times as fast. After "
    f"{len(model.env.envs[0].get_episode_rewards())} episodes, the weights differ by at most "
    f"{np.abs(weights[0] - weights[1]).max():.0e}."
)
