"""Each example runs, briefly, and shows in its last line that it got somewhere."""

import importlib.util
import re

import pytest

from tests.support.scripts import ROOT, run_python

NEEDS = {
    "two_halves": "numpy",
    "sb3_ppo": "stable_baselines3",
    "cleanrl_ppo": "torch",
    "morl_baselines_ppo": "morl_baselines",
    "torchrl_collect": "torchrl",
}


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda p: p.stem)
def test_an_example_runs(path, tmp_path):
    if not importlib.util.find_spec(NEEDS[path.stem]):
        pytest.skip(f"needs {NEEDS[path.stem]}")
    offline = {"WANDB_MODE": "disabled", "WANDB_ERROR_REPORTING": "false"}
    lines = run_python(path, "--steps", 2048, cwd=tmp_path, variables=offline)
    assert re.search(r"\b[1-9]\d* episodes", lines[-1])
