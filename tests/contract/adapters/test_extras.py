"""A module whose trainer is not installed names the extra that brings it."""

import pytest

from tests.support.scripts import run_python

SCRIPT = """
import sys
sys.modules.update(stable_baselines3=None, torch=None, ray=None)
try:
    import stepwell.{}
except ModuleNotFoundError as error:
    print(error)
"""


@pytest.mark.parametrize("extra", ["sb3", "rllib"])
def test_the_error_names_the_extra(extra, tmp_path):
    (message,) = run_python("-c", SCRIPT.format(extra), cwd=tmp_path)
    assert f'pip install "stepwell[{extra}]"' in message
