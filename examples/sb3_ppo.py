"""Stable-Baselines3's PPO on HalfCheetah. Only one import differs from SB3's own recipe."""

import argparse

from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from stepwell.sb3 import PPO, make_vec_env

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300_000)
    args = parser.parse_args()

    envs = VecNormalize(make_vec_env("HalfCheetah-v5", n_envs=8, seed=0))
    model = PPO("MlpPolicy", envs, n_steps=256, batch_size=256, seed=0, device="cpu")
    model.learn(args.steps)

    envs.training = False
    mean, _ = evaluate_policy(model, envs, n_eval_episodes=8)
    envs.close()
    print(f"mean return {mean:.0f} over 8 episodes")
