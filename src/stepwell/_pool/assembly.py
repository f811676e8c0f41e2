"""Turns a pool's arguments into a layout, a transport and the rules for its shards."""

import importlib.util
from collections.abc import Callable, Iterable
from typing import Any

from gymnasium.vector import AutoresetMode

from stepwell._pool.crew import Crew
from stepwell._pool.options import PoolOptions
from stepwell._pool.selection import Layout
from stepwell._pool.spaces import Spaces
from stepwell._schema.table import Schema
from stepwell._shard.instance import Copies
from stepwell._shard.messages import Rules
from stepwell._supervisor.deadlines import Deadlines
from stepwell._supervisor.restarts import RestartPolicy
from stepwell._transport.inline import InlineTransport
from stepwell._transport.process.helper import Helpers
from stepwell._transport.process.transport import ProcessTransport


def checked_factories(env_fns: Iterable[Callable[[], Any]]) -> list[Callable[[], Any]]:
    if not isinstance(env_fns, Iterable):
        raise TypeError("env_fns must be a list of functions, such as [make_env] * 8")
    factories = list(env_fns)
    if not factories:
        raise ValueError("env_fns is empty; a pool needs at least one environment")
    for index, factory in enumerate(factories):
        if not callable(factory):
            raise TypeError(
                f"env_fns[{index}] must be a function that builds an environment, not {factory!r}"
            )
    return factories


def new_crew(factories: list[Callable[[], Any]], options: PoolOptions) -> Crew:
    num_envs = len(factories)
    rules = Rules(
        AutoresetMode(options["autoreset_mode"]),
        RestartPolicy(options["on_failure"], options["max_restarts"]),
        Deadlines(options["step_timeout"], options["reset_timeout"]),
        options["recycle_after"],
        seeds_by_episode=options["seeding"] == "episode",
        prefetch=options["prefetch"],
        vector_rewards=options["vector_rewards"],
        record_episodes=options["record_episodes"],
        discount=options["discount"],
        journal=options["journal"],
        reports_incidents=options["failure_dir"] is not None,
    )
    workers = options["workers"]
    if workers == 0:
        return Crew(InlineTransport(), Layout(num_envs, 1), rules)

    if options["backend"] == "ray":
        remote = _ray_transport(num_envs, options, rules.deadlines.inspection_interval)
        return Crew(remote, Layout(num_envs, remote.workers), rules)

    if isinstance(factories[0], Copies):
        # Its one user never sends work ahead, so a worker would only pass messages on.
        context = options["context"]
        transport = InlineTransport(ProcessTransport(context, 1, 1), Helpers(rules, context))
        return Crew(transport, Layout(num_envs, 1), rules)

    import loky  # Slow to import, and of no use to the workers.

    cores = loky.cpu_count()
    workers = min(cores if workers == "auto" else workers, num_envs)
    return Crew(
        ProcessTransport(options["context"], workers, cores), Layout(num_envs, workers), rules
    )


def _ray_transport(num_envs: int, options: PoolOptions, heartbeat: float) -> Any:
    if importlib.util.find_spec("ray") is None:
        raise ModuleNotFoundError('backend="ray" needs Ray: pip install ray', name="ray")
    from stepwell._transport.ray.transport import RayTransport

    workers = None if options["workers"] == "auto" else options["workers"]
    ray_options = options["ray_options"] or {}
    return RayTransport(ray_options, options["context"], workers, num_envs, heartbeat)


def new_schema(spaces: Spaces, rules: Rules) -> Schema:
    return Schema(
        len(spaces.descriptions),
        *spaces.of_rows,
        with_backup=rules.restart_policy.restarts or rules.journal,
        with_finals=rules.autoreset_mode is AutoresetMode.SAME_STEP,
        with_totals=rules.record_episodes,
        with_journal=rules.journal,
        roster=spaces.descriptions[0].roster,
    )
