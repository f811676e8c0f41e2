"""Builds the two contenders of every run: Stepwell, and the bare loops that are its limit."""

import itertools
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from gymnasium.vector import AutoresetMode
from threadpoolctl import threadpool_limits

from stepwell._backends.process.allowance import usable_cores
from stepwell._tools.loopback_ray import keep_ray_on_loopback
from stepwell._tools.stepper import Stepper
from stepwell._tools.workload import Workload

Builder = Callable[[Workload], Stepper]

MOST_PROCESSES = 64

RESTARTING: dict[str, Any] = {
    "on_failure": "restart",
    "max_restarts": 1_000_000,
    "restart_delay": 0,
}
"""Stepwell's options for a flaky environment. The race's deadline ends a run that gets nowhere."""

_TRIES_TO_REBUILD = 20


@dataclass(frozen=True)
class Contender:
    """One way to step a workload.

    Each of `builders` runs in a fresh process. They step at the same time and their rates add up.
    A contender that is not `required` may fail without ending the run.
    One with `own_deadlines` notices its environments' hangs, and is given the time to do so.
    Any `prepare` runs in each process before the environment's module is imported there.
    """

    name: str
    builders: Sequence[Builder]
    required: bool = False
    different_code: bool = False
    own_deadlines: bool = False
    prepare: Callable[[], None] | None = None


def limit_contender(num_envs: int, *, waits: bool = False, flaky: bool = False) -> Contender:
    """Return the limit: bare loops that divide the environments between them.

    There is a loop for each core or, if the environment `waits`, for each environment, up to
    `MOST_PROCESSES`.
    """
    loops = min(max(usable_cores(), MOST_PROCESSES * waits), num_envs)
    edges = [num_envs * index // loops for index in range(loops + 1)]
    blocks = itertools.starmap(slice, itertools.pairwise(edges))
    kind = _SleepingStepper if loops > usable_cores() else Stepper
    builders = [partial(_bare_loop, block=block, kind=kind, flaky=flaky) for block in blocks]
    return Contender("Limit", builders, required=True)


class _SleepingStepper(Stepper):
    """A stepper that sleeps through the think time, for when there are more loops than cores.

    Spinning would make each loop pay for the others.
    """

    def run(self, seconds: float, think_seconds: float = 0.0) -> tuple[int, float]:
        step = self.step

        def think_and_step(actions: Any) -> None:
            time.sleep(think_seconds)
            step(actions)

        self.step = think_and_step if think_seconds else step
        try:
            return super().run(seconds)
        finally:
            self.step = step


def _bare_loop(workload: Workload, block: slice, kind: type[Stepper], flaky: bool) -> Stepper:
    """Build a bare loop. If `flaky`, it replaces an environment that raises, as a pool would."""
    survived = (Exception, SystemExit) if flaky else ()

    def build() -> Any:
        env = workload.make_plain()
        env.reset()
        return env

    def rebuild() -> Any:
        for _ in range(_TRIES_TO_REBUILD):
            with suppress(*survived):
                return build()
        return build()

    envs = [rebuild() for _ in workload.env_fns[block]]
    # With a loop on every core, a maths library's own threads could only get in the way.
    threadpool_limits(1)

    def step(actions: list[Any]) -> None:
        for env, action in zip(envs, actions, strict=False):
            try:
                _, _, terminated, truncated, _ = env.step(action)
                if terminated or truncated:
                    env.reset()
            except survived:
                with suppress(*survived):
                    env.close()
                envs[envs.index(env)] = rebuild()

    def close() -> None:
        for env in envs:
            env.close()

    return kind(step, close, workload.action_lists(block), len(envs))


def stepwell_contender(name: str = "Stepwell", **options: Any) -> Contender:
    """Return Stepwell's Gymnasium adapter as a contender, with these options."""
    builders = [partial(build_stepwell, **options)]
    starts_ray = options.get("backend") == "ray" and not os.environ.get("RAY_ADDRESS")
    return Contender(
        name,
        builders,
        required=True,
        own_deadlines="step_timeout" in options,
        prepare=keep_ray_on_loopback if starts_ray else None,
    )


def build_stepwell(workload: Workload, **options: Any) -> Stepper:
    """Build and reset Stepwell's vector environment for a workload, with these options."""
    defaults: dict[str, Any] = {
        "autoreset_mode": AutoresetMode.SAME_STEP,
        "vector_rewards": workload.vector_rewards,
    }
    envs = workload.adapter([workload.make_env] * workload.num_envs, **defaults | options)
    try:
        envs.reset()
    except BaseException:
        with suppress(Exception):
            envs.close()
        raise
    workers = 0 if options.get("workers") == 0 else len(set(envs.pool.worker_of))
    return Stepper(
        envs.step, envs.close, workload.action_batches, envs.num_envs, note=f"workers={workers}"
    )
