"""Environments that wait 50 ms a step: threads, coroutines and leases, beside the plain ways."""

import asyncio
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial

import claims
import gymnasium
import psutil

import stepwell
from stepwell._tools.paired import median, turn_order

WAIT = 0.05
GYMNASIUM_ENVS = 64


class Sleeper(gymnasium.Env):
    """Speaks text, and waits for as many seconds as its action says."""

    observation_space = action_space = gymnasium.spaces.Text(99)

    def reset(self, *, seed=None, options=None):
        return "Your task is to wait", {}

    def step(self, action):
        time.sleep(float(action))
        return f"You have waited for {action} s", 1.0, False, False, {}


class AsyncSleeper(Sleeper):
    async def step(self, action):
        await asyncio.sleep(float(action))
        return f"You have waited for {action} s", 1.0, False, False, {}


def ours(kind, count, stack, **options):
    pool = stack.enter_context(stepwell.Pool([kind] * count, **options))
    pool.reset()
    return pool.step


def thread_pool(count, stack):
    executor, envs = stack.enter_context(ThreadPoolExecutor(count)), [Sleeper()] * count
    return lambda actions: list(executor.map(Sleeper.step, envs, actions))


def gather(count, stack):
    async def step(actions):
        return await asyncio.gather(*map(AsyncSleeper.step, envs, actions))

    runner, envs = stack.enter_context(asyncio.Runner()), [AsyncSleeper()] * count
    return lambda actions: runner.run(step(actions))


def gymnasium_async(count, stack):
    envs = gymnasium.vector.AsyncVectorEnv([Sleeper] * count, shared_memory=False)
    stack.enter_context(closing(envs)).reset()
    return envs.step


LOCK_STEP = {
    "Stepwell, threads": partial(ours, Sleeper, threads=True),
    "Stepwell, coroutines": partial(ours, AsyncSleeper),
    "thread pool": thread_pool,
    "asyncio.gather": gather,
}


def in_turns(turns, rounds):
    """Lets functions that each return a share take turns, and words their medians."""
    shares = {name: [] for name in turns}
    for number in range(rounds + 1):
        for name in turn_order(list(turns), number):
            shares[name].append(turns[name]())
    return "; ".join(f"{name} {median(own[1:]):.3f}" for name, own in shares.items())


def lock_step_shares(builders, count, rounds):
    def turn(step):
        step(actions)
        start = time.perf_counter()
        for _ in range(6):
            step(actions)
        return 6 * WAIT / (time.perf_counter() - start)

    actions = (str(WAIT),) * count
    with ExitStack() as stack:
        # Gymnasium forks, which it should do before there are threads.
        steps = {name: build(count, stack) for name, build in reversed(builders.items())}
        return in_turns({name: partial(turn, steps[name]) for name in builders}, rounds)


def lock_step(args):
    return f"share of the ideal rate, {args.envs} environments: " + lock_step_shares(
        LOCK_STEP, args.envs, args.rounds
    )


def beside_gymnasium(args):
    builders = LOCK_STEP | {"Gymnasium's AsyncVectorEnv": gymnasium_async}
    return f"{GYMNASIUM_ENVS} environments: " + lock_step_shares(
        builders, GYMNASIUM_ENVS, args.rounds
    )


async def uneven_share(count, with_env):
    """Returns the share of the time that tasks spend in their environments' waits of 10 to 90 ms.

    Each plays episodes of 10 steps, and their resets and leases count as overhead.
    """

    async def play(rng):
        waited, start = 0.0, time.perf_counter()
        for _ in range(2):
            waits = [rng.uniform(0.2 * WAIT, 1.8 * WAIT) for _ in range(10)]
            await with_env(list(map(str, waits)))
            waited += sum(waits)
        return waited, time.perf_counter() - start

    times = await asyncio.gather(*[play(random.Random(seed)) for seed in range(count)])
    return sum(waited for waited, _ in times) / sum(total for _, total in times)


async def leased_episode(pool, actions):
    async with pool.lease() as env:
        await env.reset()
        for action in actions:
            await env.step(action)


def lease_shares(count, rounds):
    async def on_threads(actions):
        env, run = Sleeper(), partial(asyncio.get_running_loop().run_in_executor, executor)
        await run(env.reset)
        for action in actions:
            await run(env.step, action)

    async def as_coroutines(actions):
        env = AsyncSleeper()
        env.reset()
        for action in actions:
            await env.step(action)

    with asyncio.Runner() as runner, ThreadPoolExecutor(count) as executor, ExitStack() as stack:
        ways = {}
        for name, kind in (("threads", Sleeper), ("coroutines", AsyncSleeper)):
            pool = runner.run(stepwell.aio.Pool([kind] * count, threads=True).__aenter__())
            stack.callback(lambda pool=pool: runner.run(pool.close()))
            ways[f"Stepwell, {name}"] = partial(leased_episode, pool)
        ways |= {"thread pool": on_threads, "asyncio.gather": as_coroutines}
        turns = {
            name: lambda way=way: runner.run(uneven_share(count, way)) for name, way in ways.items()
        }
        return in_turns(turns, rounds)


def leases(args):
    return f"share of the ideal rate, {args.envs} environments: " + lease_shares(
        args.envs, args.rounds
    )


def megabytes_here(name, count):
    with ExitStack() as stack:
        step = (LOCK_STEP | {"Gymnasium": gymnasium_async})[name](count, stack)
        for _ in range(10):
            step((str(WAIT),) * count)
        own = psutil.Process()
        return sum(it.memory_full_info().pss for it in [own, *own.children(True)]) / 1e6


def megabytes(name, count):
    """Measures in a fresh process, which has built nothing else."""
    program = f"import side_by_side as it; print(it.megabytes_here({name!r}, {count}))"
    output = subprocess.check_output([sys.executable, "-c", program], cwd=sys.path[0])
    return f"{name} {float(output):.0f} MB"


def memory(args):
    each = [megabytes(name, args.envs) for name in LOCK_STEP]
    peer = megabytes("Gymnasium", GYMNASIUM_ENVS)
    return f"PSS with the caller: {'; '.join(each)}; with {GYMNASIUM_ENVS} environments, {peer}"


def growth(args):
    lines, rounds = [], min(args.rounds, 6)
    for count in (640, 2560):
        lines.append(f"{count} in lock step: {lock_step_shares(LOCK_STEP, count, rounds)}")
        lines.append(f"{count} leased: {lease_shares(count, rounds)}")
        lines.append(f"{count}: " + "; ".join(megabytes(name, count) for name in LOCK_STEP))
    return "".join(f"\n  - {line}" for line in lines)


if __name__ == "__main__":
    claims.run(__doc__, lock_step, beside_gymnasium, leases, memory, growth, rounds=21, envs=256)
