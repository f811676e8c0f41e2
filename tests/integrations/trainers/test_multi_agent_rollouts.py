"""Rollouts of PettingZoo's environments equal their steps, by agent."""

import warnings

import numpy as np
import pytest

pytest.importorskip("pettingzoo")

with warnings.catch_warnings(action="ignore"):  # It imports environments in a deprecated way.
    from pettingzoo.test.example_envs import generated_agents_parallel_v0

from stepwell import Pool
from tests.support.compare import assert_identical
from tests.support.envs import when
from tests.support.faults import kill, once
from tests.support.relay import relays

automatic = pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
RESULTS = "rewards", "terminated", "truncated", "valid"


def by_time(obs, env_ids, episode_start):
    times = obs["a"][:, 0].astype(int) + env_ids
    return {"a": times % 3, "b": np.stack([np.sin(times)] * 2, 1), "c": (times + 1) % 3}


def row(nested, t):
    return {key: row(it, t) for key, it in nested.items()} if type(nested) is dict else nested[t]


def assert_same_steps(rollout, batches):
    for t, batch in enumerate(batches):
        for name in RESULTS:
            own = {agent: getattr(rollout, name)[agent][t] for agent in getattr(batch, name)}
            assert_identical(own, getattr(batch, name), f"{name} of step {t}")
        assert_identical(rollout.ended[t], batch.ended)
        assert_identical(list(rollout[t].by_env()), list(batch.by_env()))


@automatic
@pytest.mark.parametrize("objectives", [None, {"a": 2, "b": 1, "c": 3}], ids=["scalar", "vector"])
def test_agents_that_come_and_go(transport, mode, objectives, tmp_path):
    options = {"autoreset_mode": mode, "vector_rewards": bool(objectives)}
    dies = when(once(tmp_path / "done", kill), index=1, t=4 if transport["workers"] else -1)
    with (
        Pool(
            relays(objectives=objectives, on_step=dies),
            **options | transport,
            on_failure="replay",
        ) as pool,
        Pool(relays(objectives=objectives), **options, workers=0) as plain,
    ):
        pool.reset(seed=0)
        obs, batches = plain.reset(seed=0).obs, []
        rollout = pool.collect(by_time, 17)
        for t in range(17):
            actions = by_time(obs, plain.env_ids, None)
            assert_identical(row(rollout.obs, t), obs)
            assert_identical(row(rollout.actions, t), actions)
            batches.append(plain.step(actions))
            obs = batches[-1].obs
        assert_identical(rollout.last_obs, obs)
        assert_same_steps(rollout, batches)
        again = [plain.step(row(rollout.actions, t)) for t in range(17)]
        assert_same_steps(pool.step_many(rollout.actions), again)


def test_a_missing_action_is_named(transport):
    def without_c(obs, env_ids, episode_start):
        return {agent: it for agent, it in by_time(obs, env_ids, None).items() if agent != "c"}

    with Pool(relays(), **transport) as pool:
        obs = pool.reset().obs
        with pytest.raises(ValueError, match="needs an action for 'c'"):
            pool.step_many([without_c(obs, pool.env_ids, None)])
        with pytest.raises(ValueError, match="needs an action for 'c'") as caught:
            pool.collect(without_c, 9)
        assert set(caught.value.steps_taken.values()) == {3}


@automatic
def test_agents_that_are_made_up_on_the_way(mode, transport):
    def everyone_idles(obs, env_ids, episode_start):
        return {agent: np.zeros(len(env_ids), int) for agent in obs}

    env_fns = [generated_agents_parallel_v0.parallel_env] * 2
    with (
        Pool(env_fns, autoreset_mode=mode, **transport) as pool,
        Pool(env_fns, autoreset_mode=mode, workers=0) as plain,
    ):
        pool.reset(seed=1)
        batches = [plain.reset(seed=1)]
        rollout = pool.collect(everyone_idles, 30)
        for _ in range(30):
            batches.append(plain.step(everyone_idles(batches[-1].obs, plain.env_ids, None)))
    assert_same_steps(rollout, batches[1:])
    assert rollout.obs.keys() > batches[0].obs.keys()
    assert {it.shape for it in rollout.actions.values()} == {(30, 2)}
    for t, batch in enumerate(batches[:-1]):
        for agent, observed in batch.observed.items():
            # By row, since an agent whose shape varies has an array of objects.
            assert_identical([*rollout.obs[agent][t][observed]], [*batch.obs[agent][observed]])
