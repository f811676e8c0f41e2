"""The check that a healthy run stays packed and says nothing."""

import os
import warnings

import stepwell
from stepwell._backends.process.allowance import usable_cores


def assert_packed_and_silent(env_fn, caplog, **options):
    cores = usable_cores()
    with warnings.catch_warnings(action="ignore"):  # The environment's own are not our concern.
        env_fn().close()  # As scripts do, to learn the spaces.
        with stepwell.Pool([env_fn] * 2 * cores, **options) as pool:
            pool.reset(seed=0)
            for _ in range(40):
                pool.step(pool.action_space.sample())
            assert len(set(pool.map(lambda env: os.getpid()))) == cores
    assert [it.getMessage() for it in caplog.records if it.name == "stepwell"] == []
