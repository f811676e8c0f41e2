"""The two contenders of every run: the limit and Stepwell."""

import itertools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import loky
from gymnasium.vector import AutoresetMode
from threadpoolctl import threadpool_limits

import stepwell
from stepwell._bench.loopback_ray import keep_ray_on_loopback
from stepwell._bench.stepper import Stepper
from stepwell._bench.workload import Workload

Builder = Callable[[Workload], Stepper]


@dataclass(frozen=True)
class Contender:
    """One way to step a workload.

    Each of `builders` runs in a fresh process. They step at the same time and their rates add up.
    A contender that is not `required` may fail without ending the run.
    """

    name: str
    builders: Sequence[Builder]
    required: bool = False
    different_code: bool = False


def usable_cores() -> int:
    """The cores left by CPU affinity and container quotas."""
    return int(loky.cpu_count())


def limit_contender(num_envs: int) -> Contender:
    """A bare loop on each core, over its share of the environments."""
    loops = min(usable_cores(), num_envs)
    edges = [num_envs * index // loops for index in range(loops + 1)]
    blocks = itertools.starmap(slice, itertools.pairwise(edges))
    return Contender("Limit", [partial(_bare_loop, block=b) for b in blocks], required=True)


def _bare_loop(workload: Workload, block: slice) -> Stepper:
    envs = [workload.make_plain() for _ in workload.env_fns[block]]
    for env in envs:
        env.reset()
    # With a loop on every core, a maths library's own threads could only get in the way.
    threadpool_limits(1)

    def step(actions: list[Any]) -> None:
        for env, action in zip(envs, actions, strict=False):
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()

    def close() -> None:
        for env in envs:
            env.close()

    return Stepper(step, close, workload.action_lists(block), len(envs))


def stepwell_contender(name: str = "Stepwell", **options: Any) -> Contender:
    """Stepwell's Gymnasium adapter, with default options apart from `options`."""
    return Contender(name, [partial(build_stepwell, **options)], required=True)


def build_stepwell(workload: Workload, **options: Any) -> Stepper:
    if options.get("backend") == "ray" and not os.environ.get("RAY_ADDRESS"):
        keep_ray_on_loopback()
    adapter = stepwell.MultiAgentVectorEnv if workload.multi_agent else stepwell.AsyncVectorEnv
    defaults: dict[str, Any] = {
        "autoreset_mode": AutoresetMode.SAME_STEP,
        "vector_rewards": workload.vector_rewards,
    }
    envs = adapter(workload.env_fns, **defaults | options)
    envs.reset()
    workers = 0 if options.get("workers") == 0 else len(set(envs.pool.worker_of))
    return Stepper(
        envs.step, envs.close, workload.action_batches, envs.num_envs, note=f"workers={workers}"
    )
