"""Actions and observations that Gymnasium's classes take give the same results here."""

from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from hypothesis import given
from hypothesis import strategies as st

import stepwell
from tests.contract.adapters.forms import BOX, EMPTY, LEAF_FORMS, reformed
from tests.contract.adapters.peers import forked
from tests.support.compare import assert_identical
from tests.support.envs import counters, noop, sample_observation, staggered
from tests.support.reference import assert_matches_sync, assert_same_run, tour
from tests.support.strategies import any_space


def assert_actions_arrive_alike(space, count, options):
    env_fns = counters(count, length=99, action_space=space)
    with (
        stepwell.AsyncVectorEnv(env_fns, **options) as ours,
        closing(SyncVectorEnv(env_fns)) as peer,
    ):
        peer.action_space.seed(0)
        batches = [reformed(space, peer.action_space.sample(), form) for form in LEAF_FORMS]
        for envs in (ours, peer):
            envs.reset()
            for actions in batches:
                envs.step(actions)
        assert_identical(ours.get_attr("actions"), peer.get_attr("actions"))


@given(any_space, st.integers(1, 3))
def test_every_form_of_action_arrives_as_it_does_in_gymnasium(space, count):
    assert_actions_arrive_alike(space, count, {"workers": 0})


@pytest.mark.parametrize(
    "space",
    [spaces.Discrete(5), spaces.Box(0, 1, (1,)), spaces.Dict(a=EMPTY, b=BOX), EMPTY],
    ids=["Discrete", "Box of one", "empty Box in a Dict", "empty Box"],
)
def test_short_and_empty_axes_of_actions_reach_workers(space, transport):
    assert_actions_arrive_alike(space, 3, transport)


def test_actions_with_a_short_axis_are_replayed_as_they_were_given(tmp_path):
    env_fns = counters(length=9, observe=lambda env: np.full(3, np.ndim(env.actions[-1:])))
    with stepwell.Pool(env_fns, workers=0, journal=True) as pool:
        pool.reset(seed=0)
        pool.step(np.arange(4)[:, None])
        pool.save(tmp_path / "run")
        pool.restore(tmp_path / "run")
        assert_identical(pool.get_attr("actions"), tuple([np.array([i])] for i in range(4)))


@pytest.mark.needs(package="torch")
def test_a_tensor_that_numpy_cannot_read_arrives_as_rows():
    import torch

    actions = torch.ones(4, 2, requires_grad=True) * torch.arange(4)[:, None]
    with stepwell.AsyncVectorEnv(counters(action_space=BOX), workers=0) as envs:
        envs.reset()
        envs.step(actions)
        assert [kept[0].tolist() for kept in envs.get_attr("actions")] == actions.tolist()


@pytest.mark.may_hold
@pytest.mark.parametrize(
    ("space", "shape"),
    [
        (BOX, (1, 2)),
        (BOX, (2, 1)),
        (spaces.Box(0, 9, (1,)), ()),
        (spaces.Box(0, 9, (2, 3, 1)), (2, 3)),
        (spaces.Box(0, 9, (2, 3)), (6,)),
        (spaces.Discrete(9), (1,)),
    ],
    ids=str,
)
@pytest.mark.parametrize("nested", [False, True], ids=["flat", "in a Dict"])
def test_an_observation_takes_the_shape_of_its_space(space, shape, nested):
    def observe(env):
        value = env.np_random.integers(9, size=shape).astype(space.dtype)
        return {"a": value} if nested else value

    env_fns = staggered(
        2, observation_space=spaces.Dict(a=space) if nested else space, observe=observe
    )
    with (
        stepwell.AsyncVectorEnv(env_fns, autoreset_mode="SameStep", workers=0) as ours,
        forked(gym.vector.AsyncVectorEnv, env_fns, autoreset_mode="SameStep") as peer,
    ):
        assert assert_same_run(ours, peer, tour(2, steps=3)) > 0


def test_an_observation_with_its_axes_in_another_order_is_refused():
    env_fns = counters(
        observation_space=spaces.Box(0, 9, (3, 4, 4)), observe=lambda env: np.zeros((4, 4, 3))
    )
    with (
        stepwell.AsyncVectorEnv(env_fns, workers=0) as envs,
        pytest.raises(ValueError, match=r"environment \d.*shape \(4, 4, 3\)"),
    ):
        envs.reset()


@pytest.mark.parametrize(
    "space",
    [spaces.Dict(a=EMPTY, b=BOX), spaces.Dict(a=BOX, b=spaces.Box(0, 1, (2, 0))), EMPTY],
    ids=["first in a Dict", "last in a Dict", "alone"],
)
@pytest.mark.parametrize("on_failure", ["raise", "replay"])
def test_a_box_of_size_zero_can_be_observed(space, on_failure, mode, transport):
    env_fns = staggered(observation_space=space, action_space=space, observe=sample_observation)
    assert_matches_sync(env_fns, tour(4, 3), mode, {"on_failure": on_failure, **transport})


def test_flags_and_rewards_of_one_element_count_as_scalars():
    class Boxed(gym.Wrapper):
        def step(self, action):
            obs, *numbers, info = self.env.step(action)
            return obs, *[np.array([number]) for number in numbers], info

    env_fns = [lambda env_fn=env_fn: Boxed(env_fn()) for env_fn in counters(2, length=1)]
    with stepwell.AsyncVectorEnv(env_fns, workers=0) as envs:
        envs.reset()
        results = [column.tolist() for column in envs.step(noop(2))[1:4]]
    assert results == [[1, 1], [True, True], [False, False]]
