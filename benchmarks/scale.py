"""How Stepwell starts, scales, idles and shares a machine, mostly with CartPole-v1."""

import argparse
import dataclasses
import itertools
import sys
import time

import claims
import gymnasium
import psutil
from engine import ROWS
from timing import compare, workload_of

import stepwell
from stepwell import usable_cores
from stepwell._tools.bench.measure import Schedule, measure
from stepwell._tools.bench.peers import peers
from stepwell._tools.contenders import Contender, stepwell_contender
from stepwell._tools.paired import median, paired_ratio
from stepwell._tools.workload import Workload

IDLE_SECONDS = 5
MEMORY_SAMPLES = 10


def cartpoles(count: int) -> Workload:
    return workload_of("CartPole-v1", count)


def process_tree() -> list[psutil.Process]:
    caller = psutil.Process()
    return [caller, *caller.children(recursive=True)]


def total_pss_mb() -> float:
    return sum(process.memory_full_info().pss for process in process_tree()) / 1e6


def total_cpu_seconds() -> float:
    times = [process.cpu_times() for process in process_tree()]
    return sum(each.user + each.system for each in times)


def step_many(envs: stepwell.AsyncVectorEnv, workload: Workload, calls: int) -> None:
    for actions in itertools.islice(itertools.cycle(workload.action_batches), calls):
        envs.step(actions)


def startup(args: argparse.Namespace) -> str:
    env_fns = cartpoles(64).env_fns
    seconds = []
    for _ in range(args.rounds):
        start = time.perf_counter()
        with stepwell.AsyncVectorEnv(env_fns) as envs:
            envs.reset()
            seconds.append(time.perf_counter() - start)
    return (
        f"64 environments are built and reset in {median(seconds):.2f} s, "
        f"at worst {max(seconds):.2f} s. Target: under 1 s."
    )


def memory(args: argparse.Namespace) -> str:
    workload = cartpoles(4096)
    with stepwell.AsyncVectorEnv(workload.env_fns, autoreset_mode="SameStep") as envs:
        envs.reset()
        step_many(envs, workload, 100)
        return (
            f"4,096 environments take {total_pss_mb():.0f} MB of PSS in {len(process_tree())} "
            "processes, the caller included. Target: under 300 MB."
        )


def growth(args: argparse.Namespace) -> str:
    # Few environments and many calls, since a leak is likelier per call than per transition.
    workload = cartpoles(4)
    calls = args.calls // MEMORY_SAMPLES
    with stepwell.AsyncVectorEnv(workload.env_fns, autoreset_mode="SameStep") as envs:
        envs.reset()
        step_many(envs, workload, 1000)
        samples = [total_pss_mb()]
        for _ in range(MEMORY_SAMPLES):
            step_many(envs, workload, calls)
            samples.append(total_pss_mb())
    return (
        f"PSS changes by {samples[-1] - samples[0]:+.1f} MB over {calls * MEMORY_SAMPLES:,} calls "
        f"of step on 4 environments: {', '.join(f'{mb:.1f}' for mb in samples)}. Target: flat."
    )


def idle(args: argparse.Namespace) -> str:
    workload = cartpoles(64)
    with stepwell.AsyncVectorEnv(workload.env_fns) as envs:
        envs.reset()
        step_many(envs, workload, 1000)
        before = total_cpu_seconds()
        time.sleep(IDLE_SECONDS)
        used = total_cpu_seconds() - before
    return f"A pool uses {used:.2f} s of CPU in the {IDLE_SECONDS} s after a step. Target: none."


def many_envs(args: argparse.Namespace) -> str:
    # A call on 4,096 environments is long, so turns are too.
    schedule = Schedule(rounds=args.rounds, turn_seconds=0.5)
    few, many = (
        measure(cartpoles(count), [stepwell_contender()], schedule).results[0].share
        for count in (256, 4096)
    )
    return (
        f"4,096 environments reach {many:.2f} of their limit, and 256 reach {few:.2f} of theirs. "
        "Target: no smaller a share."
    )


def recv_half(args: argparse.Namespace) -> str:
    def seconds(count: int) -> list[float]:
        samples = []
        with stepwell.Pool(cartpoles(1).env_fns * count) as pool:
            pool.reset()
            for _ in range(args.rounds):
                start = time.perf_counter()
                pool.send_reset()
                pool.recv(count // 2, count // 2)
                pool.recv()
                samples.append(time.perf_counter() - start)
        return samples

    few, many = seconds(10_240), seconds(40_960)
    return (
        f"40,960 resets, received in two halves, take {median(many):.2f} s, and 10,240 take "
        f"{median(few):.2f} s: {paired_ratio(many, few):.1f} times as long. Target: 4, and not 16."
    )


def against_default(other: Contender, rounds: int) -> str:
    report = measure(cartpoles(64), [stepwell_contender(), other], Schedule(rounds=rounds))
    default, result = report.results
    return (
        f"{result.share:.2f} of the limit, {paired_ratio(result.rates, default.rates):.2f} "
        "times the rate of one default pool. Target: no collapse."
    )


def two_pools(args: argparse.Namespace) -> str:
    one = stepwell_contender("Two pools")
    both = dataclasses.replace(one, builders=[*one.builders] * 2)
    return f"Two pools of 64 together reach {against_default(both, args.rounds)}"


def many_workers(args: argparse.Namespace) -> str:
    workers = min(64, 4 * usable_cores())
    crowded = stepwell_contender("Many workers", workers=workers)
    return f"{workers} workers for 64 environments reach {against_default(crowded, args.rounds)}"


def over_a_loop(row: str, options: list[dict], rounds: int) -> str:
    """Stepwell's rate with each of the options, over that of Gymnasium's `SyncVectorEnv`."""
    workload = workload_of(ROWS[row].env_id, ROWS[row].num_envs)
    contenders = [peers(workload)[0], *[stepwell_contender(str(it), **it) for it in options]]
    loop, *ours = measure(workload, contenders, Schedule(rounds=rounds)).results
    ratios = [f"{result.name} {paired_ratio(result.rates, loop.rates):.2f}" for result in ours]
    return f"\n  {ROWS[row]}: {', '.join(ratios)}"


def no_workers(args: argparse.Namespace) -> str:
    lines = [over_a_loop(row, [{"workers": 0}], args.rounds) for row in ROWS]
    return f"The rate over SyncVectorEnv's. Target: 1.{''.join(lines)}"


def busy_neighbour(args: argparse.Namespace) -> str:
    options = [{}, {"workers": 1}, {"workers": 0}]
    hog = psutil.Popen([sys.executable, "-c", "while True: pass"])
    try:
        lines = [over_a_loop(row, options, args.rounds) for row in ("cartpole64", "cheetah")]
    finally:
        hog.kill()
        hog.wait()
    return f"The same, beside a process that never rests. Target: 1.{''.join(lines)}"


def beside_torch(args: argparse.Namespace) -> str:
    """Time the collecting loop of CleanRL's PPO, whose idle torch threads spin between steps."""
    import torch
    from torch import nn

    def network(outputs):
        hidden = nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()
        return nn.Sequential(*hidden, nn.Linear(64, outputs))

    @torch.no_grad()
    def seconds(envs):
        obs, start = envs.reset()[0], time.perf_counter()
        for _ in range(1024):
            seen = torch.Tensor(obs)
            choice = torch.distributions.Categorical(logits=actor(seen))
            actions = choice.sample()
            choice.log_prob(actions), choice.entropy(), critic(seen)
            obs, *_ = envs.step(actions.numpy())
        return time.perf_counter() - start

    actor, critic = network(2), network(1)
    env_fns = [
        lambda: gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make("CartPole-v1"))
    ] * 4
    plain = gymnasium.vector.SyncVectorEnv(env_fns)
    with stepwell.AsyncVectorEnv(env_fns) as envs:
        ratio = compare(lambda: seconds(envs), lambda: seconds(plain), rounds=args.rounds)
    return f"Time with 4 CartPoles and torch's default threads, over SyncVectorEnv's: {ratio:.2f}."


if __name__ == "__main__":
    # Those that count this process's memory come first, before the others have made it grow.
    alone = startup, memory, growth, idle
    crowded = two_pools, many_workers, no_workers, busy_neighbour, beside_torch
    claims.run(__doc__, *alone, many_envs, recv_half, *crowded, calls=1_000_000)
