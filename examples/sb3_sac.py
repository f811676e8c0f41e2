"""Trains SAC on Pendulum, saves it and loads it, as SB3's page on SAC does. The import differs."""

import argparse

import gymnasium as gym
from stable_baselines3.common.evaluation import evaluate_policy

from stepwell.sb3 import SAC

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=10_000)

model = SAC("MlpPolicy", gym.make("Pendulum-v1"), verbose=1)
model.learn(parser.parse_args().steps, log_interval=4)
model.save("pendulum")

mean, _ = evaluate_policy(SAC.load("pendulum"), model.get_env(), n_eval_episodes=5)
print(f"mean return {mean:.0f} over 5 episodes")
