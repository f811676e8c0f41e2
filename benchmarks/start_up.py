"""The time and memory that it takes to start workers, in a process that has imported SB3."""

import time
from functools import partial

import claims
import gymnasium
import numpy as np
import optuna
from scale import total_pss_mb
from stable_baselines3 import PPO
from stable_baselines3.common import env_util, vec_env

from stepwell._tools.paired import median, paired_ratio, turn_order
from stepwell.sb3 import SubprocVecEnv

CLASSES = {
    "Stepwell": SubprocVecEnv,
    "Stepwell, fresh": partial(SubprocVecEnv, start_method="fresh"),
    "SB3, forked": partial(vec_env.SubprocVecEnv, start_method="fork"),
    "DummyVecEnv": vec_env.DummyVecEnv,
}


class Table(gymnasium.Env):
    """Reads all of a large array, as an environment over market data does."""

    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, rows, render_mode=None):
        self.rows, self.total = rows, rows.sum()

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, float(self.rows[action]), False, False, {}


def in_turns(measure, names, rounds, unit):
    """Each class's median, and the ratio of Stepwell's to it."""
    samples = {name: [] for name in names}
    for number in range(rounds):
        for name in turn_order(names, number):
            samples[name].append(measure(CLASSES[name]))
    return "".join(
        f"\n  {name}: {median(own):.3f} {unit}; ours is {paired_ratio(samples[names[0]], own):.2f}"
        for name, own in samples.items()
    )


def lifetime(args):
    def seconds(kind):
        start = time.perf_counter()
        envs = env_util.make_vec_env("CartPole-v1", 8, vec_env_cls=kind)
        envs.reset()
        envs.close()
        return time.perf_counter() - start

    return "Build, reset and close 8 CartPoles." + in_turns(seconds, [*CLASSES], args.rounds, "s")


def memory(args):
    rows = np.random.default_rng(0).random(20_000_000)

    def added(kind):
        before = total_pss_mb()
        envs = env_util.make_vec_env(Table, 8, env_kwargs={"rows": rows}, vec_env_cls=kind)
        envs.reset()
        envs.step(np.zeros(8, int))
        after = total_pss_mb()
        envs.close()
        return after - before

    return "PSS added by 8 that share 160 MB." + in_turns(added, [*CLASSES][:3], args.rounds, "MB")


def sweep(args):
    def objective(kind, trial):
        envs = env_util.make_vec_env("CartPole-v1", 8, vec_env_cls=kind)
        rate = trial.suggest_float("rate", 1e-4, 1e-2, log=True)
        model = PPO("MlpPolicy", envs, rate, n_steps=128, batch_size=256, seed=0).learn(3000)
        envs.close()
        return np.mean([episode["r"] for episode in model.ep_info_buffer])

    def seconds(kind):
        start = time.perf_counter()
        optuna.create_study(direction="maximize").optimize(partial(objective, kind), n_trials=5)
        return time.perf_counter() - start

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    names = ["Stepwell", "DummyVecEnv"]
    return "Five short Optuna trials." + in_turns(seconds, names, args.rounds, "s")


if __name__ == "__main__":
    claims.run(__doc__, memory, lifetime, sweep)
