"""The working tree's rate over that of a commit, in paired rounds, on the engine's workloads.

Each side is installed apart, runs in a process of its own, and uses only public names. Two pools
of one source can differ by a few percent, so both are built anew several times. To time the twin
of the C extension, set STEPWELL_PURE_PYTHON=1.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from time import perf_counter

ROOT = Path(__file__).parents[1]
MODULES = {
    "ALE/": "ale_py:",
    "MiniGrid": "minigrid:",
    "mo-": "mo_gymnasium:",
    "deep": "mo_gymnasium:",
}


def take_turns(env_id, num_envs, options, seconds):
    """Step for `seconds` whenever a line is read, and print the rate."""
    from functools import partial

    import gymnasium

    import stepwell

    report, sys.stdout = os.fdopen(os.dup(1), "w", buffering=1), sys.stderr
    os.dup2(2, 1)
    module = next((name for start, name in MODULES.items() if env_id.startswith(start)), "")
    vectors = module == "mo_gymnasium:"
    make = partial(gymnasium.make, module + env_id, disable_env_checker=vectors or None)
    options = {"autoreset_mode": "SameStep", "vector_rewards": vectors, **options}
    with stepwell.AsyncVectorEnv([make] * num_envs, **options) as envs:
        envs.reset(seed=0)
        envs.action_space.seed(0)
        actions = itertools.cycle([envs.action_space.sample() for _ in range(128)])
        for _ in sys.stdin:
            for length in (seconds / 5, seconds):  # The first part wakes the workers.
                start, steps = perf_counter(), 0
                while (elapsed := perf_counter() - start) < length:
                    envs.step(next(actions))
                    steps += num_envs
            print(steps / elapsed, file=report)


def compare_row(row, sources, args):
    from stepwell._tools.paired import paired_ratio

    job = json.dumps([row.env_id, row.num_envs, json.loads(args.options), args.turn_seconds])
    rates = {source: [] for source in sources}
    for _ in range(args.builds):
        with ExitStack() as stack:
            sides = {source: stack.enter_context(start(source, job)) for source in sources}
            for number in range(args.rounds + 2):
                for source in sources[:: 1 if number % 2 else -1]:
                    print(file=sides[source].stdin, flush=True)
                    rate = float(sides[source].stdout.readline())
                    rates[source] += [rate] * (number >= 2)
    return paired_ratio(*rates.values())


def start(source, job):
    variables = {**os.environ, "PYTHONPATH": str(source)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    return subprocess.Popen(
        [sys.executable, __file__, "--side", job], env=variables, text=True, **pipes
    )


def main():
    from engine import ROWS

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--options", default="{}", help="options of the pool, as JSON")
    parser.add_argument("--builds", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=20, help="for each build")
    parser.add_argument("--turn-seconds", type=float, default=0.1)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", args.commit], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        sources = [Path(folder, "ours"), Path(folder, "theirs")]
        for project, target in zip([ROOT, folder], sources, strict=True):
            install = "pip", "install", "-q", "--no-deps", "--target", target, project
            subprocess.run([sys.executable, "-m", *install], check=True)
        for row in (ROWS[name] for name in args.rows):
            ratio = compare_row(row, sources, args)
            print(f"- {row}: {ratio:.3f}", flush=True)


if __name__ == "__main__":
    take_turns(*json.loads(sys.argv[2])) if sys.argv[1:2] == ["--side"] else main()
