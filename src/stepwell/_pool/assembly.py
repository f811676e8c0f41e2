"""Turns a pool's arguments into a backend, a partition and the configuration of its workers."""

import importlib.util
from collections.abc import Callable, Iterable
from functools import partial
from inspect import isclass, iscoroutinefunction
from typing import Any, Literal

from gymnasium.vector import AutoresetMode

from stepwell._backends.inline import InlineBackend
from stepwell._backends.process.allowance import usable_cores
from stepwell._backends.process.backend import ProcessBackend
from stepwell._buffers.table import Schema
from stepwell._errors import error_of
from stepwell._pool.options import PoolOptions
from stepwell._pool.partition import Partition
from stepwell._pool.spaces import Spaces
from stepwell._pool.worker_group import WorkerGroup
from stepwell._protocol.config import WorkerConfig
from stepwell._protocol.deadlines import Deadlines
from stepwell._protocol.failures import FailurePolicy
from stepwell._worker.envs.builder import Copies, is_async


def checked_factories(env_fns: Iterable[Callable[[], Any]]) -> list[Callable[[], Any]]:
    """Return `env_fns` as a list, or raise if it is empty or holds anything but functions."""
    if not isinstance(env_fns, Iterable):
        raise TypeError("env_fns must be a list of functions, such as [make_env] * 8")
    factories = list(env_fns)
    if not factories:
        message = "env_fns is empty; a pool needs at least one environment"
        raise error_of((ValueError, IndexError), message)  # The second is Gymnasium's and SB3's.
    for index, factory in enumerate(factories):
        if not callable(factory):
            raise TypeError(
                f"env_fns[{index}] must be a function that builds an environment, not {factory!r}"
            )
    return factories


def new_group(factories: list[Callable[[], Any]], options: PoolOptions) -> WorkerGroup:
    """Choose the backend and the number of workers, and return their group."""
    num_envs = len(factories)
    config = WorkerConfig(
        AutoresetMode(options["autoreset_mode"]),
        FailurePolicy(options["on_failure"], options["max_restarts"], options["restart_delay"]),
        Deadlines(options["step_timeout"], options["reset_timeout"], options["close_timeout"]),
        options["recycle_after"],
        seeds_by_episode=options["seeding"] == "episode",
        prefetch=options["prefetch"],
        vector_rewards=options["vector_rewards"],
        record_episodes=options["record_episodes"],
        discount=options["discount"],
        journal=options["journal"],
        writes_failure_files=options["failure_dir"] is not None,
        pin_workers=bool(options["pin_workers"]),
        may_split_workers=options["workers"] == "auto",
        carry=tuple(options["carry"]),
        subworkers=_kind_of_subworkers(factories[0], options),
    )
    workers = options["workers"]
    if workers == 0:
        return WorkerGroup(InlineBackend(), Partition(num_envs, 1), config, has_processes=False)

    if options["backend"] == "ray":
        remote = _ray_backend(num_envs, options, config.deadlines.inspection_interval)
        return WorkerGroup(remote, Partition(num_envs, remote.workers), config)

    if isinstance(factories[0], Copies):
        # Each instance has a process, so a worker would only pass messages on.
        backend = InlineBackend(ProcessBackend(options["context"], 1, 1))
        return WorkerGroup(backend, Partition(num_envs, 1), config)

    cores = usable_cores()
    workers = min(cores if workers == "auto" else workers, num_envs)
    return WorkerGroup(
        ProcessBackend(options["context"], workers, cores), Partition(num_envs, workers), config
    )


def _kind_of_subworkers(factory: Any, options: PoolOptions) -> Literal["threads", "tasks"] | None:
    """Choose from what is known before any building. Other async environments show in that."""
    while isinstance(factory, partial):
        factory = factory.func
    is_known_async = iscoroutinefunction(factory) or (isclass(factory) and is_async(factory))
    if is_known_async and not options["prefetch"]:
        return "tasks"
    return "threads" if options["threads"] else None


def _ray_backend(num_envs: int, options: PoolOptions, heartbeat: float) -> Any:
    """Return a Ray backend. Ray is optional, so it is imported only here."""
    if importlib.util.find_spec("ray") is None:
        raise ModuleNotFoundError('backend="ray" needs Ray: pip install ray', name="ray")
    from stepwell._backends.ray.backend import RayBackend

    workers = None if options["workers"] == "auto" else options["workers"]
    ray_options = options["ray_options"] or {}
    return RayBackend(ray_options, options["context"], workers, num_envs, heartbeat)


def new_schema(spaces: Spaces, config: WorkerConfig) -> Schema:
    """Return the schema of a table with the columns that this configuration needs."""
    return Schema(
        len(spaces.descriptions),
        *spaces.of_rows,
        with_backup=config.keeps_state,
        with_finals=config.autoreset_mode is AutoresetMode.SAME_STEP,
        with_totals=config.record_episodes,
        with_journal=config.journal,
        agent_spaces=spaces.descriptions[0].agent_spaces,
    )
