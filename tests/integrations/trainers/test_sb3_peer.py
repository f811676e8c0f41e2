"""`stepwell.sb3.SubprocVecEnv` beside SB3's own class of that name."""

import os
import signal
from contextlib import contextmanager
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("stable_baselines3")

from stable_baselines3.common import vec_env
from stable_baselines3.common.monitor import Monitor

from stepwell.sb3 import SubprocVecEnv
from tests.contract.adapters.forms import BOX
from tests.contract.adapters.peers import assert_caught_alike
from tests.support.compare import assert_identical
from tests.support.envs import Counter, counters, noop, staggered
from tests.support.strategies import any_space

PAIR = spaces.Tuple([spaces.Discrete(9), spaces.Discrete(9)])
ARM = spaces.Dict(arm=BOX, grip=spaces.Discrete(2))
IN_WORKERS = {"workers": 2}


@contextmanager
def sb3s_own(env_fns):
    envs = vec_env.SubprocVecEnv(env_fns, "fork")
    try:
        yield envs
    finally:
        for process, remote in zip(envs.processes, envs.remotes, strict=True):
            process.kill()
            process.join()
            process.close()
            remote.close()


def assert_alike(env_fns, use, **options):
    """`use` takes a vector env, and returns what is to be compared."""
    with SubprocVecEnv(env_fns, **(options or {"workers": 0})) as ours, sb3s_own(env_fns) as peer:
        assert_identical(use(ours), use(peer))


def delivering(*batches):
    def use(envs):
        envs.reset()
        for actions in batches:
            envs.step(actions)
            envs.step_async(actions)
            envs.step_wait()
        return envs.get_attr("actions")

    return use


ARMS = [{"arm": [1, 2], "grip": 0}, {"arm": np.ones((1, 2)), "grip": [1], "note": "more"}]

ACTIONS = {
    "Tuple": (PAIR, [[(1, 2), (3, 4)], ([1, 2], [3, 4]), np.array([[1, 2], [3, 4]])]),
    "Dict": (ARM, [ARMS, tuple(ARMS), np.array(ARMS)]),
    "Tuple of Tuples": (spaces.Tuple([PAIR, PAIR]), [np.arange(8).reshape(2, 2, 2).tolist()]),
    "Discrete": (spaces.Discrete(9), [np.array([[1], [2]]), [1, np.array([2])], range(2)]),
    "Box of one": (spaces.Box(0, 9, (1,)), [np.array([1.5, 2.5]), [1.5, 2.5]]),
    "Text": (spaces.Text(9), [["go", "stop"], np.array(["go", "stop"])]),
}


@pytest.mark.parametrize("name", ACTIONS)
def test_each_environment_gets_its_own_whole_action(name):
    space, batches = ACTIONS[name]
    assert_alike(counters(2, action_space=space), delivering(*batches), **IN_WORKERS)


@given(any_space, st.integers(1, 3))
def test_actions_of_any_space_arrive_as_in_dummy_vec_env(space, count):
    space.seed(0)
    env_fns = counters(count, action_space=space)
    use = delivering([space.sample() for _ in range(count)])
    with SubprocVecEnv(env_fns, workers=0) as ours:
        assert_identical(use(ours), use(vec_env.DummyVecEnv(env_fns)))


def test_whole_actions_are_saved_and_replayed(tmp_path):
    with SubprocVecEnv(counters(2, length=9, action_space=ARM), workers=0, journal=True) as envs:
        before = delivering(ARMS)(envs)
        envs.pool.save(tmp_path / "run")
        envs.pool.restore(tmp_path / "run")
        assert_identical(envs.get_attr("actions"), before)


@pytest.mark.parametrize(
    ("space", "actions", "second"),
    [
        (PAIR, (np.array([1, 2, 3]), np.array([4, 5, 6])), (2, 5)),
        (spaces.Dict(a=PAIR[0]), {"a": [1, 2, 3]}, {"a": 2}),
    ],
    ids=["Tuple", "Dict"],
)
def test_actions_that_fit_only_as_a_batch_at_each_leaf_are_taken_so(space, actions, second):
    with SubprocVecEnv(counters(3, action_space=space), workers=0) as envs:
        assert delivering(actions)(envs)[1] == [second] * 2


@pytest.mark.parametrize(
    ("actions", "words"),
    [
        ([ARMS[0], {"arm": [0, 0]}], r"actions\[1\]\['grip'\] is missing"),
        ([ARMS[0], {"arm": [0, 0, 0], "grip": 0}], r"actions\['arm'\] differ in shape"),
        (ARMS[:1], "1 actions for 2 environments"),
    ],
    ids=["missing key", "wrong shape", "too few"],
)
def test_a_bad_action_is_named_and_nothing_steps(actions, words):
    with SubprocVecEnv(counters(2, action_space=ARM), workers=0) as envs:
        envs.reset()
        with pytest.raises(ValueError, match=words):
            envs.step(actions)
        envs.step(ARMS)
        assert envs.get_attr("t") == [1, 1]


def test_results_are_those_of_sb3s_class_apart_from_the_containers_and_the_rewards_dtype():
    def use(envs):
        envs.seed(3)
        results = [envs.reset()]
        for _ in range(6):
            obs, rewards, dones, infos = envs.step(noop(2))
            results += [obs, rewards.tolist(), dones, list(infos), list(envs.reset_infos)]
        return results

    assert_alike(staggered(2, truncate=True, inform=lambda env: {"t": env.t}), use)


class WithoutOptions(Counter):
    def reset(self, seed=None):
        return super().reset(seed=seed)


class WithDefaultOptions(Counter):
    def reset(self, seed=None, options="easy"):
        return super().reset(seed=seed, options=options)


@pytest.mark.parametrize("kind", [WithoutOptions, WithDefaultOptions])
@pytest.mark.parametrize("wrap", [lambda env: env, Monitor], ids=["bare", "in a Monitor"])
def test_reset_is_given_options_only_if_there_are_some(kind, wrap):
    def use(envs):
        envs.seed(3)
        envs.reset()
        envs.env_method("reset", seed=9)
        return envs.get_attr("seeds"), envs.get_attr("options"), envs.env_is_wrapped(gym.Wrapper)

    assert_alike([lambda: wrap(kind())] * 2, use, **IN_WORKERS)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.needs(package="gym")
@pytest.mark.needs(package="shimmy")
def test_an_environment_of_the_old_gym_is_converted_as_in_sb3():
    import gym as old_gym

    def use(envs):
        envs.seed(3)
        return envs.observation_space, envs.reset(), envs.step(noop(2))[0]

    assert_alike([partial(old_gym.make, "CartPole-v1", disable_env_checker=True)] * 2, use)


@pytest.mark.parametrize("indices", [[1, 1, 0, 1], (0, -2), np.array([1, -1]), range(2)], ids=str)
def test_each_index_is_served_as_often_as_it_is_given(indices):
    def use(envs):
        envs.reset()
        envs.set_attr("goal", 5, indices)
        return [
            envs.env_method("render", indices=indices),
            envs.env_method("reset", indices=indices),
            envs.get_attr("index", indices),
            envs.env_is_wrapped(Monitor, indices),
            [envs.get_attr(name) for name in ("goal", "renders", "episode")],
        ]

    assert_alike(counters(2), use)


class WithLevels(Counter):
    def reset(self, *, level=0, **arguments):
        self.goal = level
        return super().reset(**arguments)


def test_step_reset_and_close_can_be_called_by_name():
    def use(envs):
        envs.reset()
        return [
            [envs.env_method("step", 2, indices=1) for _ in range(3)],
            envs.env_method("reset", level=4, indices=1),
            envs.step(noop(2))[0],
            envs.get_attr("goal"),
            envs.env_method("close"),
        ]

    assert_alike([WithLevels] * 2, use, **IN_WORKERS)


@pytest.mark.parametrize("option", [{"record_episodes": True}, {"on_failure": "replay"}], ids=str)
def test_a_step_by_name_is_refused_where_it_would_go_unrecorded(option):
    with SubprocVecEnv(counters(2), workers=0, **option) as envs:
        envs.reset()
        with pytest.raises(ValueError, match=next(iter(option))):
            envs.env_method("step", 0)
        assert envs.get_attr("t") == [0, 0]


@pytest.mark.parametrize("on_failure", ["raise", "replay"])
def test_attributes_can_be_used_between_the_halves_of_a_step(on_failure, transport):
    env_fns = staggered(inform=lambda env: {"text": f"at {env.t}"})
    dummy = vec_env.DummyVecEnv(env_fns)
    with SubprocVecEnv(env_fns, on_failure=on_failure, **transport) as envs:
        envs.reset(), dummy.reset()
        for goal in range(5):
            expected = dummy.step(noop())
            envs.step_async(noop())
            envs.set_attr("goal", goal)
            assert envs.get_attr("t") == dummy.get_attr("t")
            assert envs.env_method("run", lambda env: env.goal, indices=[3, 0]) == [goal] * 2
            assert envs.has_attr("t")
            assert envs.waiting
            assert_identical(envs.step_wait(), expected)


def test_spaces_may_differ_in_their_bounds():
    def build(index):
        observations = spaces.Box(0, 9 + index, (3,))
        return Counter(
            index, observation_space=observations, action_space=spaces.Discrete(2 + index)
        )

    def use(envs):
        return envs.observation_space, envs.action_space, envs.reset(), envs.step([1, 2])[0]

    assert_alike([partial(build, index) for index in range(2)], use)


def test_spaces_that_differ_in_shape_are_named():
    with pytest.raises(RuntimeError, match=r"action spaces' shapes differ: environment 1"):
        SubprocVecEnv([Counter, partial(Counter, action_space=BOX)], workers=0)


def after_closing(envs):
    envs.close()
    envs.step(noop(1))


MISTAKES = {
    "too many actions": (lambda envs: envs.step(noop(3)), "action"),
    "a bare action": (lambda envs: envs.step(0), "action"),
    "index too large": (lambda envs: envs.get_attr("t", 4), "no environment 4"),
    "index too small": (lambda envs: envs.env_method("render", indices=[-4]), "no environment -4"),
    "fractional index": (lambda envs: envs.set_attr("t", 1, [0.5]), "indices"),
    "closed": (after_closing, "closed"),
    "dead worker": (lambda envs: envs.env_method("run", kill), "SIGKILL"),
}


def kill(env):
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_caught_as_in_sb3(name):
    with SubprocVecEnv(counters(1)) as ours, sb3s_own(counters(1)) as peer:
        ours.reset(), peer.reset()
        assert_caught_alike(MISTAKES[name][0], ours, peer, MISTAKES[name][1])
