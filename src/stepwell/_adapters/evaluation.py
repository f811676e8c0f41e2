"""Runs a policy for a fixed set of episodes."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np
from gymnasium.vector import AutoresetMode
from numpy.typing import NDArray

from stepwell._adapters.fixed_options import for_trainer
from stepwell._pool.options import PoolOptions
from stepwell._pool.pool import EnvFactory, Pool

Policy = Callable[[Any, NDArray[np.int64], NDArray[np.bool_]], Any]


@dataclass(frozen=True)
class Evaluation:
    """The results of `evaluate`, with a row for each episode, in the order of `seeds`.

    It unpacks as `returns, lengths`.

    Attributes:
        returns: Each episode's total reward. Vector rewards have a column for each objective, and
            multi-agent environments give a dict by agent.
        lengths: Each episode's number of steps.
        discounted_returns: Like `returns`, under the option `discount`.
        seeds: The seed that each episode's `reset` was given, with which to run it again.
    """

    __module__ = "stepwell"

    returns: Any
    lengths: NDArray[np.int64]
    discounted_returns: Any
    seeds: NDArray[np.int64]

    def __iter__(self) -> Iterator[Any]:
        return iter((self.returns, self.lengths))


def evaluate(
    policy: Policy,
    env_fn: EnvFactory,
    episodes: int,
    *,
    num_envs: int = 8,
    seed: int = 0,
    **options: Unpack[PoolOptions],
) -> Evaluation:
    """Run a policy for exactly `episodes` episodes, and return their returns and lengths.

    Each is run to its end, so that short ones are not favoured:

        returns, lengths = stepwell.evaluate(lambda obs, ids, starts: act(obs), make_env, 100)

    Episode `k` is seeded from `(seed, k)`, so a deterministic policy gets the same result for any
    `num_envs`. An episode that a survived failure cuts short is run again.

    Args:
        policy: Called as `policy(obs, env_ids, episode_start)`, with a row for each environment
            that is still running, and returns their actions. A recurrent policy keeps its state
            by `env_ids` and clears it where `episode_start` is true.
        env_fn: Builds one environment.
        episodes: How many to run.
        num_envs: How many to run at once.
        seed: The root of the episodes' seeds.
        **options: Those in `PoolOptions`, apart from `prefetch` and `seeding`.
    """
    for name, value, least in (
        ("episodes", episodes, 1),
        ("num_envs", num_envs, 1),
        ("seed", seed, 0),
    ):
        if not isinstance(value, int | np.integer) or value < least:
            raise ValueError(f"{name} must be a whole number from {least} up, not {value!r}")
    if options.get("prefetch") or options.get("seeding") == "episode":
        raise ValueError("evaluate gives each episode its own seed, so it can't use prefetch")
    fixed = for_trainer(options, "evaluate", AutoresetMode.DISABLED)
    fixed["record_episodes"] = True
    seeds = np.array([_seed_of(seed, episode) for episode in range(episodes)])
    with Pool([env_fn] * min(num_envs, episodes), **fixed) as pool, _progress(episodes) as tick:
        records = _play(pool, policy, seeds, tick)
    returns, lengths, discounted = (
        _stack([each[key] for each in records]) for key in ("r", "l", "dr")
    )
    return Evaluation(returns, lengths, discounted, seeds)


def _seed_of(root: int, episode: int) -> int:
    return int(np.random.SeedSequence(root, spawn_key=(episode,)).generate_state(1)[0])


def _play(pool: Pool, policy: Policy, seeds: NDArray[Any], tick: Callable[[], None]) -> list[Any]:
    """Run an episode for each seed, and return their `"episode"` infos in the same order."""
    records: list[Any] = [None] * len(seeds)
    unplayed = list(reversed(range(len(seeds))))
    episode_of: dict[int, int] = {}
    free = pool.env_ids.tolist()
    while unplayed or episode_of:
        starting = free[: len(unplayed)]
        if starting:
            episode_of.update({env_id: unplayed.pop() for env_id in starting})
            _start(pool, {env_id: seeds[episode_of[env_id]] for env_id in starting})
        env_ids = np.array(sorted(episode_of))
        actions = policy(pool.observe(env_ids), env_ids.copy(), np.isin(env_ids, starting))
        batch = pool.step(actions, env_ids)
        free = []
        for row in np.flatnonzero(batch.ended):
            info, env_id = batch.info_list[row], int(env_ids[row])
            if "env_failure" in info:
                unplayed.append(episode_of.pop(env_id))
                free.insert(0, env_id)  # Its failures in a row are counted, so it must try again.
            else:
                records[episode_of.pop(env_id)] = info["episode"]
                free.append(env_id)
                tick()
    return records


def _start(pool: Pool, seeds: dict[int, int]) -> None:
    """Reset environments with these seeds, again after a failure, which may change the seed."""
    while seeds:
        infos = pool.reset(list(seeds), seed=list(seeds.values())).info_list
        failed = [each for each, info in zip(seeds, infos, strict=True) if "env_failure" in info]
        seeds = {env_id: seeds[env_id] for env_id in failed}


def _stack(values: list[Any]) -> Any:
    """Return an array of values, or one for each agent, with 0 where that agent was absent."""
    if not isinstance(values[0], dict):
        return np.array(values)
    agents = dict.fromkeys(agent for value in values for agent in value)
    return {agent: np.array([value.get(agent, 0.0) for value in values]) for agent in agents}


@contextmanager
def _progress(episodes: int) -> Iterator[Callable[[], None]]:
    """Yield a function to call after each episode, which moves a bar if stderr is a terminal."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda: None
        return
    from rich.console import Console  # Slow to import, and of no use to the workers.
    from rich.progress import MofNCompleteColumn, Progress

    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("Evaluating", total=episodes)
        yield lambda: bar.advance(task)
