"""Rewards are scalars unless vectors are asked for, and keep one shape on every kind of step."""

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from stepwell import Pool
from tests.support.compare import assert_identical
from tests.support.envs import counters, noop, staggered

PAIR = spaces.Box(-99, 99, (2,))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
def test_vector_rewards_keep_their_shape_and_dtype_across_episodes(dtype, mode, transport):
    env_fns = staggered(
        reward_space=spaces.Box(-99, 99, (2,), dtype),
        pay=lambda env: np.array([1, -env.t], dtype),
    )
    with Pool(env_fns, vector_rewards=True, autoreset_mode=mode, **transport) as pool:
        assert_identical(pool.reset().rewards, np.zeros((4, 2), dtype))
        for step in range(8):
            cycle = {AutoresetMode.SAME_STEP: 2, AutoresetMode.NEXT_STEP: 3}.get(mode, 99)
            times = [step % (cycle + index) + 1 for index in range(4)]
            expected = [
                [0, 0] if mode is AutoresetMode.NEXT_STEP and t > 2 + index else [1, -t]
                for index, t in enumerate(times)
            ]
            assert_identical(pool.step(noop()).rewards, np.array(expected, dtype))


def test_any_one_number_is_a_scalar_reward(transport):
    paid = [2, True, np.float32(0.1), np.array(0.3), np.array([0.7]), [4]]
    with Pool(counters(6, pay=lambda env: paid[env.index]), **transport) as pool:
        pool.reset()
        expected = np.array([2, 1, np.float32(0.1), 0.3, 0.7, 4], np.float64)
        assert_identical(pool.step(noop(6)).rewards, expected)


def test_one_element_rewards_from_every_environment_are_scalars(transport):
    with Pool(counters(pay=lambda env: np.array([env.index])), **transport) as pool:
        pool.reset()
        assert_identical(pool.step(noop()).rewards, np.arange(4.0))


def test_a_reward_space_alone_does_not_make_rewards_vectors(transport):
    with Pool(counters(reward_space=PAIR), **transport) as pool:
        pool.reset()
        assert_identical(pool.step(noop()).rewards, np.ones(4))


def test_an_unexpected_vector_reward_names_the_option(transport):
    with Pool(counters(pay=lambda env: np.ones(2)), **transport) as pool:
        pool.reset()
        with pytest.raises(ValueError, match="vector_rewards"):
            pool.step(noop())


@pytest.mark.parametrize("wrong", [1.0, np.ones(1), np.ones(3)], ids=["scalar", "short", "long"])
def test_a_vector_reward_of_the_wrong_shape_names_its_environment(wrong, transport):
    env_fns = counters(reward_space=PAIR, pay=lambda env: wrong if env.index == 2 else np.ones(2))
    with Pool(env_fns, vector_rewards=True, **transport) as pool:
        pool.reset()
        with pytest.raises(ValueError, match="environment 2"):
            pool.step(noop())


def test_vector_rewards_need_a_reward_space(transport):
    with pytest.raises(ValueError, match="reward_space"):
        Pool(counters(), vector_rewards=True, **transport)
