"""Reading, setting and calling what lives inside the environments."""

import gymnasium as gym
import numpy as np

from stepwell import AsyncVectorEnv, Pool
from tests.support.envs import Counter, counters, log_to, noop


def test_a_setting_reaches_an_environment_under_two_wrappers(transport):
    def wrapped():
        env = Counter(observe=lambda env: np.full(3, env.goal, np.float32))
        return gym.wrappers.OrderEnforcing(gym.wrappers.TimeLimit(env, 9))

    with Pool([wrapped] * 4, **transport) as pool:
        pool.reset()
        pool.set_attr("goal", [5, 6, 7, 8])
        assert pool.step(noop()).obs[:, 0].tolist() == [5, 6, 7, 8]
        assert pool.get_attr("goal") == (5, 6, 7, 8)


def test_set_attr_splits_lists_and_tuples_and_repeats_anything_else(transport):
    with Pool(counters(), **transport) as pool:
        pool.set_attr("goal", "abcd")
        pool.set_attr("goal", (1, 2), env_ids=[3, 0])
        assert pool.get_attr("goal") == (2, "abcd", "abcd", 1)
        pool.set_attr("goal", np.arange(4))
        assert [goal.tolist() for goal in pool.get_attr("goal")] == [[0, 1, 2, 3]] * 4


def test_get_attr_never_calls(transport):
    with Pool(counters(), **transport) as pool:
        pool.set_attr("goal", lambda: "called")
        assert [goal() for goal in pool.get_attr("goal", env_ids=[1])] == ["called"]


def test_call_calls_a_callable_and_returns_anything_else(transport):
    def scale(env, factor, *, offset):
        return env.index * factor + offset

    with Pool(counters(), **transport) as pool:
        assert pool.call("run", (scale, 10), {"offset": 1}, env_ids=[3, 0]) == (31, 1)
        assert pool.call("index") == (0, 1, 2, 3)


def test_only_the_environment_asked_for_renders(transport):
    with Pool(counters(render_mode="rgb_array"), **transport) as pool:
        pool.reset()
        (frame,) = pool.render([2])
        assert frame.tolist() == np.full((2, 2, 3), 2).tolist()
        assert pool.get_attr("renders") == (0, 0, 1, 0)


def test_render_mode_and_frame_rate_show_on_the_vector_environment(transport):
    with AsyncVectorEnv(counters(render_mode="rgb_array"), **transport) as envs:
        envs.reset()
        assert (envs.render_mode, envs.metadata["render_fps"]) == ("rgb_array", 17)
        assert [frame[0, 0, 0] for frame in envs.render()] == [0, 1, 2, 3]


def test_each_environment_is_closed_once(transport, tmp_path):
    log = tmp_path / "closed"
    with Pool(counters(on_close=log_to(log, lambda env: env.index)), **transport) as pool:
        pool.close()
    assert sorted(log.read_text().split()) == ["0", "1", "2", "3"]
