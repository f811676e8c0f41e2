"""The wrappers of Gymnasium, MO-Gymnasium and SB3 need no naming to survive a failure."""

import inspect
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces, wrappers

import stepwell
from stepwell import Pool, ReplayError
from tests.support.compare import assert_identical
from tests.support.envs import Counter, break_down, sample_observation
from tests.support.faults import kill
from tests.support.runs import SENSITIVE, play
from tests.support.skipping import needing
from tests.support.stateful import Hooked, saved

PICTURES = spaces.Box(0, 255, (4, 4, 3), np.uint8)


def pictures(marker, length):
    env = Counter(
        length=length,
        observation_space=PICTURES,
        action_space=spaces.Box(-1, 1, (1,)),
        observe=sample_observation,
        pay=lambda env: env.np_random.normal() + float(env.actions[-1][0]),
    )
    return Hooked(wrappers.TimeLimit(env, 20), marker, break_down)


def objectives(marker, length):
    def pay(env):
        return env.np_random.normal(size=2).astype(np.float32)

    env = pictures(marker, length)
    env.unwrapped.reward_space, env.unwrapped.pay = spaces.Box(-9, 9, (2,)), pay
    env.unwrapped.reward_dim = 2
    return env


def gymnasium_wrappers():
    arguments = {
        "ClipReward": (-1, 1),
        "DelayObservation": (2,),
        "DtypeObservation": (np.float32,),
        "FrameStackObservation": (3,),
        "RescaleAction": (np.float32(-2), np.float32(2)),
        "ReshapeObservation": ((48,),),
        "StickyAction": (0.5,),
        "TimeLimit": (2,),
    }
    plain = "Autoreset ClipAction FlattenObservation GrayscaleObservation MaxAndSkipObservation"
    plain += " NormalizeObservation NormalizeReward RecordEpisodeStatistics TimeAwareObservation"
    arguments |= dict.fromkeys(plain.split(), ())
    return [(pictures, getattr(wrappers, name), own) for name, own in arguments.items()]


def mo_wrappers():
    from mo_gymnasium import wrappers as mo

    return [
        (objectives, mo.LinearReward, (np.array([0.2, 0.8]),)),
        (objectives, mo.MONormalizeReward, (1,)),
        (objectives, mo.MOClipReward, (0, -1, 1)),
        (objectives, mo.MORecordEpisodeStatistics, ()),
        (objectives, mo.MOMaxAndSkipObservation, ()),
    ]


def sb3_wrappers():
    from stable_baselines3.common import atari_wrappers, monitor

    kinds = atari_wrappers.MaxAndSkipEnv, atari_wrappers.ClipRewardEnv, monitor.Monitor
    return [(pictures, kind, ()) for kind in kinds]


def draw_length(env):
    env.length = env.np_random.choice([1, 9])


def without_times(seen):
    for *_, infos in seen:
        for info in infos:
            info.get("episode", {}).pop("t", None)
    return seen


@pytest.mark.parametrize(
    "cases",
    [
        gymnasium_wrappers,
        needing("mo_gymnasium", mo_wrappers),
        needing("stable_baselines3", sb3_wrappers),
    ],
)
def test_a_replay_and_a_checkpoint_change_no_bit(cases, tmp_path, caplog):
    for base, kind, arguments in cases():

        def make(marker, base=base, kind=kind, arguments=arguments):
            env = base(marker, 5)
            # Some episodes end within one skip, and so show frames of the one before.
            env.unwrapped.on_reset = draw_length
            return kind(env, *arguments)

        vector_rewards = base is objectives and kind.__name__ != "LinearReward"
        options = {"workers": 0, "on_failure": "replay", "vector_rewards": vector_rewards}
        with (
            Pool([partial(make, tmp_path / "fail")], **options) as pool,
            Pool([partial(make, None)], **options) as calm,
        ):
            for number in range(8):
                seed = None if number else 0
                assert_identical(*(without_times(play(it, 5, seed)) for it in (pool, calm)), kind)
                (tmp_path / "fail").touch() if number % 2 == 0 else pool.restore(saved(pool))
            assert pool.statistics().replays == (4,), kind
    assert not [it for it in caplog.messages if "Counter." not in it and "Replaying" not in it]


def test_no_wrapper_of_gymnasium_has_been_overlooked():
    checked = {kind.__name__ for _, kind, _ in gymnasium_wrappers()} | {"RecordVideo"}
    # These change one value by a function, or only check, convert or draw.
    stateless = ("Add", "Array", "Discretize", "Filter", "Human", "Jax", "Numpy", "Obstruct")
    stateless += (
        "OrderEnforcing",
        "Passive",
        "Res",
        "Transform",
        "Atari",
        "Repeat",
        "RenderCollection",
    )
    names = {name for name in wrappers.__all__ if not name.startswith(stateless)} - checked
    assert [name for name in names if inspect.isclass(getattr(wrappers, name))] == []


def filmed(folder, *failure):
    env = Hooked(Counter(length=3, render_mode="rgb_array", **SENSITIVE), *failure)
    env.unwrapped.render = lambda: np.full((16, 16, 3), env.unwrapped.np_random.integers(255), "u1")
    return wrappers.RecordVideo(env, str(folder), episode_trigger=lambda episode: True)


def videos(folder, hook, on_failure):
    marker = folder.with_suffix(".fail")
    with Pool([partial(filmed, folder, marker, hook)], workers=1, on_failure=on_failure) as pool:
        play(pool, 9, seed=0)
        if hook:
            marker.touch()
        play(pool, 9)
    return {path.name: path.read_bytes() for path in sorted(folder.iterdir())}


@pytest.mark.needs(package="moviepy")
@pytest.mark.parametrize("hook", [break_down, kill])
def test_videos_are_kept_and_a_replay_writes_the_same_ones(hook, tmp_path):
    calm = videos(tmp_path / "calm", None, "replay")
    assert len(set(calm.values())) == 5
    assert videos(tmp_path / "replayed", hook, "replay") == calm
    restarted = videos(tmp_path / "restarted", hook, "restart")
    assert list(restarted.items())[:2] == list(calm.items())[:2]
    assert len(restarted) == (4 if hook is kill else 5)


@pytest.mark.needs(package="mo_gymnasium")
def test_multi_objective_statistics_are_in_a_state_dict():
    from mo_gymnasium.wrappers.vector import MORecordEpisodeStatistics

    def last_episode(envs, steps):
        infos = [envs.step(np.zeros((2, 1), np.float32))[-1] for _ in range(steps)][-1]
        envs.close()
        return [infos["episode"][key] for key in ("r", "dr", "l")]

    env_fns = [partial(objectives, None, 5)] * 2
    envs, other = (
        MORecordEpisodeStatistics(stepwell.MOAsyncVectorEnv(env_fns, workers=0, journal=True), 0.5)
        for _ in range(2)
    )
    envs.reset(seed=0)
    envs.step(np.zeros((2, 1), np.float32))
    stepwell.load_state_dict(other, stepwell.state_dict(envs))
    assert_identical(last_episode(other, 4), last_episode(envs, 4))


@pytest.mark.needs(package="mpe2")
def test_agents_as_rows_go_on_from_a_state_dict():
    from mpe2.simple_spread.simple_spread import parallel_env

    envs, other = (
        stepwell.MultiAgentVectorEnv([parallel_env] * 2, workers=0, journal=True).agents_as_rows()
        for _ in range(2)
    )
    envs.reset(seed=0)
    envs.action_space.seed(0)
    actions = [envs.action_space.sample() for _ in range(12)]
    obs = [envs.step(each)[0] for each in actions[:3]][-1]
    assert_identical(stepwell.load_state_dict(other, stepwell.state_dict(envs)), obs)
    assert_identical(*([it.step(each)[:4] for each in actions[3:]] for it in (other, envs)))
    envs.close()
    other.close()


@pytest.mark.needs(package="ale_py")
def test_an_emulator_that_does_not_repeat_is_an_error_with_the_remedy():
    with Pool([partial(gym.make, "ale_py:ALE/Pong-v5")], workers=0, journal=True) as pool:
        for seed in 0, None:
            pool.reset(seed=seed)
            pool.step_many(np.random.default_rng(0).integers(6, size=(100, 1)))
        with pytest.raises(ReplayError, match='pass seeding="episode"'):
            pool.restore(saved(pool))
