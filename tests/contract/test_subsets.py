"""A pool works on any of its environments, in the order asked for, and leaves the rest alone."""

import numpy as np
import pytest
from gymnasium import spaces

from stepwell import Pool
from tests.support.envs import INDEX, Words, counters, noop, staggered


@pytest.mark.parametrize("env_ids", [[2], [3, 0], [1, 3, 0, 2], np.array([2, 1])], ids=str)
def test_rows_and_actions_follow_the_order_of_the_ids(env_ids, transport):
    env_fns = counters(pay=lambda env: env.actions[-1], inform=lambda env: {"index": env.index})
    order = list(env_ids)
    with Pool(env_fns, **transport) as pool:
        pool.reset()
        batch = pool.step(np.arange(len(order)), env_ids)
        assert pool.get_attr("t") == tuple(int(index in order) for index in range(4))
    assert list(batch.env_ids) == batch.obs[:, INDEX].tolist() == order
    assert batch.rewards.tolist() == list(range(len(order)))
    assert batch.infos["index"].tolist() == [info["index"] for info in batch.info_list] == order


def test_nested_and_variable_size_values_follow_the_order_of_the_ids(transport):
    space = spaces.Dict(number=spaces.Discrete(9), word=Words())
    env_fns = counters(
        observation_space=space,
        action_space=space,
        observe=lambda env: env.actions[-1] if env.t else {"number": 0, "word": ""},
    )
    with Pool(env_fns, **transport) as pool:
        pool.reset()
        obs = pool.step({"number": np.array([3, 0]), "word": ("three", "zero")}, [3, 0]).obs
        assert pool.get_attr("actions", env_ids=[3]) == ([{"number": 3, "word": "three"}],)
    assert (obs["number"].tolist(), obs["word"]) == ([3, 0], ("three", "zero"))


def test_endings_follow_the_order_of_the_ids(transport):
    with Pool(staggered(), autoreset_mode="SameStep", **transport) as pool:
        pool.reset()
        pool.step(noop())
        batch = pool.step(noop(3), [3, 1, 0])
    assert batch.terminated.tolist() == batch.infos["_final_obs"].tolist() == [False, False, True]
    assert batch.infos["final_obs"][2].tolist() == [0, 0, 2]


def test_an_int_seed_is_offset_by_the_environment_index(transport):
    with Pool(counters(), **transport) as pool:
        pool.reset([3, 1], seed=100)
        assert pool.get_attr("seeds") == ([], [101], [], [103])


def test_a_seed_list_has_an_entry_for_each_id(transport):
    with Pool(counters(), **transport) as pool:
        pool.reset([3, 1, 0], seed=[7, None, 9])
        assert pool.get_attr("seeds") == ([9], [None], [], [7])


def test_environments_can_start_before_the_others_are_reset(transport):
    with Pool(counters(), **transport) as pool:
        pool.reset([1, 2])
        assert pool.step(noop(2), [2, 1]).obs.tolist() == [[2, 0, 1], [1, 0, 1]]


def test_a_pool_describes_its_environments(transport):
    with Pool(counters(5), **transport) as pool:
        assert pool.num_envs == len(pool.worker_of) == 5
        assert list(pool.env_ids) == [0, 1, 2, 3, 4]
        assert pool.single_observation_space == spaces.Box(-np.inf, np.inf, (3,))
        assert pool.single_action_space == spaces.Discrete(5)
