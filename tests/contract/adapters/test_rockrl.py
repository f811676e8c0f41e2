"""RockRL's interface."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from stepwell.rockrl import VectorizedEnv
from tests.support.compare import assert_identical
from tests.support.envs import Counter, SimulatorError, T, break_down


def test_rockrls_training_loop_equals_a_plain_one(transport):
    plain = [gym.make("CartPole-v1") for _ in range(3)]
    with VectorizedEnv(gym.make, 3, transport, id="CartPole-v1") as envs:
        assert envs._max_episode_steps == 500
        assert envs.observation_space == plain[0].observation_space
        states, infos = envs.reset(seed=4)
        expected = np.array([env.reset(seed=4 + index)[0] for index, env in enumerate(plain)])
        kept = [(states, expected)]
        for _ in range(30):
            states, rewards, terminated, _, infos = envs.step([1, 1, 1])
            expected = np.array([env.step(1)[0] for env in plain])
            assert (rewards.tolist(), infos) == ([1, 1, 1], [{}, {}, {}])
            for index in np.flatnonzero(terminated):
                assert_identical(states[index], expected[index])
                states[index], _ = envs.reset(index)
                expected[index], _ = plain[index].reset()
            kept.append((states, expected))
    for states, expected in kept:
        assert_identical(states, expected)
    envs.close()


@pytest.mark.needs(package="rockrl")
def test_rockrls_own_custom_env_works_and_can_be_seeded():
    from rockrl.utils.vectorizedEnv import CustomEnv

    arguments = {"custom_env_object": gym.make, "os_hist_steps": 2, "id": "CartPole-v1"}
    with VectorizedEnv(env_object=CustomEnv, num_envs=2, **arguments) as envs:
        assert envs.observation_space.shape == (2, 4)
        assert envs._max_episode_steps == 500
        states, _ = envs.reset(seed=0)
        assert states[1].tolist() == [[0] * 4, gym.make("CartPole-v1").reset(seed=1)[0].tolist()]
        assert_identical(envs.step(np.array([0, 1]))[0][:, 0], states[:, 1])


def test_render_gives_all_frames_or_one():
    with VectorizedEnv(Counter, pool_options={"workers": 0}) as envs:
        assert [frame.shape for frame in envs.render()] == [(2, 2, 3)] * 2
        assert envs.render(-1).shape == (2, 2, 3)
        assert [env.renders for env in envs.envs] == [1, 2]
        envs.envs[0].render = lambda: None
        assert envs.render(0) == []


def test_the_last_info_and_the_statistics_are_in_the_list():
    options = {"workers": 0, "record_episodes": True}
    config = {"action_space": spaces.Dict(a=spaces.Discrete(2)), "inform": lambda e: {"t": e.t}}
    with VectorizedEnv(Counter, 1, options, length=1, **config) as envs:
        envs.reset()
        (info,) = envs.step([{"a": 1}])[4]
    assert (info["t"], info["episode"]["l"]) == (1, 1)


def test_what_hangs_the_original_is_an_error(transport):
    with VectorizedEnv(Counter, 2, transport) as envs:
        envs.reset()
        for actions in ([0], [0, 0, 0]):
            with pytest.raises(ValueError, match="for 2 environments"):
                envs.step(actions)
        assert envs.step([0, 0])[0][:, T].tolist() == [1, 1]
        envs.envs[1].on_step = break_down
        with pytest.raises(SimulatorError):
            envs.step([0, 0])
