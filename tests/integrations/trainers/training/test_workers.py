"""Rollouts with the actor in the workers: by default the same run, and on request frozen."""

import logging
import tracemalloc
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from tests.integrations.trainers.training.oracle import (
    BOX,
    IMAGE,
    MIXED,
    NARROW,
    STEPS,
    STOCK,
    Acting,
    Reading,
    assert_close,
    assert_same_run,
    build,
    learn,
    outcome,
    tasks,
)

# isort: split
import torch
from stable_baselines3.common import callbacks, vec_env
from stable_baselines3.common.monitor import Monitor

import stepwell.sb3
from stepwell._training.on_policy import workers
from stepwell.sb3 import PPO, SubprocVecEnv
from tests.support.envs import when
from tests.support.faults import kill, once


def stacked(envs):
    return vec_env.VecFrameStack(envs, 3)


def unchanged(envs):
    return envs


def rewards_normalised(envs):
    return vec_env.VecCheckNan(vec_env.VecNormalize(envs, norm_obs=False))


def not_learning(envs):
    normalizer = vec_env.VecNormalize(envs, training=False, clip_obs=1.5)
    normalizer.obs_rms.mean += 1
    return stacked(normalizer)


def in_workers(*arguments, workers=2, **hooks):
    return SubprocVecEnv(tasks(4, *arguments, **hooks), workers=workers)


CASES = {
    "continuous": (BOX, NARROW, unchanged),
    "matrix": (spaces.Box(0, 1, (2, 2)), spaces.Box(0, 1, (2, 3)), stacked),
    "discrete": (spaces.Discrete(4), spaces.Discrete(3), unchanged),
    "dict": (MIXED, spaces.MultiDiscrete([2, 4]), unchanged),
    "binary": (IMAGE, spaces.MultiBinary(3), rewards_normalised),
    "extracted": (MIXED, NARROW, partial(vec_env.VecExtractDictObs, key="a")),
    "fixed statistics": (BOX, NARROW, not_learning),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("in_parts", [False, True])
def test_by_default_the_run_is_that_of_stock_sb3_on_its_own_vec_env(case, in_parts, monkeypatch):
    *both, wrap = CASES[case]
    if in_parts:
        monkeypatch.setattr(workers, "_steps_at_once", lambda collection: 16)

    def run(kind):
        envs = in_workers(*both) if kind is PPO else vec_env.DummyVecEnv(tasks(4, *both))
        model = learn(build(kind, wrap(envs)), 2)
        model.env.step(np.array([model.action_space.sample() for _ in range(4)]))
        learn(model, 1, reset_num_timesteps=False)
        return model

    assert assert_same_run("PPO", run).rollout_route == "workers"


def test_callbacks_that_could_not_tell_keep_the_workers(tmp_path):
    def run(kind):
        judged = in_workers()
        judged.seed(9)
        judge = callbacks.EvalCallback(judged, eval_freq=15, verbose=0)
        each = [judge, callbacks.CheckpointCallback(7, tmp_path), callbacks.LogEveryNTimesteps(30)]
        with judged:
            return learn(build(kind, in_workers()), 2, each), judge.best_mean_reward

    assert assert_same_run("PPO", run).rollout_route == "workers"


def judging(envs, **keywords):
    return callbacks.EvalCallback(envs, eval_freq=0, **keywords)


@pytest.mark.parametrize(
    ("callback", "chosen", "reason"),
    [
        (lambda envs: lambda local, _: True, {}, "ConvertCallback might use"),
        (lambda envs: [callbacks.StopTrainingOnMaxEpisodes(99)], {}, "MaxEpisodes might use"),
        (judging, {}, "EvalCallback might use"),
        (lambda envs: judging(Monitor(gym.make("CartPole-v1"))), {}, "EvalCallback might use"),
        (lambda envs: None, {"use_sde": True, "rollouts": "workers"}, "gSDE"),
        (lambda envs: None, {"n_steps": 5}, "too few steps"),
    ],
)
def test_otherwise_it_is_lock_step_and_the_log_says_why(callback, chosen, reason, caplog):
    caplog.set_level(logging.INFO, "stepwell")
    with in_workers() as envs:
        assert learn(build(PPO, envs, **chosen), 1, callback(envs)).rollout_route == "lock step"
    assert reason in caplog.messages[0]


def test_on_request_a_callback_gets_the_same_steps_late():
    def run(kind):
        chosen, reading = {"rollouts": "workers"} if kind is PPO else {}, Reading()
        return learn(build(kind, stacked(in_workers()), **chosen), 2, reading), reading.seen

    assert assert_same_run("PPO", run).rollout_route == "workers"


@pytest.mark.parametrize("space", [BOX, spaces.Dict(a=BOX, b=BOX)], ids=["box", "dict"])
def test_on_request_statistics_are_fixed_within_a_rollout_and_learn_from_all_of_it(space):
    def frozen_after_the_first_step(callback):
        normalizer = callback.training_env
        each = normalizer.obs_rms.values() if space is not BOX else [normalizer.obs_rms]
        for it in each:
            it.update = lambda batch, it=it: held_back.append((it, batch))

    def run(kind):
        envs = vec_env.VecNormalize(in_workers(space), clip_obs=1.5)
        if kind is PPO:
            return learn(build(kind, envs, rollouts="workers"), 2)
        model = learn(build(kind, envs), 2, Acting(STEPS + 1, frozen_after_the_first_step))
        for statistics, batch in held_back:
            type(statistics).update(statistics, batch)
        return model

    held_back = []
    assert assert_same_run("PPO", run).rollout_route == "workers"


def test_on_request_a_stop_leaves_the_normaliser_as_the_callback_saw_it():
    def stop(callback):
        seen.append(outcome(callback.model)["normaliser"])
        return False

    with in_workers() as envs:
        model, seen = build(PPO, stacked(vec_env.VecNormalize(envs)), rollouts="workers"), []
        learn(model, 9, Acting(STEPS + 3, stop))
        assert (model.num_timesteps, model._n_updates) == ((STEPS + 3) * 4, 2)
        assert_close(outcome(model)["normaliser"], seen[0], rtol=0, atol=0)
        shown = model.get_vec_normalize_env().normalize_obs(envs.pool.observe())
        assert_close(model._last_obs[:, -3:], shown.astype(float))
        assert learn(model, 1, reset_num_timesteps=False)._n_updates == 4


@pytest.mark.parametrize("space", [NARROW, spaces.Discrete(3)], ids=str)
def test_the_bits_are_the_same_for_any_number_of_workers_and_in_lock_step(space):
    def run(envs):
        results = outcome(learn(build(PPO, envs)))
        envs.close()
        return results

    expected = run(vec_env.DummyVecEnv(tasks(4, BOX, space)))
    for count in 1, 3:
        assert_close(run(in_workers(BOX, space, workers=count)), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("policy", "wrap"),
    [("MlpPolicy", unchanged), ("MlpPolicy", vec_env.VecNormalize), ("CnnPolicy", unchanged)],
)
def test_a_killed_worker_changes_no_bit(policy, wrap, tmp_path):
    def trained(on_step):
        factories = tasks(4, IMAGE if wrap is unchanged else BOX, on_step=on_step, **stateless)
        with SubprocVecEnv(factories, on_failure="replay", workers=2) as envs:
            model = learn(build(PPO, wrap(envs), policy=policy, batch_size=80, n_epochs=1))
            return outcome(model), envs.pool.statistics().worker_deaths

    def observe(env):
        env.observation_space.seed(int(env.np_random.integers(2**31)))
        return env.observation_space.sample()

    stateless = {"observe": observe, "inform": lambda env: {}}
    expected, _ = trained(lambda env: None)
    killed = trained(when(once(tmp_path / "done", kill), index=1, episode=7, t=2))
    assert_close(killed, (expected, 1), rtol=0, atol=0)


def test_a_nan_in_a_worker_raises():
    factories = tasks(2, observe=lambda env: np.full(3, np.nan if env.episode == 2 else 1))
    with SubprocVecEnv(factories, workers=2) as envs:
        model = build(PPO, envs)
        with pytest.raises(ValueError, match="invalid values"):
            learn(model)


@pytest.mark.parametrize("rollouts", ["auto", "workers"])
def test_images_take_little_more_memory_than_the_buffer(rollouts):
    image = np.zeros((1, 128, 128), np.uint8)
    space = spaces.Box(0, 255, image.shape, np.uint8)
    with SubprocVecEnv(tasks(4, space, observe=lambda env: image), workers=2) as envs:
        model = build(PPO, envs, n_steps=1000, rollouts=rollouts, policy_kwargs={"net_arch": [4]})
        _, callback = model._setup_learn(1)
        tracemalloc.start()
        model.collect_rollouts(envs, callback, model.rollout_buffer, 1000)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert model.rollout_route == "workers"
    assert peak < 1.25 * model.rollout_buffer.observations.nbytes


def test_evaluation_on_a_plain_environment_warns_of_nothing(caplog):
    with stepwell.sb3.make_vec_env("CartPole-v1", 2) as envs:
        judge = callbacks.EvalCallback(Monitor(gym.make("CartPole-v1")), eval_freq=10, verbose=0)
        learn(build(PPO, envs), 1, judge)
    assert judge.best_mean_reward > 5
    assert not caplog.messages


def test_a_batched_simulator_is_stepped_as_it_is():
    def run(kind):
        simulator = gym.make_vec("CartPole-v1", 4, "sync", {"autoreset_mode": "SameStep"})
        model = learn(build(kind, stepwell.sb3.Sb3VecEnvWrapper(simulator)))
        return model.policy.state_dict()

    assert_close(run(PPO), run(STOCK["PPO"]))


def test_a_cnn_on_several_threads_keeps_them_and_gives_sb3s_bits(caplog):
    def run(kind):
        envs = in_workers(IMAGE) if kind is PPO else vec_env.DummyVecEnv(tasks(4, IMAGE))
        model = build(kind, envs, policy="CnnPolicy", batch_size=80, n_epochs=1)
        torch.set_num_threads(2)
        results = outcome(learn(model, 1)), torch.get_num_threads()
        torch.set_num_threads(1)
        envs.close()
        return results

    assert_close(run(PPO), run(STOCK["PPO"]), rtol=0, atol=0)
    assert not caplog.messages
