"""`stepwell.sb3.SubprocVecEnv` with real Stable-Baselines3."""

import os
import signal
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

pytest.importorskip("stable_baselines3")

import torch
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO
from stable_baselines3.common import vec_env
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor

from stepwell.sb3 import SubprocVecEnv
from tests.support.compare import assert_identical
from tests.support.envs import (
    Counter,
    T,
    break_down,
    counters,
    noop,
    sample_observation,
    staggered,
    when,
)

IN_WORKERS = {"workers": 2}
SHORT_CARTPOLE = partial(gym.make, "CartPole-v1", max_episode_steps=20)


def weights_after_training(envs, callback=None):
    torch.set_num_threads(1)
    model = PPO("MlpPolicy", envs, n_steps=64, n_epochs=2, seed=1, device="cpu")
    model.learn(768, callback)
    envs.close()
    return {name: value.numpy() for name, value in model.policy.state_dict().items()}


@pytest.mark.parametrize(
    "wrap", [lambda envs: envs, vec_env.VecNormalize, partial(vec_env.VecFrameStack, n_stack=2)]
)
def test_ppo_learns_the_same_weights_as_on_dummy_vec_env(wrap):
    ours = make_vec_env(SHORT_CARTPOLE, 4, vec_env_cls=SubprocVecEnv, vec_env_kwargs=IN_WORKERS)
    assert_identical(
        weights_after_training(wrap(ours)),
        weights_after_training(wrap(make_vec_env(SHORT_CARTPOLE, 4))),
    )


@pytest.mark.parametrize("truncate", [False, True])
def test_every_result_equals_dummy_vec_envs(truncate, transport):
    env_fns = staggered(
        truncate=truncate,
        observation_space=spaces.Dict(a=spaces.Box(0, 1, (2,)), b=spaces.Discrete(9)),
        observe=sample_observation,
        inform=lambda env: {"success": True} if env.t == env.length else {"o": env.options[-1]},
    )

    def run(envs):
        envs.seed(3)
        envs.set_options({"level": 2})
        results = [(envs.reset(), list(envs.reset_infos))]
        for _ in range(8):
            envs.step_async(noop())
            results += [envs.step_wait(), envs.step(noop()), list(envs.reset_infos)]
        return [*results, envs.reset(), envs.reset_infos]

    with SubprocVecEnv(env_fns, copy=False, **transport) as ours:
        actual, expected = run(ours), run(vec_env.DummyVecEnv(env_fns))
    assert_identical(plain_dicts(actual), plain_dicts(expected))


def plain_dicts(value):
    if isinstance(value, dict):
        return {key: plain_dicts(item) for key, item in value.items()}
    return list(map(plain_dicts, value)) if isinstance(value, list | tuple) else value


def test_attributes_and_methods_follow_sb3s_rules():
    env_fns = [lambda i=i: Monitor(Counter(i)) if i else Counter(i) for i in range(3)]
    with SubprocVecEnv(env_fns, **IN_WORKERS) as envs:
        envs.set_attr("goal", [1, 2], indices=[0, -1])
        assert envs.get_attr("goal") == [[1, 2], 0, [1, 2]]
        assert envs.get_attr("index", 1) == envs.get_attr("index", np.int64(1)) == [1]
        assert callable(envs.get_attr("pay", 0)[0])
        assert envs.env_method("run", lambda env, by: env.goal * by, by=2, indices=1) == [0]
        assert envs.env_method("run", None, indices=[]) == []
        assert (envs.has_attr("run"), envs.has_attr("walk")) == (True, False)
        assert envs.env_is_wrapped(Monitor) == [False, True, True]
        ((obs, info),) = envs.env_method("reset", seed=7, indices=2)
        assert (obs.tolist(), info, envs.get_attr("seeds", 2)) == ([2, 0, 0], {}, [[7]])


def test_statistics_and_failures_are_in_the_info_of_the_ending():
    env_fns = counters(2, on_step=when(break_down, index=1, t=3))
    with SubprocVecEnv(env_fns, record_episodes=True, on_failure="restart", **IN_WORKERS) as envs:
        envs.reset()
        _, rewards, dones, (whole, cut) = [envs.step(noop(2)) for _ in range(3)][-1]
        assert envs.reset_infos == [{}, {}]
    assert (rewards.tolist(), dones.tolist()) == ([1, 0], [True, True])
    assert (whole["episode"]["l"], whole["TimeLimit.truncated"]) == (3, False)
    assert (cut["episode"]["l"], cut["TimeLimit.truncated"]) == (2, True)
    assert cut["terminal_observation"][T] == 2
    assert "gearbox" in cut["env_failure"]


def test_another_autoreset_mode_is_refused():
    with pytest.raises(ValueError, match="SB3 works with autoreset_mode='SameStep' only"):
        SubprocVecEnv(counters(), autoreset_mode="NextStep")


def test_make_vec_env_runs_without_a_warning_in_workers_that_must_import_sb3():
    packed = partial(SubprocVecEnv, workers=1)
    with make_vec_env("CartPole-v1", 2, vec_env_cls=packed) as envs:
        envs.reset()
        assert envs.step(np.zeros(2, int))[1].tolist() == [1, 1]


def test_eval_callback_reads_the_monitors_episodes():
    build = partial(make_vec_env, Counter, 4, vec_env_cls=SubprocVecEnv, vec_env_kwargs=IN_WORKERS)
    with build() as judges:
        callback = EvalCallback(judges, eval_freq=64, verbose=0)
        weights_after_training(build(), callback)
    assert callback.last_mean_reward == 3


@pytest.mark.may_hold
def test_a_video_has_the_environments_frame_rate(tmp_path):
    from moviepy import VideoFileClip

    envs = SubprocVecEnv(counters(render_mode="rgb_array"), **IN_WORKERS)
    recorder = vec_env.VecVideoRecorder(envs, str(tmp_path), lambda step: step == 0, video_length=5)
    recorder.reset()
    for _ in range(6):
        recorder.step(noop())
    recorder.close()
    with VideoFileClip(next(tmp_path.glob("*.mp4"))) as clip:
        assert (clip.fps, tuple(clip.size)) == (17, (4, 4))


class Masked(Counter):
    def action_masks(self):
        return np.arange(5) == self.t

    def step(self, action):
        assert action == self.t
        return super().step(action)


@pytest.mark.parametrize("prefetch", [0, 1])
def test_maskable_ppo_gets_the_live_instances_masks(prefetch):
    with SubprocVecEnv([Masked] * 2, prefetch=prefetch, **IN_WORKERS) as envs:
        model = MaskablePPO("MlpPolicy", envs, n_steps=32, n_epochs=1, device="cpu").learn(64)
    assert set(model.rollout_buffer.actions.ravel()) == {0, 1, 2}


def test_ppo_learns_the_same_weights_though_a_worker_is_killed():
    class Assassin(BaseCallback):
        def _on_step(self):
            if self.n_calls in (30, 100):
                os.kill(envs.pool.map(lambda env: os.getpid())[0], signal.SIGKILL)
            return True

    options = {"on_failure": "replay", **IN_WORKERS}
    envs = make_vec_env(SHORT_CARTPOLE, 4, vec_env_cls=SubprocVecEnv, vec_env_kwargs=options)
    broken = weights_after_training(envs, Assassin())
    assert envs.pool.statistics().worker_deaths == 2
    assert_identical(broken, weights_after_training(make_vec_env(SHORT_CARTPOLE, 4)))


def test_a_subclass_can_override_step_wait():
    class Scaled(SubprocVecEnv):
        def step_wait(self):
            obs, rewards, dones, infos = super().step_wait()
            return obs, 10 * rewards, dones, infos

    with Scaled(counters(1), workers=0) as envs:
        envs.reset()
        assert envs.step(noop(1))[1].tolist() == [10]


def test_an_error_of_closing_hides_no_other():
    with pytest.raises(KeyError), SubprocVecEnv(counters(2, on_close=break_down), **IN_WORKERS):
        raise KeyError


def test_a_failure_folder_forbids_steps_that_its_journal_would_lack(tmp_path):
    with SubprocVecEnv(counters(2), workers=0, failure_dir=tmp_path) as envs:
        envs.reset()
        with pytest.raises(ValueError, match="with failure_dir it must see"):
            envs.env_method("step", 0)
