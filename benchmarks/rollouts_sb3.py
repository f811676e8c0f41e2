"""`stepwell.sb3.PPO` as a user gets it, beside stock PPO at its best.

Stock PPO runs with both of its vec envs, and with one torch thread and the default number. Its
best is the set-up with the highest median. All use `Monitor`, through `make_vec_env`.
"""

import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import claims
import gymnasium
import numpy as np
import stable_baselines3 as sb3
import torch
from stable_baselines3.common import vec_env
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.env_util import make_vec_env

import stepwell.sb3
from stepwell._bench import paired_ratio, usable_cores
from stepwell._bench.paired import turn_order

THREADS = torch.get_num_threads()
CASES = {
    # Environments, width, n_steps and batch size; then the floor and the goal for rollouts.
    "CartPole-v1 x8": (8, 64, 256, 256, 4.0, 8),
    "HalfCheetah-v5 x8": (8, 64, 256, 256, 2.6, 3.5),
    "HalfCheetah-v5 x32": (32, 256, 96, 1024, 2.3, 3),
    "Humanoid-v5 x16": (16, 256, 64, 512, 1.8, 2.3),
}
STOCK = {
    "DummyVecEnv": vec_env.DummyVecEnv,
    "SubprocVecEnv": partial(vec_env.SubprocVecEnv, start_method="fork"),
}


def timed_iteration(model, threads):
    """Returns the seconds of one rollout, and of all of `learn` for it."""
    torch.set_num_threads(threads)
    collect, seconds = model.collect_rollouts, []

    def timed(*arguments, **keywords):
        start = time.perf_counter()
        goes_on = collect(*arguments, **keywords)
        seconds.append(time.perf_counter() - start)
        return goes_on

    model.collect_rollouts, start = timed, time.perf_counter()
    model.learn(1, reset_num_timesteps=False)
    del model.collect_rollouts
    return seconds[0], time.perf_counter() - start


def against_the_best(make_envs, make_model, rounds):
    """Returns our speed over the best stock set-up's, as text and as a ratio for each stage."""
    torch.set_num_threads(1)  # Or the forks below would inherit OpenMP's state.
    models = {name: make_model(sb3.PPO, make_envs(kind)) for name, kind in STOCK.items()}
    models["ours"] = make_model(stepwell.sb3.PPO, make_envs(stepwell.sb3.SubprocVecEnv))
    set_ups = [("ours", THREADS), *[(name, threads) for name in STOCK for threads in {1, THREADS}]]
    times = {set_up: [] for set_up in set_ups}
    for round_index in range(rounds + 1):
        for name, threads in turn_order(set_ups, round_index):
            times[name, threads] += [timed_iteration(models[name], threads)] * bool(round_index)
    route = models["ours"].rollout_route
    for model in models.values():
        model.env.close()
    ours, parts, ratios = np.array(times.pop(set_ups[0])), [], []
    for column, label in enumerate(["rollouts", "learn"]):
        best = min(times, key=lambda it: statistics.median(np.array(times[it])[:, column]))
        ratio = paired_ratio(np.array(times[best])[:, column], ours[:, column])
        ratios.append(ratio)
        parts.append(f"{label} {ratio:.2f} times {best[0]} with {best[1]} thread(s)")
    return f"{', '.join(parts)}; by the route {route!r}", ratios


def mlp(args):
    lines, ratios = [], {}
    for name, (count, width, steps, batch, floor, goal) in CASES.items():
        settings = {"n_steps": steps, "batch_size": batch, "seed": 0, "device": "cpu"}
        settings["policy_kwargs"] = {"net_arch": [width, width]}
        result, ratios[name] = against_the_best(
            lambda kind, name=name, count=count: make_vec_env(
                name.split()[0], count, vec_env_cls=kind
            ),
            lambda algorithm, envs, settings=settings: algorithm("MlpPolicy", envs, **settings),
            args.rounds,
        )
        lines.append(f"{name}: {result}. Floor {floor}, goal {goal}; for learn 1.3 and 1.6.")
    if args.plot:
        plot(ratios, args.plot)
    return "\n  " + "\n  ".join(lines)


def plot(ratios, path):
    """Draws the README's chart."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3), layout="constrained")
    axes = figure.subplots()
    for stage, (label, colour) in enumerate(
        [("Collecting", "#8fc3d1"), ("All of training", "#0b6e8a")]
    ):
        places = np.arange(len(ratios)) + 0.38 * (stage - 0.5)
        heights = [each[stage].median for each in ratios.values()]
        bars = axes.bar(places, heights, 0.36, label=label, color=colour)
        axes.bar_label(bars, fmt="%.1f\N{MULTIPLICATION SIGN}")
    axes.axhline(1, color="#444", linestyle="--", linewidth=1, label="Stock PPO at its best")
    axes.set_xticks(range(len(ratios)), list(ratios))
    axes.set_ylabel(f"Speed with Stepwell, on {usable_cores()} cores")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(ncols=3, loc="outside upper center", frameon=False)
    figure.savefig(path, dpi=110)


def atari():
    return gymnasium.make("ale_py:ALE/Pong-v5", frameskip=1)


def cnn(args):
    def make_envs(kind):
        envs = make_vec_env(atari, 8, wrapper_class=AtariWrapper, vec_env_cls=kind)
        return vec_env.VecFrameStack(envs, 4)

    def make_model(algorithm, envs):
        return algorithm("CnnPolicy", envs, n_steps=64, batch_size=256, n_epochs=1, device="cpu")

    return f"Pong x8: {against_the_best(make_envs, make_model, args.rounds)[0]}. Target: 1."


def example(args):
    """Times whole programs, from the start of Python: the example, and it with SB3's imports."""
    ours = (Path(__file__).parents[1] / "examples/sb3_ppo.py").read_text()
    stock = ours.replace(
        "from stepwell.sb3 import PPO, make_vec_env",
        "from stable_baselines3 import PPO\n"
        "from stable_baselines3.common.env_util import make_vec_env",
    )
    # `mlp` finds this set-up the best for these settings.
    programs = [(ours, {}), (stock, {"OMP_NUM_THREADS": "1"})]
    seconds, returns = [[], []], [[], []]
    with tempfile.TemporaryDirectory() as folder:
        for round_index in range(args.runs):
            for index in turn_order([0, 1], round_index):
                (script := Path(folder, "train.py")).write_text(programs[index][0])
                command, start = [sys.executable, script], time.perf_counter()
                printed = subprocess.check_output(command, env=os.environ | programs[index][1])
                seconds[index].append(time.perf_counter() - start)
                returns[index].append(printed.split()[2].decode())
    return (
        f"It ends {paired_ratio(seconds[1], seconds[0]):.2f} times as soon, after "
        f"{statistics.median(seconds[0]):.0f} s. Returns {returns}. Target: 1.3."
    )


CURVES = {"CartPole-v1": (51_200, False), "HalfCheetah-v5": (204_800, True)}


def learning_curve(env_id, is_ours, seed):
    """Returns the mean of the latest training episodes, after each quarter of the run."""
    torch.set_num_threads(1)
    (steps, is_normalised), means = CURVES[env_id], []
    kind = partial(stepwell.sb3.SubprocVecEnv, workers=2) if is_ours else vec_env.DummyVecEnv
    envs = make_vec_env(env_id, 8, seed, vec_env_cls=kind)
    model = (stepwell.sb3.PPO if is_ours else sb3.PPO)(
        *("MlpPolicy", vec_env.VecNormalize(envs) if is_normalised else envs),
        n_steps=256,
        batch_size=256,
        stats_window_size=16,
        seed=seed,
    )
    for quarter in range(1, 5):
        model.learn(steps * quarter // 4 - model.num_timesteps, reset_num_timesteps=False)
        means.append(np.mean([episode["r"] for episode in model.ep_info_buffer]))
    envs.close()
    return means


def learning(args):
    lines = []
    with ProcessPoolExecutor(THREADS, multiprocessing.get_context("spawn")) as executor:
        for env_id in CURVES:
            for name, is_ours in ("ours", True), ("stock", False):
                curves = np.array(
                    [*executor.map(partial(learning_curve, env_id, is_ours), range(5))]
                )
                errors = curves.std(0, ddof=1) / np.sqrt(5)
                each = [
                    f"{it:.0f} ± {error:.0f}"
                    for it, error in zip(curves.mean(0), errors, strict=True)
                ]
                lines.append(f"{env_id}, {name}: {', '.join(each)}")
    return "Mean return ± standard error over 5 seeds, by quarter:\n  " + "\n  ".join(lines)


if __name__ == "__main__":
    claims.run(__doc__, mlp, cnn, example, learning, rounds=11, runs=3, plot="")
