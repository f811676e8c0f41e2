"""Defines `evaluate`, which checks its arguments and runs the episodes that have no result yet."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any, Literal, Unpack

import numpy as np
from gymnasium.vector import AutoresetMode

from stepwell import Pool, PoolOptions
from stepwell._adapters.evaluation.episodes import Episode, Evaluation, Outcome, evaluation_of
from stepwell._adapters.evaluation.identity import identity
from stepwell._adapters.evaluation.progress import progress
from stepwell._adapters.evaluation.results_file import ResultsFile
from stepwell._adapters.evaluation.run import Method, Policy, Run
from stepwell._adapters.evaluation.schedule import Schedule
from stepwell._adapters.evaluation.whole_games import WholeGamesFactory
from stepwell._adapters.fixed_options import for_trainer
from stepwell._adapters.logs import log
from stepwell._util.arguments import one_of, whole_number
from stepwell.adapting import EnvFactory, resolve


def evaluate(
    policy: Policy,
    env_fn: EnvFactory,
    episodes: int | Iterable[Episode],
    *,
    num_envs: int = 8,
    seed: int = 0,
    chunked: bool = False,
    policy_in: Literal["workers", "caller"] = "caller",
    lock_step: bool | None = None,
    results: str | os.PathLike[str] | None = None,
    results_id: str | None = None,
    **options: Unpack[PoolOptions],
) -> Evaluation:
    """Run a policy for a fixed set of episodes, each once and to its end.

        episodes = [stepwell.Episode(seed, {"task": task}) for task in tasks for seed in range(50)]
        print(stepwell.evaluate(lambda obs, ids, starts: act(obs), make_env, episodes))

    A deterministic policy gets the results of a plain loop, for any `num_envs`. A failure is
    raised. With `on_failure="restart"`, the episodes that it cuts short are run again, and one that
    fails more than `max_restarts` times is reported in `Evaluation.errors`.

    Args:
        policy: Called as `policy(obs, env_ids, episode_start)`, with a row for each environment
            that is ready, and returns their actions. A recurrent policy keeps its state by
            `env_ids` and clears it where `episode_start` is true.
        env_fn: Builds one environment. If it has a `Monitor` or `RecordEpisodeStatistics`, the
            episodes, returns and lengths are that wrapper's, whatever those above it change.
        episodes: The episodes, or how many to run. Number `k` is then seeded from `(seed, k)`.
        num_envs: How many to run at once.
        seed: The root of the episodes' seeds, if `episodes` is a number.
        chunked: Whether the policy returns `[rows, steps, ...]`. Each environment then takes its
            steps in one request, and stops at the end of its episode.
        policy_in: `"workers"` gives each worker a copy of the policy for the whole evaluation.
        lock_step: Whether every call of the policy has all running environments. The calls then
            depend on no timing, so a policy with a seeded generator repeats. By default it is true
            with the policy in the caller. False is faster where steps differ in how long they take.
        results: A file to which each finished episode is appended, as a line of JSON. Those that
            it has already are not run again. A file of another evaluation is an error.
        results_id: Stands in that file for the policy, the environment and the options. By default
            it is a digest of their code and of the values that they refer to.
        **options: Those in `PoolOptions`, apart from `prefetch` and `seeding`.
    """
    if not callable(policy):
        raise TypeError(f"policy must be a function of (obs, env_ids, episode_start): {policy!r}")
    if not callable(env_fn):
        advice = f", as lambda: gymnasium.make({env_fn!r}) does" * isinstance(env_fn, str)
        raise TypeError(f"env_fn must build an environment{advice}, and not be {env_fn!r}")
    listed = _listed(episodes, whole_number(seed, "seed", 0))
    if not (results_id is None or (isinstance(results_id, str) and results is not None)):
        raise ValueError(f"results_id must be text, and needs a path as `results`: {results_id!r}")
    num_envs = whole_number(num_envs, "num_envs")
    one_of(policy_in, "policy_in", "workers", "caller")
    in_workers = policy_in == "workers"
    lock_step = not in_workers if lock_step is None else lock_step
    fixed = _pool_options(options, chunked or in_workers)
    method = Method(policy, chunked, in_workers, lock_step)

    with ExitStack() as stack:
        file, outcomes = None, {}
        if results is not None:
            if results_id is None:
                task = env_fn, [it.options for it in listed], fixed["reset_options"]
                results_id = stack.enter_context(identity((policy, bool(chunked), task)))
            file = ResultsFile(results, listed, fixed["discount"], results_id)
            outcomes = file.outcomes
        unplayed = [index for index in range(len(listed)) if index not in outcomes]
        if unplayed:
            pool = stack.enter_context(
                Pool([WholeGamesFactory(env_fn)] * min(num_envs, len(unplayed)), **fixed)
            )
            advance = stack.enter_context(progress(len(listed), outcomes))

            def keep(index: int, outcome: Outcome) -> None:
                outcomes[index] = file.append(index, outcome) if file else outcome
                advance(outcome)

            Run(pool, method, listed, Schedule(unplayed, fixed["max_restarts"]), keep).run()
    in_order = [outcomes[index] for index in range(len(listed))]
    evaluation = evaluation_of(listed, in_order, len(listed) - len(unplayed))
    if failed := len(evaluation.errors):
        message = "%d of %d episodes could not be finished, and count as no success; see `errors`."
        log.warning(message, failed, len(listed))
    return evaluation


def _listed(episodes: Any, root: int) -> list[Episode]:
    if not isinstance(episodes, Iterable):
        indices = range(whole_number(episodes, "episodes"))
        words = [np.random.SeedSequence(root, spawn_key=(it,)).generate_state(1) for it in indices]
        return [Episode(int(word[0])) for word in words]
    listed = []
    for index, episode in enumerate(episodes):
        if not isinstance(episode, Episode):
            raise ValueError(f"episodes[{index}] must be a stepwell.Episode(seed), not {episode!r}")
        own = episode.options  # A generator may fill the same dict for the next episode.
        listed.append(Episode(episode.seed, own.copy() if isinstance(own, dict) else own))
    if not listed:
        raise ValueError("episodes is empty")
    if root:
        raise ValueError("seed is for a number of episodes; those in a list have their own")
    return listed


def _pool_options(given: PoolOptions, plays_in_workers: bool) -> dict[str, Any]:
    if given.get("prefetch") or given.get("seeding") == "episode":
        raise ValueError(
            "evaluate gives each episode its own seed, so it can't use prefetch or "
            'seeding="episode"'
        )
    fixed = {**given, "record_episodes": True}
    options: dict[str, Any] = {**resolve(for_trainer(fixed, "evaluate", AutoresetMode.DISABLED))}
    if plays_in_workers and options["on_failure"] == "replay":
        # The pool's journal lacks such steps. Running the episode again costs no more.
        options |= {"on_failure": "restart", "journal": False}
    return options
