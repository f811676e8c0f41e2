"""A soak with injected faults, the time to recover from one, and the cost of being ready."""

import collections
import ctypes
import logging
import os
import signal
import time
from functools import partial

import claims
import gymnasium
import numpy as np
import psutil
from timing import workload_of

import stepwell
from stepwell._tools.paired import median

LENGTH = 5
DEADLINE = 0.5


def raise_error():
    raise RuntimeError("injected")


FAULTS = {
    "exception": raise_error,
    "exit": partial(os._exit, 3),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "segfault": lambda: ctypes.string_at(0),
    "hang in Python": partial(time.sleep, 1e6),
    "hang in C": lambda: ctypes.PyDLL(None).sleep(1_000_000),
}
WEIGHTS = np.array([6, 3, 3, 3, 1, 1]) / 17


class Saboteur(gymnasium.Env):
    """Observes its index, a tag for the episode, the time and its last action. An action from 10
    up sets off a fault: at once if it is even, and in the next reset if it is odd."""

    observation_space = gymnasium.spaces.Box(0, 2**31, (4,), np.int64)
    action_space = gymnasium.spaces.Discrete(10 + 2 * len(FAULTS))

    def __init__(self, index):
        self.index, self.armed = index, None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.armed:
            self.armed()
        self.tag, self.t = self.np_random.integers(2**31), 0
        return np.array([self.index, self.tag, 0, 0]), {}

    def step(self, action):
        if action >= 10:
            kind, later = divmod(action - 10, 2)
            self.armed = list(FAULTS.values())[kind]
            if not later:
                self.armed()
        self.t += 1
        return np.array([self.index, self.tag, self.t, action]), 1.0, self.t == LENGTH, False, {}


def wrong_rows(batch, before, actions):
    """Counts rows that are neither the true transition nor a well-formed failure."""
    wrong = 0
    for row, info in enumerate(batch.info_list):
        last, ended = info.get("final_obs", batch.obs[row]).tolist(), "final_obs" in info
        seen = last, batch.rewards[row], batch.terminated[row], batch.truncated[row]
        _, tag, t, _ = before[row]
        if batch.valid[row]:
            right = seen == ([row, tag, t + 1, actions[row]], 1, t + 1 == LENGTH, False)
        else:
            right = seen == (before[row].tolist(), 0, False, True) and "env_failure" in info
        starts_afresh = batch.obs[row, 0] == row and batch.obs[row, 2] == 0
        wrong += not (right and ended == any(seen[2:]) and (starts_afresh or not ended))
    return wrong


def follow(obs, env_ids, episode_start, inputs):
    return inputs


WAYS = (
    lambda pool, steps: map(pool.step, steps),
    lambda pool, steps: pool.step_many(steps),
    lambda pool, steps: (pool.send(actions).result() for actions in steps),
    lambda pool, steps: pool.send_collect(follow, len(steps), inputs=steps).result(),
)
"""Each takes some steps, and gives their batches."""


def holdings():
    caller = psutil.Process()
    maps = [each for each in caller.memory_maps(grouped=False) if "stepwell" in each.path]
    shared = [each for each in maps if "memfd" in each.path]
    return len(caller.children(recursive=True)), caller.num_fds(), len(shared)


def soak(args):
    random, before, start = np.random.default_rng(0), holdings(), time.perf_counter()
    env_fns = [partial(Saboteur, index) for index in range(8)]
    options = {"on_failure": "restart", "step_timeout": DEADLINE, "reset_timeout": DEADLINE}
    kinds, wrong, rows, slowest = collections.Counter(), 0, 0, 0.0
    with stepwell.Pool(
        env_fns, autoreset_mode="SameStep", context="fork", restart_delay=0, **options
    ) as pool:
        obs = pool.reset(seed=0).obs
        for number in range(args.faults):
            kind = random.choice(len(FAULTS), p=WEIGHTS)
            kinds[list(FAULTS)[kind]] += 1
            steps = random.integers(10, size=(2 * LENGTH, 8))
            steps[random.integers(3), random.integers(8)] = 10 + 2 * kind + random.integers(2)
            began = time.perf_counter()
            batches = list(WAYS[number % len(WAYS)](pool, steps))
            slowest = max(slowest, time.perf_counter() - began)
            for actions, batch in zip(steps, batches, strict=True):
                wrong, rows = wrong + wrong_rows(batch, obs, actions), rows + len(batch)
                obs = batch.obs
        seen = pool.statistics()
    del batch, batches
    leaks = np.subtract(holdings(), before).tolist()
    return (
        f"{args.faults:,} faults {dict(kinds)} in {time.perf_counter() - start:.0f} s. The pool "
        f"counted {seen.exceptions} exceptions, {seen.worker_deaths} deaths and {seen.timeouts} "
        f"timeouts. {wrong} of {rows:,} rows were wrong, the slowest ten steps took "
        f"{slowest:.2f} s, and {leaks} processes, descriptors and mappings leaked. "
        "Target: no hang, leak or wrong row."
    )


def recovery(args):
    workload, seconds = workload_of("CartPole-v1", 64), []
    with stepwell.Pool(workload.env_fns, on_failure="restart", autoreset_mode="SameStep") as pool:
        pool.reset()
        for _ in range(args.rounds):
            for actions in workload.action_batches:
                pool.step(actions)
            (pid,) = pool.map(lambda env: os.getpid(), env_ids=[0])
            start = time.perf_counter()
            psutil.Process(pid).kill()
            while pool.step(actions).valid.all():
                pass
            seconds.append(time.perf_counter() - start)
    return (
        f"From SIGKILL to a batch with 32 CartPoles rebuilt and reset: {median(seconds):.2f} s. "
        "Target: under 2 s."
    )


def overhead(args):
    guarded = {"on_failure": "restart", "step_timeout": 10, "reset_timeout": 10}
    workloads = {"CartPole-v1": 64, "HalfCheetah-v5": 32, "ALE/Pong-v5": 16}
    results = claims.against_defaults(guarded, workloads, args.pairs)
    return (
        f'Rate with deadlines and "restart" over the rate without, in {args.pairs} pairs: '
        f"{'; '.join(results)}. Target: above 0.97."
    )


if __name__ == "__main__":
    logging.getLogger("stepwell").setLevel(logging.ERROR)
    claims.run(__doc__, soak, recovery, overhead, faults=1000, pairs=201)
