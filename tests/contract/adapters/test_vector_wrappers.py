"""Wrappers written for the originals give the same results on top of Stepwell."""

import copy
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import vector

import stepwell
from tests.support.envs import staggered
from tests.support.reference import Reset, Step, assert_same_run

CALLS = [Reset(seed=0), *[Step()] * 12, Reset(), *[Step()] * 3]


class WithoutDurations(VectorWrapper):
    """Drops the one statistic that comes from a clock."""

    def step(self, actions):
        *result, infos = self.env.step(actions)
        infos = copy.deepcopy(infos)  # MO-Gymnasium's wrapper clears its mask at the next reset.
        if "episode" in infos:
            del infos["episode"]["t"]
        return *result, infos


WRAPPERS = {
    "RecordEpisodeStatistics": lambda envs: WithoutDurations(vector.RecordEpisodeStatistics(envs)),
    "DictInfoToList": vector.DictInfoToList,
    "NormalizeObservation": vector.NormalizeObservation,
    "NormalizeReward": vector.NormalizeReward,
    "FlattenObservation": vector.FlattenObservation,
    "RescaleObservation": partial(vector.RescaleObservation, min_obs=-1, max_obs=1),
    "ClipAction": vector.ClipAction,
    "RescaleAction": partial(vector.RescaleAction, min_action=0, max_action=5),
    "ClipReward": partial(vector.ClipReward, min_reward=0.0, max_reward=0.5),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_gymnasium_wrapper_cannot_tell_the_difference(name, transport):
    env_fns = staggered(
        observation_space=gym.spaces.Box(0, 99, (3,)),
        action_space=gym.spaces.Box(-1, 1, (2,)),
        pay=lambda env: float(env.actions[-1].sum()),
        inform=lambda env: {"t": env.t} if env.index % 2 else {},
    )
    with (
        stepwell.AsyncVectorEnv(env_fns, **transport) as engine,
        closing(SyncVectorEnv(env_fns)) as reference,
    ):
        assert assert_same_run(WRAPPERS[name](engine), WRAPPERS[name](reference), CALLS) > 0


def test_closing_a_wrapper_closes_the_pool(transport):
    envs = stepwell.AsyncVectorEnv(staggered(), **transport)
    vector.RecordEpisodeStatistics(envs).close()
    with pytest.raises(gym.error.ClosedEnvironmentError):
        envs.pool.reset()


@pytest.mark.needs(package="mo_gymnasium")
def test_multi_objective_statistics_equal_those_over_the_original(mode, transport):
    import mo_gymnasium.wrappers.vector as mo_vector

    env_fns = staggered(
        reward_space=gym.spaces.Box(-9, 9, (2,)),
        pay=lambda env: np.array([1, -env.t], np.float32),
    )

    def recorded(envs):
        return WithoutDurations(mo_vector.MORecordEpisodeStatistics(envs, gamma=0.9))

    original = partial(mo_vector.MOAsyncVectorEnv, shared_memory=False, context="fork")
    with (
        closing(original(env_fns, autoreset_mode=mode)) as reference,
        stepwell.MOAsyncVectorEnv(env_fns, autoreset_mode=mode, **transport) as engine,
    ):
        assert assert_same_run(recorded(engine), recorded(reference), CALLS) > 0
