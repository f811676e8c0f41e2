"""SB3's PPO with Monitor and VecNormalize, in a job that may lose workers or be pre-empted.

At SIGTERM it saves and exits. Started again, it goes on in mid-episode, and ends with the same
weights and the same episodes in its Monitor files as a run that nothing disturbed.
"""

import argparse

from stable_baselines3.common.vec_env import VecNormalize

from stepwell.sb3 import PPO, make_vec_env

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=300_000)
parser.add_argument("--checkpoint", default="run")
args = parser.parse_args()

options = {"on_failure": "replay", "max_restarts": None}
envs = make_vec_env("HalfCheetah-v5", 8, 0, monitor_dir=args.checkpoint, vec_env_kwargs=options)
settings = {"learning_rate": lambda left: 3e-4 * left, "n_steps": 256, "batch_size": 256}
model = PPO("MlpPolicy", VecNormalize(envs), **settings, seed=0, verbose=1)

model.learn(args.steps, checkpoint=args.checkpoint)

returns = [episode["r"] for episode in model.ep_info_buffer]
print(f"The last {len(returns)} episodes average {sum(returns) / len(returns):.0f}")
envs.close()
