"""Each example runs, briefly, and shows in its last line that it got somewhere."""

import re

import pytest

from tests.support.scripts import ROOT, run_python
from tests.support.skipping import needing

EXAMPLES = sorted((ROOT / "examples").glob("*.py"))
NEEDS = {
    "two_halves": "numpy",
    "planner": "numpy",
    "grpo_collect": "numpy",
    "self_play": "pettingzoo",
    "sb3_ppo": "stable_baselines3",
    "sb3_quick_start": "stable_baselines3",
    "sb3_compare": "stable_baselines3",
    "sb3_sac": "stable_baselines3",
    "sb3_resume": "stable_baselines3",
    "cleanrl_ppo": "torch",
    "collect_ppo": "torch",
    "morl_baselines_ppo": "morl_baselines",
    "torchrl_collect": "torchrl",
}
STEPS = {
    "self_play": 80_000,
    "collect_ppo": 8192,
    "planner": 200,
    "sb3_ppo": 4096,
    "sb3_resume": 8192,
    "sb3_sac": 300,
}
SIZES = {"grpo_collect": "--groups=40"}


@pytest.mark.parametrize(
    "path", [needing(NEEDS[path.stem], path) for path in EXAMPLES], ids=lambda p: p.stem
)
def test_an_example_runs(path, tmp_path):
    offline = {"WANDB_MODE": "disabled", "WANDB_ERROR_REPORTING": "false"}
    size = SIZES.get(path.stem, f"--steps={STEPS.get(path.stem, 2048)}")
    lines = run_python(path, size, cwd=tmp_path, variables=offline)
    assert re.search(r"\b[1-9]\d* episodes", lines[-1])
    if path.stem == "self_play":
        won, lost = map(int, re.findall(r"(\d+)%", lines[-1]))
        assert won > 2 * lost  # A random player would win as often as it loses.
