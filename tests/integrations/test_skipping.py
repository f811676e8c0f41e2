"""The suite's own rule: in CI, a missing package fails and is not skipped."""

import subprocess
import sys

import pytest

from tests.support.scripts import environment

IN_A_TEST = """
import pytest

@pytest.mark.needs(package="a_missing_simulator")
def test_marked(): pass

def test_importing():
    pytest.importorskip("a_missing_simulator")

@pytest.mark.needs_hardware
def test_on_a_gpu():
    pytest.skip("needs a GPU")

@pytest.mark.needs(package="json")
def test_present(): pass
"""
IN_A_MODULE = "import pytest\npytest.importorskip('a_missing_simulator')"


@pytest.mark.parametrize(
    ("options", "summary"),
    [([], "1 passed, 4 skipped"), (["--no-skips"], "1 failed, 1 passed, 1 skipped, 2 errors")],
)
def test_only_a_lack_of_hardware_may_skip_in_ci(options, summary, tmp_path):
    (tmp_path / "test_one.py").write_text(IN_A_TEST)
    (tmp_path / "test_two.py").write_text(IN_A_MODULE)
    command = [sys.executable, "-m", "pytest", "-p", "tests.support.skipping", *options]
    command += ["--continue-on-collection-errors", "--disable-plugin-autoload", "-W", "ignore"]
    done = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True)
    assert summary in done.stdout.splitlines()[-1]
