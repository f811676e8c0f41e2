"""Stepwell's algorithms as a user gets them, beside stock SB3 at its best, and SBX.

Each contender has a process of its own, and they take turns of the same steps of `learn`. Stock SB3
is first tried with one torch thread and the default number, and with both of its vec envs if there
are several environments. Its best goes into the rounds. Every environment has a `Monitor`.
"""

import importlib
import importlib.util
import json
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from timeit import timeit

import claims
import gymnasium
import numpy as np
import psutil

from stepwell import usable_cores
from stepwell._tools.paired import paired_ratio, turn_order


@dataclass
class Case:
    env_id: str
    count: int = 1
    steps: int = 2048
    """Of a turn."""
    algorithm: str = "PPO"
    is_normalized: bool = False
    settings: dict = field(default_factory=dict)
    target: str = ""
    has_sbx: bool = False
    is_judged: bool = False
    """Whether it has an `EvalCallback` and writes to TensorBoard."""


WIDE = {"n_steps": 64, "batch_size": 512, "policy_kwargs": {"net_arch": [256, 256]}}
NARROW = {"policy_kwargs": {"net_arch": [64, 64]}}
ATARI = {"policy": "CnnPolicy", "n_steps": 64, "batch_size": 256, "n_epochs": 1}
CASES = {
    "CartPole": Case("CartPole-v1", target="15, 30; the twin 6, 12", has_sbx=True),
    "Pendulum": Case("Pendulum-v1", target="10, 20", has_sbx=True),
    "HalfCheetah": Case("HalfCheetah-v5", is_normalized=True, target="5, 9", has_sbx=True),
    "A2C": Case("CartPole-v1", algorithm="A2C", target="7, 15"),
    "CartPole x8": Case(
        *("CartPole-v1", 8, 4096),
        settings={"n_steps": 256, "batch_size": 256},
        target="6, 12",
        has_sbx=True,
    ),
    "HalfCheetah x8": Case(
        *("HalfCheetah-v5", 8, 4096, "PPO", True, {"n_steps": 512}, "5.5, 9", True)
    ),
    "Humanoid x16": Case("Humanoid-v5", 16, 1024, "PPO", True, WIDE, "2, 3.5", True),
    "gSDE": Case("Pendulum-v1", settings={"use_sde": True, "sde_sample_freq": 4}),
    "masks": Case("Taxi", algorithm="MaskablePPO"),
    "evaluated": Case("CartPole-v1", is_judged=True),
    "CNN": Case("Pong", 8, 512, settings=ATARI, target="1"),
    "SAC": Case("HalfCheetah-v5", 1, 256, "SAC", target="2.5, 5", has_sbx=True),
    "TD3": Case("HalfCheetah-v5", 1, 256, "TD3", target="2.5, 5", has_sbx=True),
    "SAC 64": Case("Pendulum-v1", 1, 1024, "SAC", False, NARROW, "8, 20", True),
    "DQN": Case("CartPole-v1", 1, 4096, "DQN", target="7, 20", has_sbx=True),
    "SAC x4": Case("HalfCheetah-v5", 4, 1024, "SAC"),
    "DQN CNN": Case(
        "Pong", 1, 128, "DQN", False, {"policy": "CnnPolicy", "buffer_size": 5000}, "1"
    ),
}


class MaskedTaxi(gymnasium.Wrapper):
    def __init__(self):
        latest = max(it for it in gymnasium.registry if it.startswith("Taxi-"))
        super().__init__(gymnasium.make(latest))

    def action_masks(self):
        return self.unwrapped.action_mask(self.unwrapped.s)


def pong():
    return gymnasium.make("ale_py:ALE/Pong-v5", frameskip=1)


def environments(case, kind):
    """Returns the case's vec env, of SB3's class with this name or else of Stepwell's."""
    from stable_baselines3.common import atari_wrappers, env_util, vec_env

    if kind == "Stepwell":
        from stepwell.sb3 import SubprocVecEnv as chosen
    elif kind == "SubprocVecEnv":
        chosen = partial(vec_env.SubprocVecEnv, start_method="fork")
    else:
        chosen = vec_env.DummyVecEnv
    source = {"Taxi": MaskedTaxi, "Pong": pong}.get(case.env_id, case.env_id)
    wrapper = atari_wrappers.AtariWrapper if source is pong else None
    envs = env_util.make_vec_env(source, case.count, 0, wrapper_class=wrapper, vec_env_cls=chosen)
    envs = vec_env.VecFrameStack(envs, 4) if source is pong else envs
    return vec_env.VecNormalize(envs) if case.is_normalized else envs


def model_of(case, library, kind, **more):
    envs = environments(case, kind)
    if library == "stable_baselines3" and case.algorithm == "MaskablePPO":
        library = "sb3_contrib"
    algorithm = getattr(importlib.import_module(library), case.algorithm)
    settings = {"policy": "MlpPolicy", "seed": 0, "device": "cpu"} | case.settings | more
    return algorithm(env=envs, **settings)


def bare_loop(case):
    """Returns a function that takes a turn of random actions in the environment alone."""
    envs = environments(Case(case.env_id), "DummyVecEnv").unwrapped.envs
    (env,), actions = envs, [envs[0].action_space.sample() for _ in range(case.steps)]
    env.reset()

    def step():
        for action in actions:
            if any(env.step(action)[2:4]):
                env.reset()

    return step


def training(case, library, kind, folder):
    """Returns a function that trains for a turn."""
    from stable_baselines3.common.callbacks import EvalCallback

    model, callback = model_of(case, library, kind, tensorboard_log=folder), None
    if case.is_judged:
        # As often as by default, on average, but the same in each turn.
        callback = EvalCallback(environments(case, kind), None, None, 1, case.steps, verbose=0)
    return partial(model.learn, case.steps, callback, reset_num_timesteps=False)


def take_turns(name, library, kind):
    """Take a turn whenever a line is read, and print its seconds."""
    report, case = os.fdopen(os.dup(1), "w", buffering=1), CASES[name]
    os.dup2(2, 1)
    with tempfile.TemporaryDirectory() as folder:
        logs = folder if case.is_judged else None
        turn = training(case, library, kind, logs) if library else bare_loop(case)
        while print("ready", file=report) or sys.stdin.readline():
            start = time.perf_counter()
            turn()
            print(time.perf_counter() - start, file=report)


class Contender:
    def __init__(self, name, library, kind, **variables):
        command = [sys.executable, __file__, "--side", json.dumps([name, library, kind])]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen(command, text=True, env=os.environ | variables, **pipes)

    def wait(self):
        if self.process.stdout.readline() != "ready\n":
            raise RuntimeError(f"this has failed: {self.process.args}")

    def turn(self):
        time.sleep(0.05)  # For the idle threads of the one before to stop spinning.
        print(file=self.process.stdin, flush=True)
        seconds = float(self.process.stdout.readline())
        self.wait()
        return seconds

    def close(self):
        self.process.communicate()


def race(name, rounds):
    """Returns the best stock set-up's name, and each contender's seconds in each round."""
    case = CASES[name]
    stock = {
        f"{kind}, {threads} thread(s)": Contender(
            name, "stable_baselines3", kind, OMP_NUM_THREADS=str(threads)
        )
        for kind in ["DummyVecEnv", "SubprocVecEnv"][: case.count]
        for threads in {1, usable_cores()}
    }
    kind = "Stepwell" if case.count > 1 else "DummyVecEnv"
    others = {"ours": Contender(name, "stepwell.sb3", kind), "bare": Contender(name, None, None)}
    if name == "CartPole":
        others["twin"] = Contender(name, "stepwell.sb3", kind, STEPWELL_PURE_PYTHON="1")
    if case.has_sbx and importlib.util.find_spec("sbx"):
        others["SBX"] = Contender(name, "sbx", "DummyVecEnv")
    everyone = stock | others
    for contender in everyone.values():
        contender.wait()
    trials = [{key: it.turn() for key, it in everyone.items()} for _ in range(2)]
    best = min(stock, key=lambda key: min(it[key] for it in trials))
    racing = others | {"stock": stock[best]}
    seconds = {key: [] for key in racing}
    for round_index in range(rounds):
        for key in turn_order(list(racing), round_index):
            seconds[key].append(racing[key].turn())
    for contender in everyone.values():
        contender.close()
    return best, seconds


def speed(args):
    for name in args.cases.split(",") if args.cases else CASES:
        case, (best, seconds) = CASES[name], race(name, args.rounds)
        stock, bare = seconds.pop("stock"), seconds.pop("bare")
        gains = {key: paired_ratio(stock, own) for key, own in seconds.items()}
        share = paired_ratio(bare, seconds["ours"]).median / min(case.count, usable_cores())
        print(
            f"  {name}: {', '.join(f'{key} {it:.2f}' for key, it in gains.items())} times "
            f"{best}. {case.steps / statistics.median(seconds['ours']):,.0f} steps/s, of which the "
            f"environments alone take {share:.0%}. Floor, goal: {case.target or 'none'}.",
            flush=True,
        )
    return "as above."


def arithmetic(args):
    """Compares the rate of SAC's products with that of one large product in NumPy."""
    model = model_of(CASES["SAC"], "stepwell.sb3", "DummyVecEnv").learn(300)
    actor, critics = (
        [it.numel() for it in part.parameters() if it.ndim == 2]
        for part in (model.actor, model.critic)
    )
    # Forward, the actor goes twice and the critics three times. Each has gradients of its weights
    # once. Those of the layers' inputs are needed once and twice, and not for the first layer.
    later = sum(critics) - 2 * critics[0]
    products = 3 * sum(actor) + sum(actor[1:]) + 4 * sum(critics) + 2 * later
    square, rates = np.ones((2048, 2048), np.float32), []
    for _ in range(args.rounds):
        of_updates = (
            200 * products * model.batch_size / timeit(partial(model.train, 200, 256), number=1)
        )
        rates.append([of_updates, 5 * 2048**3 / timeit(partial(np.dot, square, square), number=5)])
        time.sleep(0.2)  # For NumPy's threads to stop spinning.
    ours, best = 2e-9 * np.transpose(rates)
    share = paired_ratio(ours, best)
    return f"{np.median(ours):.0f} GFLOP/s, {share:.2f} of NumPy's {np.median(best):.0f}."


def apart(function, *arguments, at_once=1):
    """Maps a function over its arguments, with a new process for each call."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(at_once, context, max_tasks_per_child=1) as executor:
        return list(executor.map(function, *arguments))


LIBRARIES = "stepwell.sb3", "stable_baselines3"


def seconds_to_predict(library):
    model = model_of(Case("HalfCheetah-v5"), library, "DummyVecEnv")
    obs, each = model.env.reset()[0], []
    for _ in range(9):
        start = time.perf_counter()
        for _ in range(300):
            model.predict(obs, deterministic=True)
        each.append((time.perf_counter() - start) / 300)
    return statistics.median(each)


def predict(args):
    seconds = np.reshape(apart(seconds_to_predict, LIBRARIES * args.runs), (-1, 2)).T
    return f"{paired_ratio(*seconds[::-1]):.0f} times as fast, at {min(seconds[0]) * 1e6:.0f} µs."


def peak_megabytes(library, name):
    """Returns the PSS of all processes for a rollout and an update, with this one at its peak."""
    images = {"n_steps": 512, "batch_size": 256, "n_epochs": 1, "policy": name}
    case = CASES.get(name) or Case("Pong", 8, settings=images)
    is_in_workers = library == "stepwell.sb3" and case.count > 1
    model = model_of(case, library, "Stepwell" if is_in_workers else "DummyVecEnv").learn(1)
    own = psutil.Process()
    total = sum(it.memory_full_info().pss for it in [own, *own.children(recursive=True)])
    freed = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - own.memory_info().rss
    model.env.close()
    return (total + freed) / 1e6


def memory(args):
    lines = []
    for name in "CartPole", "Humanoid x16", "MlpPolicy", "CnnPolicy":
        ours, stock = apart(peak_megabytes, LIBRARIES, [name] * 2)
        lines.append(f"{name} {ours:.0f} MB, and stock {stock:.0f}")
    return "; ".join(lines) + ". The last two have 116 MB of Pong's images."


SHORT_ROLLOUTS = {"n_steps": 256, "batch_size": 256}
TUNED_DQN = {"learning_rate": 2.3e-3, "batch_size": 64, "buffer_size": 100_000}
TUNED_DQN |= {"learning_starts": 1000, "target_update_interval": 10, "train_freq": 256}
TUNED_DQN |= {"gradient_steps": 128, "exploration_fraction": 0.16, "exploration_final_eps": 0.04}
TUNED_DQN |= {"policy_kwargs": {"net_arch": [256, 256]}}
CURVES = [
    Case("LunarLander-v3", 8, 204_800, settings=SHORT_ROLLOUTS),
    Case("HalfCheetah-v5", 8, 204_800, is_normalized=True, settings=SHORT_ROLLOUTS),
    # These two have the settings of rl-baselines3-zoo.
    Case("Pendulum-v1", 1, 20_000, "SAC", settings={"learning_rate": 1e-3}),
    Case("CartPole-v1", 1, 50_000, "DQN", settings=TUNED_DQN),
]


def final_return(case, library, seed):
    """Returns the mean of the last 32 episodes of training."""
    importlib.import_module("torch").set_num_threads(1)
    model = model_of(case, library, "DummyVecEnv", seed=seed, stats_window_size=32)
    return np.mean([episode["r"] for episode in model.learn(case.steps).ep_info_buffer])


def learning(args):
    lines = []
    for case in [it for it in CURVES if not args.cases or it.algorithm in args.cases.split(",")]:
        for library in LIBRARIES:
            each = apart(partial(final_return, case, library), range(5), at_once=usable_cores())
            mean, error = np.mean(each), np.std(each, ddof=1) / np.sqrt(5)
            title = f"{case.algorithm}, {case.env_id}, {library}"
            lines.append(f"{title}: {mean:.0f} ± {error:.0f} {np.round(each)}")
    return "Final return ± standard error over 5 seeds:\n  " + "\n  ".join(lines)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--side"]:
        take_turns(*json.loads(sys.argv[2]))
    else:
        each = speed, arithmetic, predict, memory, learning
        claims.run(__doc__, *each, rounds=7, runs=3, cases="")
