"""Rollouts and steps beside a policy in torch."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

pytest.importorskip("stable_baselines3")

import torch

import stepwell
from stepwell._adapters import spinning_threads
from stepwell.sb3 import SubprocVecEnv
from tests.support.envs import counters


def test_a_torch_policy_may_take_and_return_tensors():
    generator, cell = torch.Generator().manual_seed(0), torch.nn.GRUCell(3, 2)

    def policy(obs, env_ids, episode_start, state):
        state = cell(torch.as_tensor(obs).float(), state).detach()
        noise = torch.rand(len(obs), 2, generator=generator)
        return stepwell.PolicyOutput(state + noise, {"noise": noise}, state)

    with stepwell.Pool(counters(action_space=spaces.Box(-9, 9, (2,))), workers=2) as pool:
        pool.reset(seed=0)
        rollout = pool.collect(policy, 3, env_ids=[3, 0, 2], state=torch.zeros(3, 2))
    assert len(np.unique(rollout.record["noise"])) == 18
    last = rollout.actions[-1] - rollout.record["noise"][-1]
    np.testing.assert_allclose(rollout.state.numpy(), last, atol=1e-6)


@pytest.mark.parametrize(
    ("threads", "policy", "lines"), [(2, "active", 1), (2, "passive", 0), (1, "active", 0)]
)
def test_spinning_threads_are_reported_once_and_only_if_they_spin(
    threads, policy, lines, monkeypatch, caplog, request
):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    monkeypatch.setenv("OMP_WAIT_POLICY", policy)
    monkeypatch.setattr(spinning_threads, "usable_cores", lambda: 2)
    monkeypatch.setattr(SubprocVecEnv, "warns_of_spinning", True)
    spinning_threads._log_remedy.cache_clear()
    for _ in range(2):
        with SubprocVecEnv([partial(gym.make, "CartPole-v1")] * 2, workers=2) as envs:
            torch.set_num_threads(threads)
            envs.reset()
            envs.step(np.zeros(2, int))
    assert ["torch.set_num_threads(1)" in line for line in caplog.messages] == [True] * lines
