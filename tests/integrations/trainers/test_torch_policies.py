"""Rollouts and steps beside a policy in torch."""

from functools import partial

import gymnasium as gym
import numpy as np
import psutil
import pytest
from gymnasium import spaces

pytest.importorskip("stable_baselines3")

import torch

import stepwell
from stepwell._adapters import idle_threads
from stepwell.sb3 import SubprocVecEnv
from tests.support.envs import counters
from tests.support.scripts import run_python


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


@pytest.mark.parametrize(("ended", "spinning", "ends_them"), [(1, 2, True), (2, 1, False)])
def test_idle_threads_are_ended_while_that_is_faster(ended, spinning, ends_them, monkeypatch):
    clock, pauses = [0], []
    monkeypatch.setattr(idle_threads, "perf_counter", lambda: clock[0])
    threads = idle_threads.IdleThreads(pauses.append)

    def share_of_pauses(steps, ended, spinning):
        first = len(pauses)
        for step in range(steps):
            before = len(pauses)
            threads.before_step()
            is_ended = len(pauses) > before
            clock[0] += ended if is_ended else spinning
            clock[0] += 1000 * (step in (0, 64) and is_ended == ends_them)  # An update.
        return (len(pauses) - first) / steps

    assert round(share_of_pauses(4096, ended, spinning), 1) == ends_them
    assert round(share_of_pauses(4096, spinning, ended), 1) != ends_them


@pytest.mark.parametrize("kind", [SubprocVecEnv, stepwell.AsyncVectorEnv])
def test_a_step_ends_torchs_idle_threads_and_changes_no_bit(kind, request, caplog):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    matrix, seen = torch.randn(300, 300), []
    expected = (matrix @ matrix).tanh()
    with kind([partial(gym.make, "CartPole-v1")] * 2, workers=2) as envs:
        envs.reset()
        for _ in range(72):
            assert torch.equal((matrix @ matrix).tanh(), expected)
            seen += psutil.Process().threads()
            envs.step(np.zeros(2, int))
    # Each step of the second turn has ended a thread, and the next product has started another.
    assert len({it.id for it in seen}) >= len(seen) // 72 + 5
    assert torch.get_num_threads() == 2
    assert not caplog.messages


@pytest.mark.parametrize("first_import", ["import stepwell", ""])
def test_a_fork_of_a_process_with_torchs_threads_can_build_and_step(first_import, tmp_path):
    code = f"""
import multiprocessing, signal, gymnasium, torch
{first_import}

def trial():
    import stepwell
    signal.alarm(60)
    torch.set_num_threads(1)
    with stepwell.AsyncVectorEnv([lambda: gymnasium.make("CartPole-v1")] * 2, workers=2) as envs:
        envs.reset(seed=0)
        for _ in range(80):
            envs.step(envs.action_space.sample())

torch.set_num_threads(2)
torch.ones(1 << 20).tanh()
child = multiprocessing.get_context("fork").Process(target=trial)
child.start()
child.join()
print(child.exitcode)
"""
    assert run_python("-c", code, cwd=tmp_path) == ["0"]
