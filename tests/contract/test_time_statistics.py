"""Where `statistics` says that the time went. Sleeps give lower bounds, which no load can break."""

import time

import pytest

from stepwell import Pool
from tests.support.envs import counters, noop, when


@pytest.mark.in_turn
def test_time_is_put_down_to_its_cause(transport):
    hooks = {
        "on_step": when(lambda env: time.sleep(0.05), index=2),
        "on_reset": when(lambda env: time.sleep(0.02), index=3),
    }
    with Pool(counters(length=2, **hooks), autoreset_mode="SameStep", **transport) as pool:
        assert pool.statistics().slowest_env is None
        start = time.perf_counter()
        pool.reset()
        for _ in range(4):
            pool.step(noop())
            time.sleep(0.03)
        seen, elapsed = pool.statistics(), time.perf_counter() - start
    workers = max(transport["workers"], 1)
    assert seen.stepping >= 0.2 / workers
    assert seen.resetting >= 0.06 / workers
    assert seen.waiting_for_caller >= 0.1
    assert seen.waiting_for_slowest >= 0.05 if workers > 1 else seen.waiting_for_slowest == 0
    assert seen.stepping + seen.resetting + seen.waiting_for_slowest <= elapsed - 0.1
    assert seen.slowest_env == pool.statistics().slowest_env == 2
    assert seen.seconds_per_step[2] >= 0.05
    assert seen.seconds_per_step[3] >= 0.015
