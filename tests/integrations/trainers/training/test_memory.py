"""Training holds no memory that it does not need."""

import copy

import numpy as np
import pytest
from gymnasium import spaces

from tests.integrations.trainers.training.oracle import BOX, assert_same_run, build, tasks
from tests.support.scripts import run_python

# isort: split
import torch
from stable_baselines3.common import vec_env

import stepwell.sb3

TRAIN_SAVE_AND_LOAD = """
import sys, torch, stepwell.sb3

for name in sys.argv[1:]:
    kind = getattr(stepwell.sb3, name)
    env = "Pendulum-v1" if name in ("SAC", "TD3") else "CartPole-v1"
    kind("MlpPolicy", env).learn(110).save("model")
    model = kind.load("model")
print("torch._dynamo" in sys.modules)
model.policy.optimizer.state_dict()
print("torch._dynamo" in sys.modules)
"""


def test_torchs_compiler_is_not_imported_and_its_optimisers_are_left_as_they_were(tmp_path):
    lines = run_python("-c", TRAIN_SAVE_AND_LOAD, "PPO", "A2C", "SAC", "TD3", "DQN", cwd=tmp_path)
    assert lines == ["False", "True"]


UPDATE_WITH_TORCH = """
import functools, sys, stable_baselines3, torch, stepwell.sb3

def run(library, name, patch=lambda optimizer: None):
    env = "Pendulum-v1" if name in ("SAC", "TD3") else "CartPole-v1"
    settings = {"policy_kwargs": {"net_arch": [4], "activation_fn": torch.nn.GELU}}
    settings |= {"n_steps": 32} if name in ("PPO", "A2C") else {"learning_starts": 20}
    model = getattr(library, name)("MlpPolicy", env, seed=0, device="cpu", **settings)
    optimizer, steps = getattr(model, "actor", model.policy).optimizer, []
    optimizer.register_step_post_hook(lambda *_: steps.append(torch.is_grad_enabled()))
    patch(optimizer)
    model.learn(32)
    return model.policy.parameters_to_vector().tolist(), steps, "step" in vars(optimizer)

def skip_steps(optimizer):
    optimizer.step = lambda: None

def skip_in_class(optimizer):
    class Skipping(type(optimizer)):
        step = optimizer.profile_hook_step(functools.wraps(optimizer.step)(lambda self: None))
    optimizer.__class__ = Skipping

cases = [(it,) for it in sys.argv[1:]] + [("A2C", skip_steps), ("A2C", skip_in_class)]
ours = [run(stepwell.sb3, *case) for case in cases]
print("torch._dynamo" in sys.modules, ours == [run(stable_baselines3, *case) for case in cases])
"""


def test_sb3s_own_updates_are_the_same_without_torchs_compiler(tmp_path):
    lines = run_python("-c", UPDATE_WITH_TORCH, "PPO", "A2C", "SAC", "TD3", "DQN", cwd=tmp_path)
    assert lines == ["False True"]


ROWS = spaces.Box(-1, 1, (2, 10_001))


def collected(kind, space, **settings):
    """Returns a model with a full buffer, of which one array has 4.8 MB, before its update."""
    envs = vec_env.DummyVecEnv(tasks(3, space))
    model = build(kind, envs, batch_size=2, n_epochs=1, **settings)
    _, callback = model._setup_learn(1)
    model.collect_rollouts(model.env, callback, model.rollout_buffer, model.n_steps)
    return model


@pytest.mark.parametrize("space", [ROWS, spaces.Dict(a=BOX, b=ROWS)], ids=["array", "dict"])
@pytest.mark.parametrize("activation", [torch.nn.Tanh, torch.nn.GELU], ids=["fused", "torch"])
def test_an_update_flattens_large_observations_without_a_second_copy(space, activation):
    settings = {"policy_kwargs": {"net_arch": [1], "activation_fn": activation}}

    def address(model):
        obs = model.rollout_buffer.observations
        return (obs if space is ROWS else obs["b"]).ctypes.data

    def run(kind):
        before = address(model := collected(kind, space, **settings))
        model.train()
        assert (address(model) == before) == (kind is stepwell.sb3.PPO)
        return model

    assert_same_run("PPO", run)


@pytest.mark.parametrize("keep", [lambda it: it, lambda it: it[1:], torch.from_numpy])
def test_observations_that_something_else_refers_to_are_left_as_they_are(keep):
    model = collected(stepwell.sb3.PPO, ROWS, policy_kwargs={"net_arch": [1]})
    kept = keep(model.rollout_buffer.observations)
    before = copy.deepcopy(kept)
    model.train()
    np.testing.assert_array_equal(kept, before)
