"""Which seed and which options each reset gets."""

import numpy as np
import pytest

from stepwell import AsyncVectorEnv, Pool
from tests.support.envs import counters, noop


def report(env):
    return {"seed": env.seeds[-1], "options": env.options[-1]}


def expected_seed(root, index, episode):
    return int(np.random.SeedSequence(root, spawn_key=(index, episode)).generate_state(1)[0])


def seen(batch, key):
    return [info[key] for info in batch.info_list]


@pytest.fixture(params=[0, 2], ids="prefetch:{}".format)
def new_pool(request, transport):
    """Builds pools of four one-step environments, so that every step shows a reset."""
    common = {"seeding": "episode", "autoreset_mode": "SameStep", "prefetch": request.param}
    env_fns = counters(length=1, inform=report)
    return lambda **options: Pool(env_fns, **common, **transport, **options)


def test_episode_seeds_follow_the_documented_formula(new_pool):
    with new_pool() as pool:
        for roots, seed in [([7] * 4, 7), ([5, 6, 2**70, 8], [5, 6, 2**70, 8]), ([7] * 4, 7)]:
            batches = [pool.reset(seed=seed), pool.step(noop()), pool.reset(), pool.step(noop())]
            for episode, batch in enumerate(batches):
                assert seen(batch, "seed") == [
                    expected_seed(roots[i], i, episode) for i in range(4)
                ]


def test_neighbouring_roots_share_no_seed(new_pool):
    with new_pool() as pool:
        runs = [[pool.reset(seed=root), *[pool.step(noop()) for _ in range(9)]] for root in (0, 1)]
    assert len({seed for run in runs for batch in run for seed in seen(batch, "seed")}) == 80


def test_unseeded_runs_differ(new_pool):
    with new_pool() as one, new_pool() as other:
        assert len({*seen(one.reset(), "seed"), *seen(other.reset(), "seed")}) == 8


def test_reset_options_reach_automatic_resets_and_change_from_the_next_episode(new_pool):
    levels = [{"level": index} for index in range(4)]
    with new_pool(reset_options=levels) as pool:
        for batch in (pool.reset(seed=0), pool.step(noop()), pool.step(noop())):
            assert seen(batch, "options") == levels
        pool.set_reset_options({"level": 9}, env_ids=[1])
        pool.set_reset_options(None, env_ids=[2])
        for _ in range(4):
            assert seen(pool.step(noop()), "options") == [levels[0], {"level": 9}, None, levels[3]]


def test_options_given_to_a_reset_hold_for_that_one_alone(new_pool):
    with new_pool(reset_options={"level": 1}) as pool:
        pool.reset()
        assert seen(pool.reset(options={"level": 2}), "options") == [{"level": 2}] * 4
        assert seen(pool.step(noop()), "options") == [{"level": 1}] * 4


def test_an_environment_cannot_use_up_its_reset_options(transport):
    options = {"level": 1}
    env_fns = counters(length=1, on_reset=lambda env: env.options[-1].pop("level"))
    with Pool(env_fns, reset_options=options, autoreset_mode="SameStep", **transport) as pool:
        pool.reset()
        assert pool.step(noop()).valid.all()
    assert options == {"level": 1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prefetch": 1, "seeding": "index"}, 'prefetch needs seeding="episode"'),
        ({"reset_options": [{}]}, "reset_options has 1 entries for 4"),
        ({"reset_options": "hard"}, "reset_options must be a dict"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Pool(counters(), **options)


def test_a_masked_reset_gets_the_reset_options():
    with AsyncVectorEnv(counters(2), reset_options={"level": 7}, workers=0) as envs:
        envs.reset()
        envs.reset(options={"reset_mask": np.array([True, False])})
        assert envs.get_attr("options")[0] == [{"level": 7}] * 2
