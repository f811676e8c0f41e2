"""`CachedEnvWrapper`, over built environments and over factories."""

import threading
import time
from functools import partial

import gymnasium as gym
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env

from stepwell import CachedEnvWrapper
from tests.contract.waiting.test_seeding import expected_seed
from tests.support.compare import assert_identical
from tests.support.envs import (
    INDEX,
    Counter,
    SimulatorError,
    break_down,
    counters,
    log_to,
    sample_observation,
    when,
)
from tests.support.faults import once, sleep_for_ever

pytestmark = pytest.mark.timeout(30)


@pytest.fixture(params=["built", "factories"])
def cached(request):
    if request.param == "built":
        return lambda env_fns: CachedEnvWrapper([make_env() for make_env in env_fns])
    return CachedEnvWrapper


@pytest.mark.filterwarnings("ignore:.*`seed` function is dropped")  # The original has it.
@pytest.mark.parametrize("copies", [1, 3])
def test_it_passes_gymnasiums_checker(cached, copies):
    with cached([partial(gym.make, "MountainCar-v0")] * copies) as env:
        check_env(env, skip_render_check=True)


def test_each_episode_is_the_plain_one_of_its_seed(cached):
    nested = spaces.Dict(map=spaces.Box(0, 1, (2, 2)), mission=spaces.Text(9))
    make_env = partial(
        Counter,
        observation_space=nested,
        action_space=spaces.Dict(move=spaces.Discrete(3)),
        observe=sample_observation,
        inform=lambda env: {"t": env.t, "last": env.actions[-1] if env.t else None},
    )
    plain = make_env()
    with cached([make_env] * 3) as env:
        env.seed(4)
        for episode in range(5):
            assert_identical(env.reset(), plain.reset(seed=expected_seed(4, 0, episode)))
            for move in range(3):
                assert_identical(env.step({"move": move}), plain.step({"move": move}))


def test_the_instances_take_turns_in_order(cached):
    with cached(counters(3, render_mode="rgb_array")) as env:
        order = [env.reset(seed=seed)[0][INDEX] for seed in (0, None, None, None, None, 0, None)]
        assert order == [0, 1, 2, 0, 1, 0, 1]
        assert env.render()[0, 0, 0] == 1


def test_a_failed_reset_raises_and_the_next_ones_work(cached, tmp_path):
    env_fns = [Counter, partial(Counter, 1, on_reset=once(tmp_path / "done", break_down))]
    with cached(env_fns) as env:
        env.reset(seed=0)
        with pytest.raises(SimulatorError):
            env.reset()
        assert [env.reset()[0][INDEX] for _ in range(4)] == [0, 1, 0, 1]


def test_closing_twice_closes_each_instance_once(cached, tmp_path):
    env = cached(counters(3, on_close=log_to(tmp_path / "log", lambda env: env.index)))
    env.reset()
    env.close()
    env.close()
    assert sorted((tmp_path / "log").read_text().split()) == ["0", "1", "2"]


def test_num_threads_bounds_the_resets_and_steps_stay_on_the_callers_thread():
    resetting, crowds, steppers = set(), [], set()

    def on_reset(env):
        resetting.add(env.index)
        time.sleep(0.02)
        crowds.append(len(resetting))
        resetting.remove(env.index)

    env_fns = counters(5, on_reset=on_reset, on_step=lambda _: steppers.add(threading.get_ident()))
    with CachedEnvWrapper([make_env() for make_env in env_fns], num_threads=2) as env:
        for _ in range(6):
            env.reset()
            env.step(0)
    assert max(crowds) == 2
    assert steppers == {threading.get_ident()}


@pytest.mark.parametrize("envs", [[], Counter(), [Counter(), Counter], ["CartPole-v1"]])
def test_anything_but_a_list_of_one_kind_is_refused(envs):
    with pytest.raises(TypeError, match="a list of environments, or of factories"):
        CachedEnvWrapper(envs)


def test_closing_returns_though_an_instance_blocks(tmp_path):
    def on_close(env):
        log_to(tmp_path / "log", lambda env: env.index)(env)
        when(sleep_for_ever, index=0)(env)

    CachedEnvWrapper(counters(2, on_close=on_close), reset_timeout=0.5).close()
    assert sorted((tmp_path / "log").read_text().split()) == ["0", "1"]
