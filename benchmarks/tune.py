"""How near the choice of `stepwell tune` comes to the best of a full sweep."""

import itertools
import json
import math
import subprocess
import sys
from contextlib import ExitStack
from functools import partial

import claims
from timing import compare, workload_of

from stepwell import usable_cores
from stepwell._tools import tune
from stepwell._tools.contenders import build_stepwell
from stepwell._tools.paired import turn_order

LARGEST_BATCH = {
    "CartPole-v1": 256,
    "HalfCheetah-v5": 128,
    "ALE/Pong-v5": 32,
    "mo-hopper-v5": 128,
    "deep-sea-treasure-v0": 256,
    "MiniGrid-DoorKey-8x8-v0": 128,
}


def grid(largest):
    """Finer and wider than what `tune` itself tries."""
    sizes = [1 << power for power in range(1, largest.bit_length())]
    counts = {0, 1, usable_cores(), 2 * usable_cores()}
    layouts = [tune.Layout(size, count) for size, count in itertools.product(sizes, counts)]
    layouts += [tune.Layout(size, usable_cores(), 1) for size in sizes[:2]]
    return [layout for layout in layouts if layout.workers <= layout.num_envs]


def rate_in_a_turn(stepper):
    transitions, seconds = stepper.take_turn(0.06)
    return transitions / seconds


def against_sweep(env_id, largest, args):
    options = f"--max-envs={largest}", f"--seconds={args.seconds}", "--json"
    command = [sys.executable, "-m", "stepwell", "tune", env_id, *options]
    choice = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["choice"]
    choice = tune.Layout(choice["num_envs"], choice["workers"], choice["prefetch"])
    workload, turns = workload_of(env_id, 1), {}
    with ExitStack() as built:
        for layout in dict.fromkeys([*grid(largest), choice]):
            own = workload.resized(layout.num_envs)
            stepper = build_stepwell(own, workers=layout.workers, prefetch=layout.prefetch)
            built.callback(stepper.close)
            turns[layout] = partial(rate_in_a_turn, stepper)
        scores = dict.fromkeys(turns, 0.0)
        for round_index in range(args.rounds):
            for layout in turn_order(list(turns), round_index):
                scores[layout] += math.log(turns[layout]())
        best = max(scores, key=scores.get)
        if best == choice:
            return f"{env_id}: chose the best, {tuple(best)}"
        # Timed afresh, since the winner of a noisy sweep has usually been lucky in it.
        ratio = compare(turns[choice], turns[best], rounds=4 * args.rounds)
    return f"{env_id}: chose {tuple(choice)}, {ratio:.2f} of {tuple(best)}"


def choices(args):
    lines = [against_sweep(env_id, largest, args) for env_id, largest in LARGEST_BATCH.items()]
    return f"As (environments, workers, prefetch). {'; '.join(lines)}. Target: 0.90."


if __name__ == "__main__":
    claims.run(__doc__, choices, seconds=20)
