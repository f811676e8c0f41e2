"""`make_vec_env` keeps what SB3's shares between a script and its environments."""

import inspect
import os

import gymnasium as gym
import pytest

pytest.importorskip("stable_baselines3")

import stable_baselines3 as sb3
from stable_baselines3.common import env_util
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecNormalize

from stepwell.sb3 import PPO, SubprocVecEnv, make_vec_env
from tests.support.envs import Counter, noop


class Taught(Counter):
    def __init__(self, curriculum=None, render_mode=None):
        super().__init__(length=100, pay=lambda env: env.curriculum["pay"])
        self.curriculum = curriculum or {"pay": 0.0}


class Teaches(gym.RewardWrapper):
    def __init__(self, env, curriculum):
        super().__init__(env)
        self.curriculum = curriculum

    def reward(self, reward):
        return self.curriculum["pay"]


class OnStep(BaseCallback):
    def __init__(self, function):
        super().__init__()
        self.function, self.rewards = function, []

    def _on_step(self):
        self.rewards.append(self.locals["rewards"].tolist())
        self.function(self)
        return True


def rewards_of(algorithm, envs, function):
    callback = OnStep(function)
    algorithm("MlpPolicy", envs, n_steps=4, batch_size=8, n_epochs=1, device="cpu").learn(
        16, callback
    )
    envs.close()
    return callback.rewards


def is_in_the_caller(envs):
    with envs:
        return envs.pool.map(lambda env: os.getpid())[0] == os.getpid()


@pytest.mark.parametrize("way", ["env_kwargs", "wrapper_kwargs", "closure"])
def test_environments_see_a_callback_change_their_curriculum(way, caplog):
    curriculum = {"pay": 0.0}
    arguments = {
        "env_kwargs": {"env_id": Taught, "env_kwargs": {"curriculum": curriculum}},
        "wrapper_kwargs": {
            "env_id": "CartPole-v1",
            "wrapper_class": Teaches,
            "wrapper_kwargs": {"curriculum": curriculum},
        },
        "closure": {"env_id": lambda: Taught(curriculum)},
    }
    envs = make_vec_env(n_envs=2, **arguments[way])
    rewards = rewards_of(PPO, envs, lambda callback: curriculum.update(pay=callback.n_calls))
    assert rewards == [[step, step] for step in range(8)]
    (message,) = caplog.messages
    assert 'vec_env_kwargs={"workers": "auto"}' in message


def test_in_the_caller_envs_has_the_objects_and_values_reach_them_by_reference():
    first, second = {"pay": 1.0}, {"pay": 2.0}
    with make_vec_env(Taught, 2, env_kwargs={"curriculum": first}) as envs:
        envs.reset()
        envs.set_attr("curriculum", second, 0)
        envs.envs[1] = gym.wrappers.TransformReward(envs.envs[1], lambda reward: -reward)
        second["pay"] = 3.0
        assert envs.step(noop(2))[1].tolist() == [3, -1]
    assert envs.envs[1].unwrapped.curriculum is first


def test_workers_are_used_if_nothing_is_shared_or_if_they_are_asked_for(monkeypatch, caplog):
    shared = {"env_kwargs": {"curriculum": {"pay": 1.0}}}
    # `gymnasium.make` copies a spec's arguments for each environment.
    spec = gym.envs.registration.EnvSpec("Taught-v0", Taught, kwargs=shared["env_kwargs"])
    monkeypatch.setitem(gym.registry, spec.id, spec)
    assert not is_in_the_caller(make_vec_env("Taught-v0"))
    assert not is_in_the_caller(make_vec_env("Pendulum-v1", env_kwargs={"g": 1.6}))
    assert not is_in_the_caller(make_vec_env(Taught, **shared, vec_env_cls=SubprocVecEnv))
    assert not is_in_the_caller(make_vec_env(Taught, **shared, vec_env_kwargs={"workers": "auto"}))
    assert not caplog.messages


def test_a_callback_uses_envs_in_workers_under_a_normaliser():
    def run(make):
        seen = []

        def teach(callback):
            outer = callback.training_env.envs[1]
            env = outer.unwrapped
            seen.append((env.t, isinstance(outer, Monitor), outer.get_total_steps()))
            env.curriculum["pay"] += 1
            env.length = 6

        envs = VecNormalize(make(Taught, 2), norm_reward=False)
        return rewards_of(sb3.PPO, envs, teach), seen

    assert not is_in_the_caller(make_vec_env(Taught))
    rewards, seen = run(make_vec_env)
    assert (rewards, seen) == run(env_util.make_vec_env)
    assert rewards[-1] == [0, 7]


def test_make_vec_env_takes_sb3s_arguments():
    def defaults(function):
        return [(it.name, it.default) for it in inspect.signature(function).parameters.values()]

    assert defaults(make_vec_env) == defaults(env_util.make_vec_env)
