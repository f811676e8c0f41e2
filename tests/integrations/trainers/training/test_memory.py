"""Training holds no memory that it does not need."""

import pytest

from tests.support.scripts import run_python

pytest.importorskip("stable_baselines3")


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
