"""Stable-Baselines3's PPO. Only the import of `SubprocVecEnv` differs from SB3's own recipe."""

import argparse
from functools import partial

import gymnasium
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

import stepwell
from stepwell.sb3 import SubprocVecEnv

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=60_000)
args = parser.parse_args()

with make_vec_env("CartPole-v1", n_envs=8, vec_env_cls=SubprocVecEnv) as envs:
    model = PPO("MlpPolicy", envs, n_steps=32, batch_size=256, n_epochs=20, gamma=0.98, seed=0)
    model.learn(args.steps)

returns, _ = stepwell.evaluate(
    lambda obs, env_ids, episode_start: model.predict(obs, deterministic=True)[0],
    partial(gymnasium.make, "CartPole-v1"),
    episodes=20,
)
print(f"mean return {returns.mean():.1f} over {len(returns)} episodes")
