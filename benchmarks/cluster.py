"""The Ray backend beside the local one, and how the caller's cost grows with workers and nodes."""

import itertools
import time
import warnings
from contextlib import contextmanager
from functools import partial

import claims
import numpy as np
import rollouts
from timing import compare, workload_of
from waiting import Timed, rate

import stepwell
from stepwell import usable_cores
from stepwell._tools.loopback_ray import keep_ray_on_loopback
from stepwell._tools.paired import median

keep_ray_on_loopback()

import ray  # noqa: E402
from ray.cluster_utils import Cluster  # noqa: E402


@contextmanager
def nodes(count, cpus):
    cluster = Cluster()
    for _ in range(count):
        cluster.add_node(num_cpus=cpus, include_dashboard=False, object_store_memory=1 << 30)
    ray.init(address=cluster.address, log_to_driver=False, logging_level="ERROR")
    try:
        yield
    finally:
        ray.shutdown()
        cluster.shutdown()


@contextmanager
def stepping(workload, **options):
    """Yields a function that makes one step, and returns how many transitions that was."""
    batches = itertools.cycle(workload.action_batches)
    options |= {"autoreset_mode": "SameStep", "vector_rewards": workload.vector_rewards}
    with stepwell.AsyncVectorEnv(workload.env_fns, **options) as envs:
        envs.reset()
        yield lambda: len(envs.step(next(batches))[1])


def against_local(args):
    lines = []
    for count in (1, 2):
        with nodes(count, usable_cores() // count):
            for env_id, num_envs in [("mo-hopper-v5", 512), ("ALE/Pong-v5", 128)]:
                workload = workload_of(env_id, num_envs)
                with stepping(workload, backend="ray") as remote, stepping(workload) as local:
                    ratio = compare(partial(rate, remote), partial(rate, local), rounds=args.rounds)
                lines.append(f"{env_id} x{num_envs} on {count} node(s): {ratio:.2f}")
    return f"Rate over the local backend's. {'; '.join(lines)}. Targets: 0.80 and 0.70."


def rollouts_against_local(args):
    lines = []
    with nodes(2, usable_cores() // 2):
        for env_id, count in rollouts.WITH_A_NETWORK.items():
            policy = partial(rollouts.torch_policy, *rollouts.network(env_id))
            build = partial(rollouts.pool_for, env_id, count, autoreset_mode="SameStep")
            with build(backend="ray") as remote, build() as local:
                rates = [
                    partial(rollouts.rate, rollouts.collecting(it, policy))
                    for it in (remote, local)
                ]
                lines.append(f"{env_id} x{count} {compare(*rates, rounds=args.rounds):.2f}")
    return f"`collect` on 2 nodes, over the local backend: {'; '.join(lines)}. Target: 0.80."


@ray.remote(num_cpus=0)
class OneEnvironment:
    def __init__(self, make_env):
        self.env = make_env()
        self.env.reset()

    def step(self, action):
        observation, *rest = self.env.step(action)
        return self.env.reset()[0] if rest[1] or rest[2] else observation, *rest


def against_actors(args):
    workload = workload_of("HalfCheetah-v5", 32)
    batches = itertools.cycle(workload.action_batches)
    with nodes(1, usable_cores()), stepping(workload, backend="ray") as ours:
        actors = [OneEnvironment.remote(make_env) for make_env in workload.env_fns]

        def theirs():
            calls = [
                actor.step.remote(own) for actor, own in zip(actors, next(batches), strict=True)
            ]
            return len(np.stack([result[0] for result in ray.get(calls)]))

        theirs()
        ratio = compare(partial(rate, ours), partial(rate, theirs), rounds=args.rounds)
    return f"HalfCheetah x32 steps {ratio:.1f} times as fast as with an actor each. Target: 5."


def sleepers(workers, rounds, **options):
    """A worker for each environment, whose step sleeps 20 ms."""
    env_fns, actions = [partial(Timed, time.sleep, step=0.02)] * workers, np.zeros(workers, int)
    costs, efficiencies = [], []
    with stepwell.Pool(env_fns, workers=workers, autoreset_mode="SameStep", **options) as pool:
        pool.reset()
        for _ in range(rounds):
            wall, cpu = time.perf_counter(), time.process_time()
            for _ in range(20):
                pool.step(actions)
            costs.append((time.process_time() - cpu) / 20 * 1000)
            efficiencies.append(20 * 0.02 / (time.perf_counter() - wall))
    return (
        f"{median(costs):.2f} ms of the caller's CPU a step, efficiency {median(efficiencies):.3f}"
    )


def growth_with_workers(args):
    lines = [f"{count} workers: {sleepers(count, args.rounds)}" for count in (2, 8, 32, 64)]
    return f"{'; '.join(lines)}. Target: an efficiency of 0.85 at 32."


def growth_with_nodes(args):
    lines = []
    for count in (1, 2, 4):
        with nodes(count, 32 // count):
            lines.append(f"{count} node(s): {sleepers(32, args.rounds, backend='ray')}")
    return f"32 workers on {'; '.join(lines)}."


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    claims.run(
        __doc__,
        *(against_local, rollouts_against_local, against_actors),
        *(growth_with_workers, growth_with_nodes),
    )
