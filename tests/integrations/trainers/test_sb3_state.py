"""SB3's monitors, vector wrappers and `learn`, through failures and checkpoints."""

import io
import os
import pickle
import signal
import sys
import time
from contextlib import nullcontext
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

pytest.importorskip("stable_baselines3")

import stable_baselines3 as sb3
import torch
from stable_baselines3.common import vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.utils import set_random_seed

import stepwell
import stepwell.sb3
from stepwell import Pool
from stepwell.sb3 import SubprocVecEnv
from tests.support.compare import assert_identical
from tests.support.envs import Counter, break_down, sample_observation, when
from tests.support.faults import kill
from tests.support.jobs import episodes_in
from tests.support.stateful import pendulum, run, saved, torques


def monitored(folder, index, *failure, **arguments):
    return Monitor(pendulum(*failure), str(folder / str(index)), **arguments)


def monitors(folder, *failure, **arguments):
    """Two environments, of which the second can fail."""
    return [partial(monitored, folder, it, *failure * it, **arguments) for it in range(2)]


def calm_episodes(folder, steps, **options):
    with Pool(monitors(folder / "calm"), workers=0, **options) as pool:
        pool.reset(seed=0)
        run(pool, range(steps))
        return episodes_in(folder / "calm"), pool.call("get_episode_rewards")


@pytest.mark.parametrize("autoreset_mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("at", ["step", "reset"])
@pytest.mark.parametrize(
    ("hook", "options"),
    [
        (break_down, {"workers": 0}),
        (kill, {"workers": 1}),
        (kill, {"workers": 2, "recycle_after": 2}),
    ],
)
def test_a_replay_leaves_each_episode_in_the_file_once(hook, options, at, autoreset_mode, tmp_path):
    marker = tmp_path / "fail"
    options = {"on_failure": "replay", "autoreset_mode": autoreset_mode, **options}
    with Pool(monitors(tmp_path, marker, hook, at), **options) as pool:
        pool.reset(seed=0)
        # At 14 and 22, in one mode each, the first environment has just written a row.
        run(pool, range(44), lambda step: step in (7, 14, 22, 33) and marker.touch())
        assert pool.statistics().replays[1] == 4
        seen = episodes_in(tmp_path), pool.call("get_episode_rewards")
        assert pool.call("get_total_steps") == (44 if autoreset_mode == "SameStep" else 37,) * 2
    assert seen == calm_episodes(tmp_path, 44, autoreset_mode=autoreset_mode)
    times = np.loadtxt(tmp_path / "1.monitor.csv", delimiter=",", skiprows=2, usecols=2)
    assert (np.diff(times) > 0).all()


@pytest.mark.parametrize("on_failure", ["raise", "restart"])
def test_a_new_worker_keeps_the_rows(on_failure, tmp_path):
    marker = tmp_path / "fail"
    with Pool(monitors(tmp_path, marker, kill), workers=1, on_failure=on_failure) as pool:
        pool.reset(seed=0)
        run(pool, range(20))
        before = (tmp_path / "1.monitor.csv").read_text()
        marker.touch()
        with pytest.raises(stepwell.WorkerDiedError) if on_failure == "raise" else nullcontext():
            run(pool, [0])
        pool.reset()
        run(pool, range(5))
    assert (tmp_path / "1.monitor.csv").read_text().startswith(before)
    assert list(map(len, episodes_in(tmp_path))) == [4, 4]


@pytest.mark.parametrize("steps", [17, 20])
@pytest.mark.parametrize("appends", [False, True])
def test_a_job_that_resumes_has_each_episode_in_the_file_once(appends, steps, tmp_path):
    with Pool(monitors(tmp_path), workers=0, journal=True) as pool:
        pool.reset(seed=0)
        run(pool, range(steps))
        file = saved(pool)
        run(pool, range(steps, 30))
    with Pool(monitors(tmp_path, override_existing=not appends), workers=0, journal=True) as pool:
        pool.restore(file)
        run(pool, range(steps, 44))
        assert (episodes_in(tmp_path), pool.call("get_episode_rewards")) == calm_episodes(
            tmp_path, 44
        )


def test_a_job_with_another_folder_leaves_the_old_one_alone(tmp_path):
    with Pool(monitors(tmp_path / "old"), workers=0, journal=True) as pool:
        pool.reset(seed=0)
        run(pool, range(20))
        file = saved(pool)
    with Pool(monitors(tmp_path / "new"), workers=0, journal=True) as pool:
        pool.restore(file)
        run(pool, range(4))
    assert [len(episodes_in(tmp_path / name)[0]) for name in ("old", "new")] == [3, 1]


def test_loading_a_snapshot_writes_no_row(tmp_path):
    with Pool(monitors(tmp_path, allow_early_resets=False), workers=0, journal=True) as pool:
        pool.reset(seed=0)
        run(pool, range(2))
        running = pool.snapshot(0)
        run(pool, range(3))
        for snapshot in pool.snapshot(0), running, running:
            pool.load_snapshot(snapshot)
        assert list(map(len, episodes_in(tmp_path))) == [1, 1]
        run(pool, range(9))
        assert list(map(len, episodes_in(tmp_path))) == [3, 3]


def stack(folder):
    envs = SubprocVecEnv([pendulum] * 3, workers=0, journal=True)
    envs = vec_env.VecMonitor(vec_env.VecCheckNan(envs), str(folder / "all"))
    return vec_env.VecFrameStack(vec_env.VecNormalize(envs), 3)


def pictures(folder):
    space = spaces.Dict(
        screen=spaces.Box(0, 255, (8, 8, 3), np.uint8), speed=spaces.Box(0, 1, (2,))
    )
    make = partial(
        Counter,
        0,
        5,
        observation_space=space,
        observe=sample_observation,
        action_space=spaces.Box(-1, 1, (1,)),
    )
    envs = vec_env.VecFrameStack(SubprocVecEnv([make] * 3, workers=0, journal=True), 2)
    return vec_env.VecTransposeImage(vec_env.VecNormalize(envs, norm_obs_keys=["speed"]))


def steps(envs, count):
    seen = [envs.step(torques(step, 3)) for step in range(count)]
    for *_, infos in seen:
        for info in infos:
            info.get("episode", {}).pop("t", None)
    return seen


def through_torch(state):
    file = io.BytesIO()
    torch.save({"envs": state}, file)
    file.seek(0)
    return torch.load(file, weights_only=True)["envs"]


@pytest.mark.parametrize("build", [stack, pictures])
def test_vector_wrappers_go_on_alike(build, tmp_path):
    envs = build(tmp_path)
    envs.reset()
    obs = steps(envs, 12)[-1][0]
    state = through_torch(stepwell.state_dict(envs))
    expected, rows = steps(envs, 12), episodes_in(tmp_path)
    envs.close()
    other = build(tmp_path)
    assert_identical(stepwell.load_state_dict(other, state), obs)
    assert_identical(steps(other, 12), expected)
    assert episodes_in(tmp_path) == rows
    other.close()


def bare(folder):
    return SubprocVecEnv([pendulum] * 3, workers=0, journal=True)


@pytest.mark.parametrize("build", [stack, bare])
@pytest.mark.parametrize("algorithm", [sb3.A2C, stepwell.sb3.A2C])
def test_learn_goes_on_without_a_reset(algorithm, build, tmp_path):
    def learn_more(model):
        set_random_seed(1)
        model.learn(63, reset_num_timesteps=False).env.close()
        return {name: it.numpy() for name, it in model.policy.state_dict().items()}

    envs = build(tmp_path)
    model = algorithm("MlpPolicy", envs, n_steps=7, seed=0, device="cpu").learn(42)
    model.save(tmp_path / "model")
    state = stepwell.state_dict(envs)
    expected = learn_more(model)
    envs = build(tmp_path)
    stepwell.load_state_dict(envs, state)
    assert_identical(learn_more(algorithm.load(tmp_path / "model", envs, device="cpu")), expected)


@pytest.mark.parametrize("wrap", [lambda envs: envs, vec_env.VecNormalize])
def test_only_the_first_reset_after_a_restore_goes_on(wrap):
    envs = wrap(SubprocVecEnv([partial(gym.make, "CartPole-v1")], workers=0, journal=True))
    envs.reset()
    obs = stepwell.load_state_dict(envs, stepwell.state_dict(envs))
    assert (envs.reset() == obs).all()
    assert (envs.reset() != obs).all()
    stepwell.load_state_dict(envs, stepwell.state_dict(envs))
    envs.step([0])
    stepped = envs.pool.observe()
    envs.reset()
    assert (envs.pool.observe() != stepped).all()
    branched = envs.pool.load_snapshot(envs.pool.snapshot(0)).obs
    envs.reset()
    assert (envs.pool.observe() != branched).all()
    envs.close()


def test_a_normaliser_can_be_saved_straight_after_a_load():
    with SubprocVecEnv([pendulum], workers=0, journal=True) as inner:
        envs = vec_env.VecNormalize(inner)
        envs.reset()
        stepwell.load_state_dict(envs, stepwell.state_dict(envs))
        copy = pickle.loads(pickle.dumps(envs))
        copy.set_venv(inner)
        copy.reset()
        assert round(copy.obs_rms.count) == round(envs.obs_rms.count) + 1


def test_rows_from_before_a_load_are_kept_after_the_saved_ones(tmp_path):
    with Pool(monitors(tmp_path), workers=0, journal=True) as pool:
        pool.reset(seed=0)
        run(pool, range(20))
        file, earlier = saved(pool), episodes_in(tmp_path)
    with Pool(monitors(tmp_path), workers=0, journal=True) as pool:
        pool.reset(seed=9)
        run(pool, range(5))
        warm_up = episodes_in(tmp_path)
        pool.restore(file)
    assert episodes_in(tmp_path) == [old + new for old, new in zip(earlier, warm_up, strict=True)]


def test_a_replay_that_goes_otherwise_writes_no_row(tmp_path):
    lengths = iter([9, 2, 9])

    def make():
        env = pendulum(tmp_path / "fail", break_down, length=next(lengths))
        return Monitor(env, str(tmp_path / "0"))

    with Pool([make], workers=0, on_failure="replay") as pool:
        pool.reset(seed=0)
        run(pool, range(6), lambda step: step == 5 and (tmp_path / "fail").touch())
        assert pool.statistics().restarts == (1,)
    assert episodes_in(tmp_path) == [[]]


def test_vec_monitor_repeats_no_row_after_a_roll_back(tmp_path):
    envs = stack(tmp_path)
    envs.reset()
    state = stepwell.state_dict(envs)
    steps(envs, 10)
    stepwell.load_state_dict(envs, state)
    steps(envs, 15)
    envs.close()
    assert list(map(len, episodes_in(tmp_path))) == [9]


@pytest.mark.parametrize("norm_obs", [False, True])
def test_the_state_of_another_normaliser_changes_nothing(norm_obs):
    with bare(None) as first, bare(None) as second:
        source = vec_env.VecNormalize(first, norm_obs=not norm_obs)
        envs = vec_env.VecNormalize(second, norm_obs=norm_obs)
        source.reset()
        envs.reset()
        with pytest.raises(ValueError, match=r"VecNormalize\.obs_rms has another form"):
            stepwell.load_state_dict(envs, stepwell.state_dict(source))
        assert_identical(second.pool.observe(), envs.old_obs)


@pytest.mark.parametrize("saves_in", ["handler", "finally"])
def test_a_signal_in_a_step_saves_its_outcome(saves_in):
    caller, states = os.getpid(), []

    def interrupt(env):
        os.kill(caller, signal.SIGTERM)
        time.sleep(0.3)

    def handler(number, frame):
        if saves_in == "handler":
            states.append(stepwell.state_dict(envs))
        sys.exit()

    def train():
        try:
            for _ in range(9):
                envs.step(np.zeros(1, int))
        finally:
            if saves_in == "finally":
                states.append(stepwell.state_dict(envs))

    def build(**hooks):
        inner = SubprocVecEnv([partial(Counter, 0, 9, **hooks)], journal=True)
        return vec_env.VecNormalize(inner, norm_obs=False)

    envs, other = build(on_step=when(interrupt, t=3)), build()
    envs.reset()
    former = signal.signal(signal.SIGTERM, handler)
    with pytest.raises(SystemExit):
        train()
    signal.signal(signal.SIGTERM, former)
    assert stepwell.load_state_dict(other, states[0]).tolist() == [[0, 0, 3]]
    envs.close()
    other.close()


def test_a_state_dict_holds_the_running_totals_of_a_batched_simulator():
    def build():
        envs = stepwell.SyncVectorEnv([pendulum] * 2, autoreset_mode="SameStep", journal=True)
        return stepwell.sb3.Sb3VecEnvWrapper(envs)

    with build() as first, build() as second:
        first.reset()
        for _ in range(3):
            first.step(np.ones((2, 1), np.float32))
        stepwell.load_state_dict(second, stepwell.state_dict(first))
        assert second.get_episode_lengths() == [3, 3]
        assert second.get_episode_rewards() == first.get_episode_rewards()
