"""The run of the contract under tests/platforms/like_arm does take the twin's other branches."""

import os

import pytest

from tests.support.scripts import ROOT, environment, run_python

PROGRAM = """
from stepwell import Pool
from tests.support.envs import counters, noop

def is_weakly_ordered(env):
    from stepwell._backends.process import channel
    return channel.WEAKLY_ORDERED

with Pool(counters(2), workers=2) as pool:
    pool.reset()
    print(pool.step(noop(2)).obs.tolist(), is_weakly_ordered(None), *pool.map(is_weakly_ordered))
"""


@pytest.mark.fast_link
def test_like_arm_reaches_the_caller_and_its_workers(tmp_path):
    paths = os.pathsep.join([str(ROOT / "tests/platforms/like_arm"), environment()["PYTHONPATH"]])
    lines = run_python("-c", PROGRAM, cwd=tmp_path, variables={"PYTHONPATH": paths})
    assert lines == ["[[0.0, 0.0, 1.0], [1.0, 0.0, 1.0]] True True True"]
