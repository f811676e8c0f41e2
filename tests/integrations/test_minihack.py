"""Real MiniHack, which reuses its observation buffers and whose resets dominate."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest

from stepwell import AsyncVectorEnv, CachedEnvWrapper
from tests.support.healthy import assert_packed_and_silent

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def make_env():
    pytest.importorskip("minihack")
    keys = ("glyphs", "blstats")
    return partial(gym.make, "minihack:MiniHack-MultiRoom-N2-Lava-v0", observation_keys=keys)


@pytest.mark.parametrize("built", [True, False])
def test_the_wrapper_plays_new_levels_and_keeps_each_observation(make_env, built):
    with CachedEnvWrapper([make_env() if built else make_env for _ in range(3)]) as env:
        env.action_space.seed(0)
        firsts = [env.reset(seed=0)[0]]
        while len(firsts) < 12:
            obs, _, terminated, truncated, _ = env.step(env.action_space.sample())
            assert obs in env.observation_space
            if terminated or truncated:
                firsts.append(env.reset()[0])
    assert len({first["glyphs"].tobytes() for first in firsts}) > 6


def test_final_observations_survive_prefetch(make_env):
    with AsyncVectorEnv([make_env] * 2, prefetch=1, autoreset_mode="SameStep") as envs:
        envs.reset(seed=0)
        envs.action_space.seed(0)
        endings = 0
        while endings < 10:
            obs, _, terminated, truncated, infos = envs.step(envs.action_space.sample())
            for row in np.flatnonzero(terminated | truncated):
                endings += 1
                assert not np.array_equal(infos["final_obs"][row]["blstats"], obs["blstats"][row])
                assert "end_status" in infos["final_info"]


def test_a_healthy_run_stays_packed_and_silent(make_env, caplog):
    assert_packed_and_silent(make_env, caplog)
