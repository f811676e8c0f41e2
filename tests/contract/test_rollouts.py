"""A rollout equals as many calls of `step`, and the pool goes on from there."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import iterate

from stepwell import Pool
from tests.support.compare import assert_identical
from tests.support.envs import T, Words, counters, noop, sample_observation, staggered, wait_for
from tests.support.rollouts import (
    AUTOMATIC,
    ByHand,
    assert_same_batches,
    assert_same_rollout,
    noise,
    recurrent,
)
from tests.support.runs import SENSITIVE

automatic = pytest.mark.parametrize("mode", AUTOMATIC, ids=lambda mode: mode.value)
routes = pytest.mark.parametrize("policy_in", ["workers", "caller"])


def idle(obs, env_ids, episode_start):
    return noop(len(env_ids))


@automatic
@routes
def test_rollouts_and_steps_take_turns_on_any_subset(transport, mode, policy_in):
    env_fns = staggered(5, **SENSITIVE)
    with (
        Pool(env_fns, autoreset_mode=mode, **transport) as pool,
        Pool(env_fns, autoreset_mode=mode, workers=0) as plain,
    ):
        pool.reset(seed=0)
        theirs = ByHand(plain)
        for number, env_ids in enumerate([None, [4, 0, 3], [1], None, [2, 1, 0, 4, 3]]):
            ids = env_ids or slice(None)
            inputs = noise(1 + 3 * number, len(env_ids or env_fns), number)
            rollout = pool.collect(
                recurrent,
                len(inputs),
                env_ids=env_ids,
                inputs=inputs,
                state=theirs.state[ids],
                policy_in=policy_in,
            )
            assert_same_rollout(rollout, theirs.collect(inputs, env_ids))
            assert_identical(rollout.last_obs, theirs.obs[ids])
            assert_identical(pool.observe(), theirs.obs)
            (step,), _ = theirs.collect(noise(1, 5))
            assert_identical(pool.step(step[2]).obs, theirs.obs)


@automatic
@pytest.mark.parametrize(("groups", "sizes"), [(1, {5}), (2, {2, 3}), (9, {1, 2})])
@pytest.mark.parametrize("name", ["image", "text"])
def test_workers_in_groups_share_a_call_of_the_policy(mode, groups, sizes, name):
    space, env_ids = SPACES[name], [5, 0, 3, 1, 2]
    hooks = {"observe": sample_observation, "inform": odd_info}
    env_fns, seen = staggered(6, observation_space=space, action_space=space, **hooks), set()

    def echo(obs, env_ids, episode_start):
        seen.add(len(env_ids))
        return obs

    with (
        Pool(env_fns, autoreset_mode=mode, workers=4) as pool,
        Pool(env_fns, autoreset_mode=mode, workers=0) as plain,
    ):
        pool.reset(seed=0)
        plain.reset(seed=0)
        rollout = pool.collect(echo, 9, env_ids=env_ids, policy_in="caller", groups=groups)
        batches = [plain.step(plain.observe(env_ids), env_ids) for _ in range(9)]
        assert_same_batches(rollout, batches)
        assert_identical(pool.get_attr("actions"), plain.get_attr("actions"))
        assert seen == sizes
        for wrong in {"groups": 0, "policy_in": "caller"}, {"groups": 2}:
            with pytest.raises(ValueError, match="groups"):
                pool.collect(echo, 1, **wrong)


OPTIONS = {
    "statistics": {"record_episodes": True, "discount": 0.9},
    "journal": {"on_failure": "replay"},
    "prefetch": {"prefetch": 1},
    "recycling": {"recycle_after": 2, "seeding": "episode"},
    "views": {"copy": False},
}


@automatic
@pytest.mark.parametrize("name", OPTIONS)
def test_no_option_makes_a_difference(transport, mode, name):
    env_fns, options = staggered(4, **SENSITIVE), {"autoreset_mode": mode, **OPTIONS[name]}
    inputs, state = noise(12, 4), np.zeros(4, int)
    with Pool(env_fns, **options, **transport) as pool:
        pool.reset(seed=0)
        rollout = pool.collect(recurrent, 12, inputs=inputs, state=state)
        pool.collect(idle, 5)
    with Pool(env_fns, **options | {"copy": True}, workers=0) as plain:
        assert_same_rollout(rollout, ByHand(plain).collect(inputs))


def odd_info(env):
    return {"t": env.t, "path": [env.t] * env.t} if env.index % 2 else {"speed": env.t / 2}


SPACES = {
    "image": spaces.Box(0, 255, (96, 96, 3), np.uint8),  # Each step fills a segment.
    "number": spaces.Discrete(9),
    "nested": spaces.Dict(a=spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (2, 2))])),
    "text": spaces.Dict(mission=spaces.Text(9), place=spaces.MultiDiscrete([4, 4])),
    "custom": Words(),
}


def at(nested, *index):
    if isinstance(nested, dict):
        return {key: at(item, *index) for key, item in nested.items()}
    return tuple(at(item, *index) for item in nested) if type(nested) is tuple else nested[index]


@automatic
@pytest.mark.parametrize("name", SPACES)
def test_given_actions_in_any_space_with_vector_rewards(transport, mode, name):
    space = SPACES[name]
    env_fns = staggered(
        4,
        observation_space=space,
        action_space=space,
        reward_space=spaces.Box(0, 9, (2,)),
        observe=sample_observation,
        pay=lambda env: np.array([env.t, env.index], np.float32),
        inform=odd_info,
        truncate=True,
    )
    options = {"autoreset_mode": mode, "vector_rewards": True}
    with (
        Pool(env_fns, **options, **transport) as pool,
        Pool(env_fns, **options, workers=0) as plain,
    ):
        pool.reset(seed=3)
        first = plain.reset(seed=3)
        plain.action_space.seed(0)
        actions = [plain.action_space.sample() for _ in range(7)]
        batches = [plain.step(own) for own in actions]
        rollout = pool.step_many(actions)
        assert_same_batches(rollout, batches)
        assert_identical(pool.observe(), plain.observe())
        for t, before in enumerate([first, *batches[:-1]]):
            for row, obs in enumerate(iterate(plain.observation_space, before.obs)):
                assert_identical(at(rollout.obs, t, row), obs)
            for row, action in enumerate(iterate(plain.action_space, actions[t])):
                assert_identical(at(rollout.actions, t, row), action)

        pool.step_many(rollout.actions)  # Now nested like the space, with [T, N] at each leaf.
        for own in actions:
            plain.step(own)
        assert_identical(pool.get_attr("actions"), plain.get_attr("actions"))


@routes
def test_a_long_rollout_of_a_real_environment(transport, policy_in):
    def lean(obs, env_ids, episode_start):
        return (obs[:, 2] > 0).astype(int)

    env_fns = [lambda: gym.make("CartPole-v1")] * 16
    with Pool(env_fns, autoreset_mode="SameStep", **transport) as pool:
        pool.reset(seed=0)
        rollout = pool.collect(lean, 700, policy_in=policy_in)
    plain = gym.vector.SyncVectorEnv(env_fns, autoreset_mode="SameStep")
    obs, _ = plain.reset(seed=0)
    for batch in rollout:
        obs, *_ = expected = plain.step(lean(obs, None, None))
        actual = batch.obs, batch.rewards, batch.terminated, batch.truncated, batch.infos
        assert_identical(actual, expected)
    assert rollout.ended.sum() > 100


def test_an_environment_that_changes_its_action_leaves_the_record_alone(transport):
    def scribble(env):
        env.actions[-1][0] = 9

    env_fns = counters(2, action_space=spaces.Box(0, 1, (1,)), on_step=scribble)
    with Pool(env_fns, **transport) as pool:
        pool.reset()
        assert not pool.step_many([[[0.0], [0.0]]] * 2).actions.any()
        assert not pool.step_many(np.zeros((2, 2, 1))).actions.any()


@automatic
def test_a_checkpoint_between_rollouts_goes_on_alike(transport, mode, tmp_path):
    env_fns = [*staggered(3, **SENSITIVE), *counters(1, 1000, **SENSITIVE)]
    options = {"autoreset_mode": mode, "journal": True}
    inputs, state = noise(600, 4), np.zeros(4, int)
    with Pool(env_fns, **options, **transport) as pool:
        pool.reset(seed=0)
        state = pool.collect(recurrent, 600, inputs=inputs, state=state).state
        pool.save(tmp_path / "saved")
        expected = pool.collect(recurrent, 9, inputs=inputs[:9], state=state)
    with Pool(env_fns, **options, workers=0) as later:
        later.restore(tmp_path / "saved")
        actual = later.collect(recurrent, 9, inputs=inputs[:9], state=state)
    assert expected.episode_start[0].any()
    assert_identical(actual.episode_start, expected.episode_start)
    assert_same_batches(actual, list(expected))


def test_rollouts_that_are_sent_run_in_order_with_the_policy_as_it_was(transport):
    action = np.array([1])

    def constant(obs, env_ids, episode_start):
        return action.repeat(len(env_ids))

    with Pool(counters(4, 99), **transport) as pool:
        pool.reset()
        first = pool.send_collect(constant, 3)
        action[0] = 2
        second = pool.send_collect(constant, 2, env_ids=[3, 0])
        action[0] = 3
        assert pool.step(noop()).obs[:, T].tolist() == [6, 4, 4, 6]
        assert second.result().actions.tolist() == [[2, 2]] * 2
        assert first.result().actions.tolist() == [[1] * 4] * 3
        assert first.result() is first.result()


def test_a_sent_rollout_can_be_waited_for_again(transport, tmp_path):
    if not transport["workers"]:
        transport = {"workers": 1}
    with Pool(counters(on_step=wait_for(tmp_path / "go")), **transport) as pool:
        pool.reset()
        pending = pool.send_collect(idle, 2)
        with pytest.raises(TimeoutError):
            pending.result(timeout=0.05)
        (tmp_path / "go").touch()
        assert pending.result().last_obs[:, T].tolist() == [2] * 4


def test_steps_are_indexed_like_a_list():
    with Pool(counters(2, 9), workers=0) as pool:
        pool.reset()
        rollout = pool.collect(idle, 3)
    assert [rollout[t].obs[0, T] for t in (0, np.int64(1), -1)] == [1, 2, 3]
    assert (rollout.record, rollout.state) == ({}, None)
    with pytest.raises(IndexError, match="no step 3 in a rollout of 3"):
        rollout[3]


@automatic
@pytest.mark.parametrize("truncate", [False, True])
def test_the_eventful_steps_are_those_with_an_ending_or_with_text(mode, truncate):
    hooks = {"inform": lambda env: {"note": "text"} if (env.episode, env.t) == (0, 2) else {}}
    with Pool(counters(2, 5, truncate=truncate, **hooks), autoreset_mode=mode, workers=1) as pool:
        pool.reset()
        assert pool.collect(idle, 8).eventful_steps == [1, 4]
