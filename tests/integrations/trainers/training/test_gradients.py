"""One update's gradients agree with autograd's, far from the policy that took the actions."""

import numpy as np
import pytest
from gymnasium import spaces

from tests.integrations.trainers.training.oracle import BOX, NARROW, STOCK, build, tasks

# isort: split
import torch
from stable_baselines3.common.vec_env import DummyVecEnv
from torch import nn

import stepwell.sb3

CHOICES = spaces.MultiDiscrete([2, 4])
CASES = {
    **{
        it.__name__: ("PPO", NARROW, {}, {"activation_fn": it})
        for it in (nn.Tanh, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.Sigmoid, nn.SiLU, nn.Identity)
    },
    "discrete": ("PPO", spaces.Discrete(4), {"clip_range_vf": 0.1}, {}),
    "several choices": ("A2C", CHOICES, {"normalize_advantage": True}, {}),
    "binary": ("PPO", spaces.MultiBinary(3), {"normalize_advantage": False}, {}),
    "masks": ("MaskablePPO", CHOICES, {}, {}),
    "masked binary": ("MaskablePPO", spaces.MultiBinary(3), {}, {}),
    "gSDE": ("PPO", NARROW, {"use_sde": True}, {}),
    "expln": ("A2C", NARROW, {"use_sde": True}, {"use_expln": True, "full_std": False}),
    "squashed": ("PPO", NARROW, {"use_sde": True}, {"squash_output": True, "log_std_init": -2}),
}


@pytest.mark.parametrize("case", CASES)
def test_each_gradient_is_autograds(case):
    name, space, chosen, of_policy = CASES[case]
    chosen |= {"ent_coef": 0.3, "max_grad_norm": np.inf}
    chosen |= {} if name == "A2C" else {"batch_size": 40, "n_epochs": 1}
    chosen |= {"policy_kwargs": {"net_arch": [9, 19], "ortho_init": False, **of_policy}}
    kinds = getattr(stepwell.sb3, name), STOCK[name]
    models = ours, stock = [build(it, DummyVecEnv(tasks(2, BOX, space)), **chosen) for it in kinds]
    _, callback = stock._setup_learn(100)
    stock.collect_rollouts(stock.env, callback, stock.rollout_buffer, stock.n_steps)
    ours.rollout_buffer, weights = stock.rollout_buffer, stock.policy.parameters_to_vector()
    weights += np.random.default_rng(0).normal(0, 0.08, len(weights))
    for model in models:
        model.policy.load_from_vector(weights.copy())
        model.train()

    assert ours.update_route == "fused"
    assert name == "A2C" or 0 < stock.logger.name_to_value["train/clip_fraction"] < 1
    for actual, expected in zip(ours.policy.parameters(), stock.policy.parameters(), strict=True):
        scale = expected.grad.abs().max().item()
        torch.testing.assert_close(actual.grad, expected.grad, rtol=0, atol=2e-5 * scale)
        assert scale > 0
