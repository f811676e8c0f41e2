"""Stepping and whole training runs through the SB3 adapters, beside SB3's own classes."""

import time
from functools import partial

import claims
import gymnasium
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common import vec_env
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from timing import compare, workload_of

from stepwell._tools.bench.measure import Schedule, measure
from stepwell._tools.contenders import Contender
from stepwell._tools.paired import paired_ratio, turn_order
from stepwell._tools.stepper import Stepper
from stepwell.sb3 import Sb3VecEnvWrapper, SubprocVecEnv

CLASSES = {
    "Stepwell": SubprocVecEnv,
    "DummyVecEnv": vec_env.DummyVecEnv,
    "SubprocVecEnv": partial(vec_env.SubprocVecEnv, start_method="fork"),
}
TUNED = {"n_steps": 32, "batch_size": 256, "n_epochs": 20, "gamma": 0.98, "gae_lambda": 0.8}


def build(vec_env_class, workload):
    envs = vec_env_class(workload.env_fns)
    envs.reset()
    return Stepper(envs.step, envs.close, workload.action_batches, workload.num_envs)


def stepping(args):
    contenders = [Contender(name, [partial(build, cls)], True) for name, cls in CLASSES.items()]
    lines = []
    for env_id, count in [("CartPole-v1", 64), ("HalfCheetah-v5", 32)]:
        workload = workload_of(env_id, count)
        ours, *others = measure(workload, contenders, Schedule(rounds=3 * args.rounds)).results
        ratios = [f"{paired_ratio(ours.rates, r.rates):.2f} times {r.name}" for r in others]
        lines.append(f"{env_id} x{count}: {' and '.join(ratios)}")
    return f"{'; '.join(lines)}. Targets: 1.3 and 15; then 1.5 times the better."


class UntilSolved(BaseCallback):
    def _on_step(self):
        episodes = self.model.ep_info_buffer
        return len(episodes) < 100 or np.mean([each["r"] for each in episodes]) < 475


def solves(args):
    decaying = {"learning_rate": lambda left: left * 1e-3, "clip_range": lambda left: left * 0.2}
    with make_vec_env("CartPole-v1", 8, vec_env_cls=SubprocVecEnv) as envs:
        model = PPO("MlpPolicy", envs, seed=0, device="cpu", **TUNED, **decaying)
        model.learn(150_000, UntilSolved())
    mean = np.mean([each["r"] for each in model.ep_info_buffer])
    return f"After {model.num_timesteps:,} steps, 100 episodes average {mean:.0f}. Target: 475."


def training_times(env_id, count, steps, rounds, **settings):
    """Each class trains a model of its own, and they take turns of `steps` steps."""
    models, seconds = {}, {name: [] for name in CLASSES}
    for name in reversed(CLASSES):  # Forks first, while there are no threads to lose.
        envs = make_vec_env(env_id, count, vec_env_cls=CLASSES[name])
        models[name] = PPO("MlpPolicy", envs, seed=0, device="cpu", **settings)
    for round_index in range(rounds + 1):
        for name in turn_order(list(CLASSES), round_index):
            start = time.perf_counter()
            models[name].learn(steps, reset_num_timesteps=False)
            seconds[name].append(time.perf_counter() - start)
    for model in models.values():
        model.env.close()
    ours = seconds.pop("Stepwell")[1:]
    ratios = [f"{paired_ratio(ours, own[1:]):.2f} of {name}'s" for name, own in seconds.items()]
    return f"{env_id} x{count} takes {' and '.join(ratios)} time"


def training(args):
    lines = []
    for threads in (torch.get_num_threads(), 1):
        torch.set_num_threads(threads)
        cheap = training_times("CartPole-v1", 8, 2048, 3 * args.rounds, **TUNED)
        costly = training_times("Humanoid-v5", 8, 2048, args.rounds, n_steps=256, batch_size=256)
        lines.append(f"With {threads} torch threads, {cheap}; {costly}")
    return f"{'. '.join(lines)}. Targets: 1.05 of DummyVecEnv's; under 1 of both."


class Canned:
    """A simulator that costs nothing, in which 1% of 4,096 episodes end on every step."""

    num_envs, device = 4096, "cpu"
    single_observation_space = gymnasium.spaces.Box(-1, 1, (48,))
    single_action_space = gymnasium.spaces.Box(-1, 1, (12,))

    def __init__(self):
        obs, ended = torch.rand(4096, 48), torch.arange(4096) % 100 == 0
        self.result = obs, torch.rand(4096), ended, torch.zeros_like(ended), {"final_obs": obs}

    def reset(self):
        return self.result[0], {}

    def step(self, actions):
        return self.result


def wrapper(args):
    simulator, actions = Canned(), np.zeros((4096, 12), np.float32)
    returns, lengths = np.zeros(4096), np.zeros(4096, int)
    ours = Sb3VecEnvWrapper(simulator)
    ours.reset()

    def per_environment(actions):
        *tensors, extras = simulator.step(torch.tensor(actions))
        obs, rewards, terminated, truncated = (tensor.numpy().copy() for tensor in tensors)
        infos = []
        for row in range(4096):
            returns[row] += rewards[row]
            lengths[row] += 1
            infos.append({})
            if terminated[row] or truncated[row]:
                infos[row]["episode"] = {"r": float(returns[row]), "l": int(lengths[row])}
                infos[row]["TimeLimit.truncated"] = not terminated[row]
                infos[row]["terminal_observation"] = extras["final_obs"][row].numpy().copy()
                returns[row] = lengths[row] = 0
        return obs, rewards, terminated | truncated, infos

    def seconds(step):
        start = time.perf_counter()
        for _ in range(50):
            step(actions)
        return time.perf_counter() - start

    ratio = compare(partial(seconds, ours.step), partial(seconds, per_environment), rounds=31)
    return f"Sb3VecEnvWrapper takes {ratio:.3f} of a per-environment loop's time. Target: 0.1."


if __name__ == "__main__":
    claims.run(__doc__, stepping, wrapper, solves, training, rounds=7)
