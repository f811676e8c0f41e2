"""Trains PPO on CartPole, as SB3's quick start does. Only the import of PPO differs."""

import argparse

import gymnasium as gym
from stable_baselines3.common.evaluation import evaluate_policy

from stepwell.sb3 import PPO

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=100_000)

model = PPO("MlpPolicy", gym.make("CartPole-v1"), verbose=1)
model.learn(parser.parse_args().steps)

mean, _ = evaluate_policy(model, model.get_env(), n_eval_episodes=5)
print(f"mean return {mean:.0f} over 5 episodes")
