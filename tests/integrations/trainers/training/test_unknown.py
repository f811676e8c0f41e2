"""What is not known to be right takes SB3's own code, and the log says why."""

import inspect
import logging

import numpy as np
import pytest
from gymnasium import spaces

from tests.integrations.trainers.training.oracle import (
    BOX,
    IMAGE,
    STOCK,
    assert_close,
    assert_same_run,
    build,
    learn,
    outcome,
    tasks,
)

# isort: split
import stable_baselines3 as sb3
import torch
from stable_baselines3.common import vec_env
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike

import stepwell.sb3
from stepwell._training import versions
from stepwell.sb3 import PPO


class Greedy(ActorCriticPolicy):
    def forward(self, obs, deterministic=False):
        return super().forward(obs, True)


class Initialised(ActorCriticPolicy):
    def _build(self, schedule):
        super()._build(schedule)
        self.action_net.bias.data += 1


class Halving(RolloutBuffer):
    def add(self, obs, action, reward, *others):
        super().add(obs, action, reward / 2, *others)


class Pessimistic(RolloutBuffer):
    def compute_returns_and_advantage(self, last_values, dones):
        super().compute_returns_and_advantage(last_values.clamp(max=0), dones)


class Reversing(RolloutBuffer):
    def get(self, batch_size=None):
        yield from list(super().get(batch_size))[::-1]


def policy(**keywords):
    return {"policy_kwargs": keywords}


# The arguments, the reason, and whether the rollouts and the updates are SB3's own.
CASES = {
    "forward": ({"policy": Greedy}, "Greedy has its own forward", True, True),
    "activation": (policy(activation_fn=torch.nn.GELU), "has a GELU", True, True),
    "CNN": ({"policy": "CnnPolicy"}, "a NatureCNN in place of a FlattenExtractor", True, True),
    "optimiser": (policy(optimizer_class=RMSpropTFLike), "is RMSpropTFLike", False, True),
    "add": ({"rollout_buffer_class": Halving}, "are known", False, False),
    "get": ({"rollout_buffer_class": Reversing}, "Reversing has its own get", False, True),
    "advantages": ({"rollout_buffer_class": Pessimistic}, "are known", False, False),
    "construction": ({"policy": Initialised}, "are known", False, False),
}


@pytest.mark.parametrize("case", CASES)
def test_the_run_is_the_same_and_the_log_has_the_reason_once(case, caplog):
    chosen, reason, own_rollouts, own_updates = CASES[case]
    caplog.set_level(logging.INFO, "stepwell")

    def run(kind):
        envs = vec_env.DummyVecEnv(tasks(2, IMAGE if case == "CNN" else BOX))
        model = build(kind, envs, **chosen)
        assert getattr(model, "update_route", route) == route
        assert not model.policy.optimizer.state
        return learn(model, 2), model.predict(model._last_obs)

    route = "torch" if own_updates else "fused"
    assert assert_same_run("PPO", run).update_route == route
    rollouts, updates = caplog.messages
    assert ("SB3's own loop" in rollouts, reason in rollouts + updates) == (own_rollouts, True)
    assert {it.levelname for it in caplog.records} == {"INFO"}


def test_a_subclass_keeps_its_own_methods_and_so_does_another_base():
    class Twice(sb3.PPO):
        def train(self):
            super().train()
            super().train()

    class Ours(PPO):
        def train(self):
            super().train()
            super().train()

    class Both(PPO, Twice):
        pass

    expected = outcome(learn(build(Twice)))
    for kind, route in (Ours, "fused"), (Both, "torch"):
        model = learn(build(kind))
        assert_close(outcome(model), expected)
        assert model.update_route == route


def test_a_patch_of_the_optimiser_counts_though_torch_has_wrapped_it(monkeypatch):
    monkeypatch.setattr(torch.optim.Adam, "step", lambda self: None)
    assert assert_same_run("PPO", lambda kind: learn(build(kind))).update_route == "torch"


ROW = spaces.Box(0, 9, (1, 2))


class Doubling(vec_env.VecEnvWrapper):
    def reset(self):
        return self.venv.reset() * 2

    def step_wait(self):
        obs, *rest = self.venv.step_wait()
        return obs * 2, *rest


class Shifting(vec_env.VecNormalize):
    def _normalize_obs(self, obs, obs_rms):
        return obs - obs_rms.mean


class Paying(vec_env.DummyVecEnv):
    def step_wait(self):
        obs, rewards, *rest = super().step_wait()
        return obs, rewards + 1, *rest


@pytest.mark.parametrize(
    "make",
    [
        lambda: Doubling(vec_env.VecNormalize(vec_env.DummyVecEnv(tasks()))),
        lambda: Doubling(stepwell.sb3.SubprocVecEnv(tasks(), workers=2)),
        lambda: Shifting(Paying(tasks())),
        lambda: vec_env.VecNormalize(vec_env.DummyVecEnv(tasks()), clip_obs=np.array([1, 2, 3])),
        lambda: vec_env.VecNormalize(vec_env.DummyVecEnv(tasks()), clip_reward=np.array([1, 2])),
        lambda: vec_env.VecNormalize(
            vec_env.DummyVecEnv(tasks(2, ROW, observe=lambda env: [env.t, 1]))
        ),
        lambda: vec_env.SubprocVecEnv(tasks(), "fork"),
    ],
)
def test_any_vec_env_keeps_its_own_code(make):
    model = assert_same_run("PPO", lambda kind: learn(build(kind, make())))
    assert (model.rollout_route, model.update_route) == ("lock step", "fused")


@pytest.mark.parametrize("name", STOCK)
def test_the_arguments_are_sb3s_and_one_more(name):
    ours, theirs = (inspect.signature(it) for it in (getattr(stepwell.sb3, name), STOCK[name]))
    *same, last = ours.parameters.values()
    assert (same, last.name, last.default) == ([*theirs.parameters.values()], "rollouts", "auto")
    with pytest.raises(ValueError, match='rollouts must be "auto" or "workers", not \'caller\''):
        getattr(stepwell.sb3, name)("MlpPolicy", "CartPole-v1", rollouts="caller")


def test_an_environment_without_masks_gets_the_error_of_sb3_contrib():
    with pytest.raises(ValueError, match="does not support action masking"):
        stepwell.sb3.MaskablePPO("MlpPolicy", "CartPole-v1").learn(1)


@pytest.fixture
def _untested(monkeypatch):
    monkeypatch.setattr(versions, "_obstacles", {})
    monkeypatch.setitem(versions.TESTED, "torch", set())


def discrete(kind):
    return learn(build(kind, vec_env.DummyVecEnv(tasks(2, BOX, spaces.Discrete(3)))))


@pytest.mark.usefixtures("_untested")
@pytest.mark.parametrize("name", STOCK)
def test_an_untested_torch_is_tried_and_the_trial_leaves_no_trace(name, caplog):
    assert assert_same_run(name, discrete).update_route == "fused"
    assert not caplog.messages


@pytest.mark.usefixtures("_untested")
def test_a_torch_that_draws_otherwise_gets_sb3s_own_code(monkeypatch, caplog):
    def by_sums(probs, count, replacement):
        return (probs.cumsum(1)[:, :-1] < torch.rand(len(probs), 1)).sum(1, keepdim=True)

    monkeypatch.setattr(torch, "multinomial", by_sums)
    assert assert_same_run("PPO", discrete).update_route == "torch"
    (warning,) = caplog.messages
    assert "a trial with torch" in warning


@pytest.mark.usefixtures("_untested")
def test_a_new_series_of_sb3_gets_its_own_code(monkeypatch, caplog):
    monkeypatch.setattr(sb3, "__version__", "2.99.0a1")
    assert assert_same_run("A2C", discrete).update_route == "torch"
    (warning,) = caplog.messages
    assert "stable_baselines3 2.99.0a1" in warning


def test_predict_is_sb3s_only_for_as_long_as_autocast_is_on():
    model = build(PPO)
    with torch.autocast("cpu"):
        assert model._policy_to_predict() is None
    assert model._policy_to_predict() is not None
