"""Real environments give the reference's numbers, bit for bit."""

from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import stepwell
from tests.support.healthy import assert_packed_and_silent
from tests.support.reference import Reset, Step, assert_matches_sync, assert_same_run, tour
from tests.support.skipping import needing

NUM_ENVS = 3
TAXI = next(name for name in gym.registry if name.startswith("Taxi-"))

# id: (the package it needs, steps to an episode at most)
ENVIRONMENTS = {
    "CartPole-v1": ("gymnasium", 20),
    "Pendulum-v1": ("gymnasium", 6),
    "Blackjack-v1": ("gymnasium", 6),
    TAXI: ("gymnasium", 6),
    "Hopper-v5": ("mujoco", 20),
    "ALE/Pong-v5": ("ale_py", 6),
    "MiniGrid-DoorKey-5x5-v0": ("minigrid", 6),
}
IDS = [name if it[0] == "gymnasium" else needing(it[0], name) for name, it in ENVIRONMENTS.items()]


def factories(env_id, package, limit):
    return [partial(gym.make, f"{package}:{env_id}", max_episode_steps=limit)] * NUM_ENVS


@pytest.mark.parametrize("env_id", IDS)
def test_a_seeded_run_equals_the_reference(env_id, mode, transport):
    package, limit = ENVIRONMENTS[env_id]
    calls = tour(NUM_ENVS, steps=2 * limit + 3)
    endings = assert_matches_sync(factories(env_id, package, limit), calls, mode, transport)
    assert endings >= 2 * NUM_ENVS


@pytest.mark.needs(package="mujoco")
def test_float64_actions_move_a_float32_robot_as_in_the_reference(transport):
    env_fns = factories("HalfCheetah-v5", "mujoco", 5)
    assert_matches_sync(env_fns, tour(NUM_ENVS, dtype=np.float64), "NextStep", transport)


def test_frozen_lake_keeps_the_probabilities_that_the_reference_rounds_to_zero(transport):
    # It reports `prob` as the int 1 on a reset and as a float on a step.
    env_fns = [partial(gym.make, "FrozenLake-v1", max_episode_steps=limit) for limit in (1, 9)]
    with stepwell.Pool(env_fns, **transport) as pool:
        pool.reset(seed=0)
        pool.step([0, 0])
        assert pool.step([0, 0]).infos["prob"].tolist() == pytest.approx([1, 1 / 3])


@pytest.mark.parametrize("env_id", ["deep-sea-treasure-v0", needing("mujoco", "mo-hopper-v5")])
@pytest.mark.needs(package="mo_gymnasium")
def test_vector_rewards_equal_those_of_mo_gymnasium(env_id, mode, transport):
    import mo_gymnasium as mo_gym

    env_fns = [partial(mo_gym.make, env_id, max_episode_steps=8)] * NUM_ENVS
    # Shared memory would leave multiprocessing's heap mapped for good, which counts as a leak.
    original = partial(mo_gym.wrappers.vector.MOAsyncVectorEnv, shared_memory=False, context="fork")
    with (
        closing(original(env_fns, autoreset_mode=mode)) as reference,
        stepwell.MOAsyncVectorEnv(env_fns, autoreset_mode=mode, **transport) as engine,
    ):
        assert engine.reward_space == reference.reward_space
        assert assert_same_run(engine, reference, tour(NUM_ENVS, steps=20)) >= 2 * NUM_ENVS


def test_a_long_run_does_not_drift_from_the_reference(mode, transport):
    env_fns = [partial(gym.make, "CartPole-v1")] * 9
    calls = [Reset(seed=1), *[Step()] * 600]
    assert assert_matches_sync(env_fns, calls, mode, transport) > 100


@pytest.mark.parametrize("env_id", IDS)
def test_a_healthy_run_stays_packed_and_silent(env_id, caplog):
    assert_packed_and_silent(factories(env_id, *ENVIRONMENTS[env_id])[0], caplog)


@pytest.mark.parametrize("env_id", ["deep-sea-treasure-v0", needing("mujoco", "mo-hopper-v5")])
@pytest.mark.needs(package="mo_gymnasium")
def test_a_healthy_multi_objective_run_stays_packed_and_silent(env_id, caplog):
    import mo_gymnasium as mo_gym

    make = partial(mo_gym.make, env_id)
    assert_packed_and_silent(make, caplog, vector_rewards=True)


@pytest.mark.needs(package="mpe2")
def test_a_healthy_multi_agent_run_stays_packed_and_silent(caplog):
    from mpe2.simple_spread_v4 import parallel_env

    assert_packed_and_silent(parallel_env, caplog)
