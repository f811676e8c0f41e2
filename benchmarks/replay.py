"""What the journal costs, and that random kills change no bit of a run."""

import logging
import os
import random
import signal
import threading
from contextlib import suppress

import claims
from gymnasium.utils.env_checker import data_equivalence
from timing import workload_of

import stepwell

KILLED = {"CartPole-v1": 16, "HalfCheetah-v5": 8, "MiniGrid-DoorKey-8x8-v0": 8, "ALE/Pong-v5": 4}


def overhead(args):
    workloads = {"CartPole-v1": 64, "HalfCheetah-v5": 32}
    results = claims.against_defaults({"journal": True}, workloads, args.pairs)
    return (
        f"Rate with the journal over the rate without, in {args.pairs} pairs: "
        f"{'; '.join(results)}. Targets: above 0.90 and 0.97."
    )


def outputs(batch):
    return batch.obs, batch.rewards, batch.terminated, batch.truncated, batch.valid, batch.infos


def kill(pid):
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


def run_with_kills(env_id, count, kills, chance):
    """Returns the steps that differed, the steps, the episodes and the pool's statistics."""
    env_fns = workload_of(env_id, count, max_episode_steps=150).env_fns
    options = {"seeding": "episode", "autoreset_mode": "SameStep"}
    differing = steps = episodes = 0
    with (
        stepwell.Pool(env_fns, on_failure="replay", restart_delay=0, **options) as broken,
        stepwell.Pool(env_fns, workers=0, **options) as whole,
    ):
        broken.reset(seed=0)
        whole.reset(seed=0)
        whole.action_space.seed(0)
        for done in range(kills):
            victim = chance.choice(broken.map(lambda env: os.getpid()))
            threading.Timer(chance.uniform(0, 0.05), kill, [victim]).start()
            taken = []
            while broken.statistics().worker_deaths == done:
                actions = whole.action_space.sample()
                taken.append((actions, outputs(broken.step(actions))))
            for actions, actual in taken:
                expected = whole.step(actions)
                differing += not data_equivalence(actual, outputs(expected), exact=True)
                steps, episodes = steps + 1, episodes + expected.ended.sum()
        return differing, steps, episodes, broken.statistics()


def kills(args):
    chance, lines = random.Random(0), []
    for env_id, count in KILLED.items():
        differing, steps, episodes, seen = run_with_kills(env_id, count, args.kills // 4, chance)
        lines.append(
            f"{env_id} x{count}: {seen.worker_deaths} kills, {sum(seen.replays)} replays, "
            f"{sum(seen.restarts)} restarts, {episodes:,} episodes, {differing} of {steps:,} "
            "batches differ"
        )
    return f"{'; '.join(lines)}. Target: none differ."


if __name__ == "__main__":
    logging.getLogger("stepwell").setLevel(logging.ERROR)
    claims.run(__doc__, overhead, kills, pairs=201, kills=200)
