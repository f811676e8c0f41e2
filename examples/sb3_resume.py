"""SB3's PPO with Monitor and VecNormalize, in a job that may lose workers or be pre-empted.

At SIGTERM it saves and exits. Started again, it goes on in mid-episode, and ends with the same
weights and the same episodes in its Monitor files as a run that nothing disturbed.
"""

import argparse
import io
import signal
import sys
from pathlib import Path

import numpy as np
import torch
from stable_baselines3.common.vec_env import VecNormalize

import stepwell
from stepwell.sb3 import PPO, make_vec_env

NUM_ENVS, ROLLOUT = 8, 256


def save(path, model, envs):
    weights = io.BytesIO()
    model.save(weights)
    numpy_state = np.random.get_state(legacy=False)
    numpy_state["state"]["key"] = numpy_state["state"]["key"].tolist()
    state = {"model": weights.getvalue(), "envs": stepwell.state_dict(envs)}
    state |= {"torch": torch.get_rng_state(), "numpy": numpy_state}
    unfinished = path.with_suffix(".unfinished")
    torch.save(state, unfinished)
    unfinished.replace(path)


def load(path, envs):
    state = torch.load(path, weights_only=True)
    stepwell.load_state_dict(envs, state["envs"])
    model = PPO.load(io.BytesIO(state["model"]), envs, device="cpu")
    # Loading a model seeds these, so they come after it.
    torch.set_rng_state(state["torch"])
    np.random.set_state(state["numpy"])
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300_000)
    parser.add_argument("--checkpoint", type=Path, default=Path("run/checkpoint.pt"))
    args = parser.parse_args()

    torch.set_num_threads(1)  # Results can depend on it, and the next job may have other cores.
    signals = []
    signal.signal(signal.SIGTERM, lambda number, frame: signals.append(number))

    folder, options = args.checkpoint.parent, {"on_failure": "replay", "max_restarts": None}
    envs = make_vec_env("HalfCheetah-v5", NUM_ENVS, 0, monitor_dir=folder, vec_env_kwargs=options)
    envs = VecNormalize(envs)
    if args.checkpoint.exists():
        model = load(args.checkpoint, envs)
    else:
        model = PPO("MlpPolicy", envs, n_steps=ROLLOUT, batch_size=256, seed=0, device="cpu")
    # One rollout and its update at a time, since only between two can a run be saved exactly.
    while model.num_timesteps < args.steps and not signals:
        print(f"update {model.num_timesteps // (NUM_ENVS * ROLLOUT)}", flush=True)
        model.learn(NUM_ENVS * ROLLOUT, reset_num_timesteps=False)
    save(args.checkpoint, model, envs)
    returns = np.ravel(envs.env_method("get_episode_rewards"), "F")
    envs.close()

    if signals:
        sys.exit(128 + signal.SIGTERM)
    print(f"{len(returns)} episodes; the last {NUM_ENVS} average {returns[-NUM_ENVS:].mean():.0f}")
