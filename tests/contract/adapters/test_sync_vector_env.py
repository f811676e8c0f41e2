"""`stepwell.SyncVectorEnv` beside Gymnasium's class of that name."""

import copy
import inspect
from contextlib import closing

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import ResetNeeded

import stepwell
from tests.support.compare import assert_identical
from tests.support.envs import (
    Counter,
    Words,
    break_down,
    counters,
    noop,
    sample_observation,
    staggered,
    when,
)
from tests.support.reference import Reset, Step, assert_same_run, tour

RANDOM = staggered(
    observation_space=spaces.Dict(a=spaces.Box(0, 1, (2,)), b=Words()),
    observe=sample_observation,
    inform=lambda env: {"t": env.t},
)


def assert_alike(use, env_fns=RANDOM, **options):
    """`use` takes a vector env, and returns what is to be compared."""
    with (
        stepwell.SyncVectorEnv(env_fns, **options) as ours,
        closing(gym.vector.SyncVectorEnv(env_fns)) as peer,
    ):
        assert_identical(use(ours), use(peer))


def steps(envs, count):
    return [envs.step(noop()) for _ in range(count)]


def test_it_takes_the_arguments_of_the_original_and_gives_its_results(mode):
    original = list(inspect.signature(gym.vector.SyncVectorEnv).parameters)
    assert list(inspect.signature(stepwell.SyncVectorEnv).parameters)[:-1] == original
    with (
        stepwell.SyncVectorEnv(iter(RANDOM), True, "same", mode) as ours,
        closing(gym.vector.SyncVectorEnv(RANDOM, True, "same", mode)) as peer,
    ):
        assert assert_same_run(ours, peer, tour(4)) > 0


def test_workers_are_refused():
    with pytest.raises(ValueError, match="workers=2"):
        stepwell.SyncVectorEnv(counters(), workers=2)


def test_envs_are_the_objects_themselves_even_after_closing():
    built = [Counter(index) for index in range(4)]
    with stepwell.SyncVectorEnv([lambda env=env: env for env in built]) as envs:
        envs.reset()
        steps(envs, 2)
    assert envs.envs == built
    assert envs.get_attr("t") == (2, 2, 2, 2)


@pytest.mark.parametrize(
    "options", [{"on_failure": "restart"}, {"recycle_after": 1}, {"prefetch": 1}], ids=str
)
def test_envs_follows_the_live_instances(options):
    failing = when(break_down, index=1, t=2 if "on_failure" in options else 9)
    with stepwell.SyncVectorEnv(counters(on_step=failing), **options) as envs:
        envs.reset()
        first = envs.envs
        steps(envs, 4)
        assert envs.envs == list(envs.pool.map(lambda env: env)) != first


@pytest.mark.parametrize("before", [None, 1, 2], ids=["unstarted", "running", "autoreset due"])
def test_an_environment_that_is_assigned_is_stepped(before):
    def use(envs):
        if before:
            envs.reset(seed=0)
            steps(envs, before)
        envs.envs[0] = gym.wrappers.TransformReward(envs.envs[0], lambda reward: 5 * reward)
        envs.envs = [gym.wrappers.TransformReward(env, lambda r: r + 1) for env in envs.envs]
        if not before:
            envs.reset(seed=0)
        return steps(envs, 5)

    assert_alike(use)


def test_the_length_of_envs_cannot_change():
    with stepwell.SyncVectorEnv(counters()) as envs:
        for change in (lambda: envs.envs.append(Counter()), lambda: setattr(envs, "envs", [])):
            with pytest.raises(TypeError, match="fixed length"):
                change()


def test_values_reach_the_environments_by_reference():
    def use(envs):
        shared, options = [], {"level": 1}
        envs.reset(options=options)
        envs.set_attr("goal", [shared] * 4)
        envs.call("run", lambda env, into: into.append(env.index), shared)
        return shared, [(env.goal is shared, env.options[-1] is options) for env in envs.envs]

    assert_alike(use)


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda envs: cloudpickle.loads(cloudpickle.dumps(envs))],
    ids=["deepcopy", "pickle"],
)
@pytest.mark.parametrize("before", [0, 2, 3])
def test_a_copy_goes_on_as_gymnasiums_does_and_leaves_the_original_alone(duplicate, before, mode):
    later = [Step(), Reset(mask=[False, True, False, False]), *[Step()] * 4]
    with (
        stepwell.SyncVectorEnv(RANDOM, autoreset_mode=mode) as ours,
        closing(gym.vector.SyncVectorEnv(RANDOM, autoreset_mode=mode)) as peer,
    ):
        assert_same_run(ours, peer, [Reset(seed=0), *[Step()] * before])
        with duplicate(ours) as twin, closing(duplicate(peer)) as peers_twin:
            assert_same_run(twin, peers_twin, [Reset(mask=[False] * 3 + [True]), *later])
        assert_same_run(ours, peer, later)


def test_a_copy_keeps_statistics_settings_and_seeding():
    options = {"record_episodes": True, "seeding": "episode", "recycle_after": 1}
    with stepwell.SyncVectorEnv(RANDOM, **options) as envs:
        envs.reset(seed=0)
        envs.set_attr("goal", 7)
        steps(envs, 3)
        with copy.deepcopy(envs) as twin:
            for own, twins in zip(steps(envs, 9), steps(twin, 9), strict=True):
                for infos in (own[4], twins[4]):
                    infos.get("episode", {}).pop("t", None)
                assert_identical(twins, own)
            assert twin.get_attr("goal") == (7,) * 4


def test_a_copy_of_unstarted_environments_needs_a_reset():
    with stepwell.SyncVectorEnv(counters()) as envs, copy.deepcopy(envs) as twin:
        with pytest.raises(ResetNeeded):
            twin.step(noop())
        twin.reset()
        assert (twin.get_attr("episode"), envs.get_attr("episode")) == ((0,) * 4, (-1,) * 4)


@pytest.mark.parametrize("option", ["journal", "prefetch"])
def test_a_copy_is_refused_where_an_option_keeps_state(option):
    with (
        stepwell.SyncVectorEnv(counters(), **{option: 1}) as envs,
        pytest.raises(TypeError, match=option),
    ):
        copy.deepcopy(envs)


@pytest.mark.parametrize("before", [None, 2], ids=["first", "with an autoreset due"])
def test_reset_and_step_can_be_called_by_name(before):
    def use(envs):
        if before:
            envs.reset(seed=0)
            steps(envs, before)
        return envs.call("reset", seed=3), envs.call("step", 1), steps(envs, 4)

    assert_alike(use)


def test_a_journal_sees_a_reset_by_name_and_refuses_a_step_by_name(tmp_path):
    with stepwell.SyncVectorEnv(RANDOM, journal=True) as envs:
        envs.reset(seed=0)
        envs.call("reset", seed=3)
        with pytest.raises(ValueError, match="journal"):
            envs.call("step", 1)
        obs = envs.step(noop())[0]
        envs.pool.save(tmp_path / "run")
        assert_identical(envs.pool.restore(tmp_path / "run").obs, obs)


def test_cleanrls_wrappers_and_use_of_envs():
    def make():
        env = gym.wrappers.RecordEpisodeStatistics(gym.make("Pendulum-v1", max_episode_steps=3))
        return gym.wrappers.NormalizeObservation(gym.wrappers.ClipAction(env))

    def use(envs):
        envs.reset(seed=1)
        obs = [envs.step(np.ones((2, 1), np.float32))[0] for _ in range(5)]
        return obs, envs.envs[1].obs_rms.mean, list(envs.envs[0].get_wrapper_attr("return_queue"))

    assert_alike(use, [make] * 2)


def test_a_copy_derives_its_later_seeds_as_the_original_does():
    envs = stepwell.SyncVectorEnv([lambda: gym.make("CartPole-v1")] * 2, seeding="episode")
    envs.reset(seed=0)
    with envs, copy.deepcopy(envs) as other:
        assert_identical(other.reset(), envs.reset())
