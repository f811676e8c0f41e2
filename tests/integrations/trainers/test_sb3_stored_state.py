"""What a state dict holds of SB3's vector wrappers."""

import json
from functools import partial

import pytest

pytest.importorskip("stable_baselines3")

from stable_baselines3.common.vec_env import VecEnvWrapper, VecFrameStack, VecMonitor, VecNormalize

import stepwell
from stepwell.sb3 import SubprocVecEnv
from tests.support.compare import assert_identical
from tests.support.edits import vector_edits
from tests.support.envs import Counter
from tests.support.scripts import ROOT
from tests.support.stateful import pendulum, torques


def stack(make=pendulum):
    inner = SubprocVecEnv([make] * 2, workers=0, journal=True)
    return VecFrameStack(VecNormalize(VecMonitor(inner)), 2)


def steps(envs, count, actions=lambda step: torques(step, 2)):
    return [envs.step(actions(step))[:3] for step in range(count)]


@pytest.mark.parametrize(
    "change",
    [{"training": False}, {"norm_reward": False}, {"norm_obs": False}, {"clip_obs": 0.1}],
    ids=str,
)
def test_a_normaliser_goes_on_as_it_was_set(change):
    envs, other = stack(), stack()
    envs.reset()
    steps(envs, 7)
    vars(envs.venv).update(change)
    stepwell.load_state_dict(other, stepwell.state_dict(envs))
    assert_identical(steps(other, 7), steps(envs, 7))
    envs.close()
    other.close()


class Counting(VecEnvWrapper):
    steps = 0

    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        self.steps += 1
        return self.venv.step_wait()


def test_behind_the_users_wrapper_a_reset_begins_whole_episodes():
    envs, other = Counting(stack()), Counting(stack())
    envs.reset()
    steps(envs, 3)
    assert stepwell.load_state_dict(other, stepwell.state_dict(envs)) is None
    other.reset()
    steps(other, 4)
    assert other.step(torques(0, 2))[3][0]["episode"]["l"] == 5
    assert other.steps == 8
    envs.close()
    other.close()


def test_every_field_can_be_edited():
    envs = stack()
    vector_edits(envs, envs.unwrapped)
    envs.close()


def running():
    """The run from which the fixture was made."""
    envs = stack(partial(Counter, 0, 9))
    envs.seed(0)
    envs.reset()
    steps(envs, 4, lambda step: [1, 2])
    return envs


def test_a_state_of_format_2_opens():
    envs, other = running(), stack(partial(Counter, 0, 9))
    state = json.loads((ROOT / "tests/support/data/state-sb3-v2.json").read_text())
    stepwell.load_state_dict(other, state)
    for step in range(7):
        ours, theirs = other.step([step % 3, 1]), envs.step([step % 3, 1])
        assert ours[0] == pytest.approx(theirs[0])
        assert ours[1] == pytest.approx(theirs[1])
    assert other.episode_lengths.tolist() == envs.episode_lengths.tolist() == [2, 2]
    envs.close()
    other.close()
