"""Prefetch and first-ready stepping. MiniHack needs `pip install minihack minigrid pyyaml`."""

import itertools
import statistics
import time
from functools import partial

import claims
import gymnasium
import numpy as np
from timing import compare, workload_of

import stepwell
from stepwell._tools.bench.measure import Schedule, measure
from stepwell._tools.bench.peers import peers
from stepwell._tools.contenders import Contender, stepwell_contender
from stepwell._tools.paired import paired_ratio
from stepwell._tools.stepper import Stepper
from stepwell._tools.workload import Workload

MINIHACK = "MiniHack-MultiRoom-N2-Lava-v0"


def burn(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(range(200))


class Timed(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, spend, step=0.0, reset=0.0, length=20, head_start=0):
        self.spend, self.step_seconds, self.reset_seconds = spend, step, reset
        self.length, self.head_start, self.t = length, head_start, 0

    def reset(self, *, seed=None, options=None):
        self.spend(self.reset_seconds)
        self.t = self.head_start if options else 0
        return 0, {}

    def step(self, action):
        if self.step_seconds:
            self.spend(self.step_seconds)
        self.t += 1
        return 0, 0.0, self.t >= self.length, False, {}


def single(name, wrap):
    """A contender that plays one `gymnasium.Env`, which `wrap` makes from the factory."""

    def build(workload):
        env = wrap(workload.make_env)
        env.reset()

        def step(actions):
            if any(env.step(actions[0])[2:4]):
                env.reset()

        return Stepper(step, env.close, workload.action_batches, 1)

    return Contender(name, [build], required=True)


def theirs(copies, threads, make_env):
    from minihack.agent.common.envs.wrapper import CachedEnvWrapper

    return CachedEnvWrapper([make_env() for _ in range(copies)], threads)


def ours_built(copies, threads, make_env):
    return stepwell.CachedEnvWrapper([make_env() for _ in range(copies)], threads)


def ours(copies, make_env):
    return stepwell.CachedEnvWrapper([make_env] * copies)


def minihack_one(args):
    layouts = [(2, 2), (4, 2), (4, 4)]
    originals = [single(f"{c} copies, {t} threads", partial(theirs, c, t)) for c, t in layouts]
    own = [single(f"{copies} factories", partial(ours, copies)) for copies in (2, 4)]
    own += [single(f"{c} built, {t} threads", partial(ours_built, c, t)) for c, t in layouts]
    schedule = Schedule(rounds=args.rounds, turn_seconds=1)
    report = measure(workload_of(MINIHACK, 1), originals + own, schedule)
    best = max(report.results[: len(layouts)], key=lambda result: result.share.median)
    lines = [
        f"{result.name}: {result.share:.2f} of plain, "
        f"{paired_ratio(result.rates, best.rates):.2f} of MiniHack's best"
        for result in report.results[len(layouts) :]
    ]
    return (
        f"Plain makes {report.limit.rate.median:.0f} steps/s, and MiniHack's wrapper at its best "
        f"({best.name}) {best.share:.2f} times that. Ours with {'; '.join(lines)}. "
        "Target: 0.95 of MiniHack's best; goal: 2 times plain."
    )


def minihack_eight(args):
    workload = workload_of(MINIHACK, 8)
    contenders = [
        stepwell_contender(),
        stepwell_contender("workers=8", workers=8),
        stepwell_contender("prefetch=1", prefetch=1),
        stepwell_contender("prefetch=2", prefetch=2),
        peers(workload)[1],
    ]
    report = measure(workload, contenders, Schedule(rounds=args.rounds, turn_seconds=1.5))
    shares = [f"{result.name} {result.share:.2f}" for result in report.results if result.share]
    return f"Shares of the limit: {'; '.join(shares)}. Target: 0.90."


def python_reset(args):
    workload = Workload.probe(partial(Timed, burn, step=0.001, reset=0.01, length=10), 1)
    contenders = [stepwell_contender(prefetch=1), single("Cached", partial(ours, 2))]
    pool, cached = measure(workload, contenders, Schedule(args.rounds, turn_seconds=0.5)).results
    return (
        f"prefetch=1 reaches {pool.share:.2f} times plain, and CachedEnvWrapper "
        f"{cached.share:.2f}. Target: 1.6."
    )


def latency(args):
    env_fns = [partial(Timed, time.sleep, reset=0.05, head_start=2 * i) for i in range(8)]
    results = []
    for prefetch, steps in [(1, 2000), (0, 200)]:
        with stepwell.Pool(env_fns, prefetch=prefetch) as pool:
            pool.reset(options={"stagger": True})
            time.sleep(0.1)
            seconds = []
            for _ in range(steps):
                time.sleep(0.005)
                start = time.perf_counter()
                pool.step(np.zeros(8, int))
                seconds.append(time.perf_counter() - start)
        results.append(f"{np.percentile(seconds, 99) * 1000:.2f} ms with {prefetch=}")
    return f"The 99th percentile of step is {', and '.join(results)}. Target: under 5 ms."


def rate(work, seconds=0.5):
    """`work` returns the steps that it made."""
    start, steps = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        steps += work()
    return steps / (time.perf_counter() - start)


def halves(args):
    workload = workload_of("HalfCheetah-v5", 64)
    batches = itertools.cycle(workload.action_batches)
    with stepwell.Pool(workload.env_fns, autoreset_mode="SameStep") as pool:
        pool.reset()
        groups = pool.env_ids[0::2], pool.env_ids[1::2]

        def one_half():
            return len(pool.step(next(batches)[:32], groups[0]))

        def lock_step():
            time.sleep(2 * think)
            return len(pool.step(next(batches)).infos["x_position"])

        def in_turn():
            steps = 0
            for group in groups:
                steps += len(pool.recv(env_ids=group).infos["x_position"])
                time.sleep(think)
                pool.send(next(batches)[:32], group)
            return steps

        def overlapped():
            for group in groups:
                pool.send(next(batches)[:32], group)
            result = rate(in_turn)
            pool.recv()
            return result

        think = statistics.median(32 / rate(one_half, 0.2) for _ in range(9))
        ratio = compare(overlapped, partial(rate, lock_step), rounds=args.rounds)
    return (
        f"With a policy of {think * 1000:.2f} ms a half, two halves reach {ratio:.2f} times "
        "lock step. Target: 1.5."
    )


def straggler(args):
    def fast_rate(pool):
        def take_ready():
            ready = pool.recv(1).env_ids
            pool.send(np.zeros(len(ready), int), ready)
            return np.count_nonzero(ready)

        pool.send(np.zeros(8, int))
        result = rate(take_ready) / 7
        pool.recv()
        return result

    env_fns = [partial(Timed, time.sleep, step=0.002 * (1 if i else 20)) for i in range(8)]
    alone = env_fns[1]()
    with stepwell.Pool(env_fns, workers=8, autoreset_mode="SameStep") as pool:
        pool.reset()
        own_rate = partial(rate, lambda: bool(alone.step(0)))
        ratio = compare(partial(fast_rate, pool), own_rate, rounds=args.rounds)
    return f"Environments of 2 ms beside one of 40 ms keep {ratio:.2f} of their rate. Target: 0.8."


if __name__ == "__main__":
    prefetch = minihack_one, minihack_eight, python_reset, latency
    claims.run(__doc__, *prefetch, halves, straggler, rounds=21)
