"""Multi-agent stepping, beside SuperSuit."""

from dataclasses import replace
from functools import partial

import claims
import numpy as np
from bare_lock_step import BARE_LOCK_STEP
from timing import workload_of

import stepwell
from stepwell import usable_cores
from stepwell._tools.bench.measure import Schedule, measure
from stepwell._tools.bench.peers import peers
from stepwell._tools.contenders import Contender, stepwell_contender
from stepwell._tools.paired import paired_ratio
from stepwell._tools.stepper import Stepper


def spread(args):
    workload = workload_of("mpe2.simple_spread_v4:parallel_env", 16)
    contenders = [stepwell_contender(), BARE_LOCK_STEP, *peers(workload)]
    report = measure(workload, contenders, Schedule(args.rounds))
    over_bare = paired_ratio(report.results[0].rates, report.results[1].rates)
    shares = [
        f"{r.name} {r.share:.2f}" if r.share else f"{r.name}: {r.note}" for r in report.results
    ]
    return (
        f"Shares of the limit of {report.limit.rate.median:,.0f} steps/s on simple_spread x16: "
        f"{'; '.join(shares)}. Stepwell over bare: {over_bare:.2f}. "
        "Floor: a share of 0.78 on Zen 4, and elsewhere 0.92 of bare. Goal: 0.95."
    )


def connect_four(args):
    """Every contender takes the legal move that has the highest of some random numbers."""
    from pettingzoo.classic import connect_four_v3

    count, cores = 64, usable_cores()
    workload = replace(workload_of("CartPole-v1", count), make_env=connect_four_v3.env)
    loops = [partial(games_in_a_loop, count=count // cores)] * cores
    contenders = [
        Contender("Stepwell", [games_in_a_pool]),
        Contender("one loop", [partial(games_in_a_loop, count=count)]),
    ]
    bare = Contender("Limit", loops, required=True)
    report = measure(workload, contenders, Schedule(args.rounds), bare=bare)
    shares = "; ".join(f"{it.name} {it.share:.2f}" for it in report.results)
    return f"Shares of the limit of {report.limit.rate.median:,.0f} moves/s on 64 games: {shares}"


def preferences(count):
    return list(np.random.default_rng(0).uniform(1, 2, (97, count, 7)))


def games_in_a_loop(workload, count):
    """PettingZoo's own loop, taking one move in each game in turn."""

    def moves(env):
        while True:
            env.reset()
            for _ in env.agent_iter():
                obs, _, terminated, truncated, _ = env.last()
                env.step(
                    None if terminated or truncated else (obs["action_mask"] * (yield)).argmax()
                )

    def step(numbers):
        for game, own in zip(games, numbers, strict=True):
            game.send(own)

    games = [moves(workload.make_env()) for _ in range(count)]
    for game in games:
        next(game)
    return Stepper(step, games.clear, preferences(count), count)


def games_in_a_pool(workload):
    def step(numbers):
        nonlocal obs
        moves = {player: (own["action_mask"] * numbers).argmax(1) for player, own in obs.items()}
        obs, *_ = envs.step(moves)

    env_fns = [workload.make_env] * workload.num_envs
    envs = stepwell.MultiAgentVectorEnv(env_fns, autoreset_mode="SameStep")
    obs, _ = envs.reset()
    return Stepper(step, envs.close, preferences(envs.num_envs), envs.num_envs)


if __name__ == "__main__":
    claims.run(__doc__, spread, connect_four, rounds=81)
