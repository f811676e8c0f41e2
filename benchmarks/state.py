"""What carrying state costs, and that faults and pre-emption change no bit of a run."""

import collections
import logging
import multiprocessing
import random
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import claims
import gymnasium
import numpy as np
from failures import FAULTS, WEIGHTS, holdings
from gymnasium import wrappers
from gymnasium.utils.env_checker import data_equivalence
from timing import workload_of

import stepwell
from stepwell._tools.bench.measure import Schedule, measure
from stepwell._tools.contenders import Contender, build_stepwell
from stepwell._tools.paired import paired_ratio
from stepwell._worker.envs.carry import known

sys.path.append(str(Path(__file__).parents[1]))
from tests.support import jobs

ENVS, STEPS_PER_FAULT = 8, 16
# A healthy call that passed it would start a replay, in which the planned fault is a second one.
DEADLINE = 1.5


def normalised(make):
    env = wrappers.NormalizeObservation(wrappers.RecordEpisodeStatistics(make()))
    return wrappers.NormalizeReward(env)


def not_carried(make):
    """The same environment, in a worker that has forgotten which wrappers keep state."""
    known._BY_NAME.clear()
    return make()


def cost(args):
    lines = []
    for env_id, count, options in [
        ("HalfCheetah-v5", 32, {"on_failure": "replay"}),
        ("HalfCheetah-v5", 32, {}),
        ("CartPole-v1", 64, {}),
    ]:
        workload = workload_of(env_id, count)
        stack = partial(normalised, workload.make_env)
        contenders = [
            Contender(name, [partial(build, make, options)], required=True)
            for name, make in [("Left", partial(not_carried, stack)), ("Carried", stack)]
        ]
        # A turn must hold an episode's end, or the median would leave the cost out.
        schedule = Schedule(rounds=args.pairs, turn_seconds=0.3 if count == 64 else 1.5)
        left, carried = measure(workload, contenders, schedule).results
        lines.append(f"{env_id} x{count} {options} {paired_ratio(carried.rates, left.rates):.3f}")
    return (
        f"Rate with normalisers carried over the rate without carrying, in {args.pairs} pairs: "
        f"{'; '.join(lines)}. Target: above 0.97 on HalfCheetah."
    )


def build(make_env, options, workload):
    return build_stepwell(replace(workload, make_env=make_env), **options)


class Armed(gymnasium.Wrapper):
    """Sets off the fault that `plan` names for it: `[env, calls to go, kind, in a reset]`."""

    def __init__(self, index, plan):
        super().__init__(gymnasium.make("Pendulum-v1", max_episode_steps=4 + index % 3))
        self.index, self.plan = index, plan

    def reset(self, **kwargs):
        self.count_down(True)
        return super().reset(**kwargs)

    def step(self, action):
        self.count_down(False)
        return super().step(action)

    def count_down(self, in_reset):
        plan = self.plan
        if plan and plan[0] == self.index and plan[1] and plan[3] == in_reset:
            plan[1] -= 1
            if not plan[1]:
                list(FAULTS.values())[plan[2]]()


def outputs(batch):
    for info in batch.info_list:
        info.get("final_info", {}).get("episode", {}).pop("t", None)
    return batch.obs, batch.rewards, batch.terminated, batch.truncated, batch.valid, batch.info_list


def steer(obs, env_ids, episode_start):
    return np.tanh(obs[:, :1] - obs[:, 2:])


def take_steps(pool, in_a_rollout):
    if in_a_rollout:
        rollout = pool.collect(steer, STEPS_PER_FAULT)
        return [outputs(rollout[step]) for step in range(STEPS_PER_FAULT)]
    return [outputs(pool.step(steer(pool.observe(), 0, 0))) for _ in range(STEPS_PER_FAULT)]


def soak(args):
    chance, plan = np.random.default_rng(args.seed), multiprocessing.RawArray("q", 4)
    before, start = holdings(), time.perf_counter()
    kinds, wrong, slowest = collections.Counter(), 0, 0.0
    armed, calm = (
        [partial(normalised, partial(Armed, index, each)) for index in range(ENVS)]
        for each in (plan, None)
    )
    options = {"on_failure": "replay", "step_timeout": DEADLINE, "reset_timeout": DEADLINE}
    # By default, a change of `plan` would give each environment a process.
    options["workers"] = stepwell.usable_cores()
    with (
        stepwell.Pool(armed, autoreset_mode="SameStep", context="fork", **options) as pool,
        stepwell.Pool(calm, autoreset_mode="SameStep", workers=0) as twin,
    ):
        pool.reset(seed=0)
        twin.reset(seed=0)
        for number in range(args.faults):
            kind, in_reset = chance.choice(len(FAULTS), p=WEIGHTS), chance.integers(2)
            plan[:] = (
                chance.integers(ENVS),
                chance.integers(1, 3 if in_reset else 9),
                kind,
                in_reset,
            )
            began = time.perf_counter()
            seen = take_steps(pool, number % 2)
            # The signal that asks for a stack ends a sleep in C, so a hung worker may answer before
            # it is killed. Its replay then outlasts the call, and must not meet the next fault.
            pool.get_attr("index")
            slowest = max(slowest, time.perf_counter() - began)
            kinds[list(FAULTS)[kind]] += not plan[1]
            wrong += not data_equivalence(seen, take_steps(twin, number % 2), exact=True)
        counts = pool.statistics()
    del seen
    leaks = np.subtract(holdings(), before).tolist()
    return (
        f"{kinds.total():,} faults {dict(kinds)}, half in steps and half in rollouts, in "
        f"{time.perf_counter() - start:.0f} s. The pool counted {counts.exceptions} exceptions, "
        f"{counts.worker_deaths} deaths, {counts.timeouts} timeouts and {sum(counts.restarts)} "
        f"restarts. {wrong} stretches of {STEPS_PER_FAULT} steps differed from a calm run's, the "
        f"slowest took {slowest:.2f} s, and {leaks} processes, descriptors and mappings leaked. "
        "Target: no hang, leak or wrong bit."
    )


def resume(args):
    lines, chance, updates = [], random.Random(0), range(args.updates - 2)
    for example in "collect_ppo", "sb3_resume":
        with tempfile.TemporaryDirectory() as folder:
            calm, stormy = Path(folder, "calm"), Path(folder, "stormy")
            jobs.train(example, calm, args.updates)
            moments = chance.sample(updates[::2], 3), chance.sample(updates, len(updates) // 5)
            log, starts = jobs.train(example, stormy, args.updates, *moments)
            ends = [(jobs.weights_in(it), jobs.episodes_in(it)) for it in (calm, stormy)]
        lines.append(
            f"{example}: {log.count('Replaying')} deaths, {starts - 1} SIGTERMs, weights and "
            f"monitors {'identical' if data_equivalence(*ends, exact=True) else 'DIFFER'}"
        )
    return f"After {args.updates * 2048:,} steps, {'; '.join(lines)}."


if __name__ == "__main__":
    logging.getLogger("stepwell").setLevel(logging.ERROR)
    claims.run(__doc__, cost, soak, resume, faults=10_000, seed=0, pairs=21, updates=146)
