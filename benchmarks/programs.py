"""Whole programs, from the start of Python to its exit, with Stepwell and without it.

Stock SB3 gets the number of threads with which training.py finds it fastest. Stepwell gets no
setting at all.
"""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import claims
import numpy as np

from stepwell import usable_cores
from stepwell._tools.paired import paired_ratio, turn_order

EXAMPLES = Path(__file__).parents[1] / "examples"
PYTHON, STEPWELL = [sys.executable], [Path(sys.executable).with_name("stepwell"), "run"]
SEARCH = "-n 10000 -optimize --n-trials 3 --n-evaluations 1 --sampler random --no-optim-plots"

# The example or the zoo's arguments, and whether stock SB3 is faster on every core than on one.
PROGRAMS = {
    "SB3's PPO example": ("sb3_quick_start.py", False),
    "SB3's SAC example": ("sb3_sac.py", True),
    "Zoo: PPO, CartPole": ("--algo ppo --env CartPole-v1", False),
    "Zoo: PPO, Pendulum": ("--algo ppo --env Pendulum-v1", False),
    "Zoo: PPO, LunarLander": ("--algo ppo --env LunarLander-v3", False),
    "Zoo: PPO, HalfCheetah": ("--algo ppo --env HalfCheetah-v4 -n 50000", False),
    "Zoo: A2C, CartPole": ("--algo a2c --env CartPole-v1", False),
    "Zoo: SAC, Pendulum": ("--algo sac --env Pendulum-v1 -n 8000", True),
    "Zoo: DQN, CartPole": ("--algo dqn --env CartPole-v1", False),
    "Zoo: a search": (f"--algo ppo --env CartPole-v1 {SEARCH}", False),
}
OFFLINE = {"WANDB_MODE": "disabled", "HF_HUB_OFFLINE": "1"}


def timed(command, folder, threads=None):
    """Returns a program's seconds and all that it printed."""
    variables = os.environ | OFFLINE | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    start = time.perf_counter()
    printed = subprocess.check_output(
        command, cwd=folder, env=variables, stderr=subprocess.STDOUT, text=True
    )
    return time.perf_counter() - start, printed


def one_run(name, is_ours, folder):
    """Returns the seconds, and the last return that the program has reported."""
    source, uses_every_core = PROGRAMS[name]
    if source.endswith(".py"):
        text = (EXAMPLES / source).read_text()
        library = "stepwell.sb3" if is_ours else "stable_baselines3"
        Path(folder, "train.py").write_text(text.replace("from stepwell.sb3", f"from {library}"))
        command = [*PYTHON, "train.py"]
    else:
        command = [*(STEPWELL if is_ours else PYTHON), "-m", "rl_zoo3.train", "--seed", "0"]
        command += source.split()
    seconds, printed = timed(command, folder, None if is_ours or uses_every_core else 1)
    returns = re.findall(r"(?:mean return |episode_reward=|Value: +)(-?\d+)", printed)
    return seconds, returns[-1] if returns else "none"


def training(args):
    medians = {}
    for name in PROGRAMS:
        if not re.search(args.programs, name):
            continue
        results = {True: [], False: []}
        for round_index in range(args.runs):
            for is_ours in turn_order([True, False], round_index):
                with tempfile.TemporaryDirectory() as folder:
                    results[is_ours].append(one_run(name, is_ours, folder))
        (ours, our_returns), (stock, returns) = (zip(*it, strict=True) for it in results.values())
        medians[name] = statistics.median(stock), statistics.median(ours)
        print(
            f"  {name}: {medians[name][1]:.1f} s and not {medians[name][0]:.1f}, "
            f"{paired_ratio(stock, ours):.1f} times as soon. Returns {our_returns}, {returns}.",
            flush=True,
        )
    if args.plot:
        plot(medians, args.plot)
    return "as above."


def plot(medians, path):
    """Draws the README's chart."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 0.42 * len(medians) + 0.9), layout="constrained")
    axes = figure.subplots()
    sides = ("Stable-Baselines3", "#b9c2c7"), ("With Stepwell", "#0b6e8a")
    for side, (label, colour) in enumerate(sides):
        places = np.arange(len(medians)) + 0.4 * (side - 0.5)
        bars = axes.barh(places, [it[side] for it in medians.values()], 0.38, color=colour)
        axes.bar_label(bars, fmt=" %.0f s", fontsize=8)
        bars.set_label(label)
    axes.set_yticks(range(len(medians)), list(medians))
    axes.invert_yaxis()
    axes.set_xlabel(f"Seconds from the start of Python to its exit, on {usable_cores()} cores")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def pairs(ours, stock, folder, rounds):
    """Returns the seconds of two commands that take turns."""
    seconds = [[], []]
    for round_index in range(rounds):
        for index in turn_order([0, 1], round_index):
            seconds[index].append(timed([ours, stock][index], folder)[0])
    return seconds


def enjoy(args):
    model = ["--algo", "ppo", "--env", "CartPole-v1", "-f", "logs"]
    playing = ["-m", "rl_zoo3.enjoy", *model, "--no-render", "-n", "20000"]
    with tempfile.TemporaryDirectory() as folder:
        timed([*STEPWELL, "-m", "rl_zoo3.train", *model, "-n", "30000"], folder)
        ours, stock = pairs([*STEPWELL, *playing], [*PYTHON, *playing], folder, args.runs)
    return f"{statistics.median(ours):.1f} s and not {statistics.median(stock):.1f}."


def start(args):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "empty.py").touch()
        ours, stock = pairs([*STEPWELL, "empty.py"], [*PYTHON, "empty.py"], folder, args.rounds)
    return f"stepwell run adds {np.median(np.subtract(ours, stock)):.3f} s. Target: 0.2."


SEED = """
import sys, time
from stepwell.sb3 import SAC
model = SAC("MlpPolicy", "HalfCheetah-v5", seed=int(sys.argv[1]))
print(flush=True)
input()
model.learn(2000)
print(flush=True)
"""


def seeds(args):
    """Times `learn` alone, since imports side by side would flatter the result."""

    def seconds(are_at_once):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        runs = [subprocess.Popen([*PYTHON, "-c", SEED, str(it)], **pipes) for it in range(3)]
        for run in runs:
            run.stdout.readline()
        total = 0
        for group in [runs] if are_at_once else [[it] for it in runs]:
            began = time.perf_counter()
            for run in group:
                print(file=run.stdin, flush=True)
            for run in group:
                run.stdout.readline()
            total += time.perf_counter() - began
            for run in group:
                run.communicate()
        return total

    together, in_turn = zip(
        *[(seconds(True), seconds(False)) for _ in range(args.runs)], strict=True
    )
    return (
        f"Three SAC runs at once take {paired_ratio(together, in_turn):.2f} of their time in turn."
    )


if __name__ == "__main__":
    claims.run(__doc__, training, enjoy, start, seeds, runs=3, programs="", plot="")
