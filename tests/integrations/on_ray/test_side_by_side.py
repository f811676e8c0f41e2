"""Threads, tasks and leases on a cluster."""

import asyncio
import os

import pytest

from stepwell import Pool, aio
from tests.support.faults import kill, segfault
from tests.support.talk import KINDS, alone, at, pause, row_of, talks, until
from tests.support.transports import ON_RAY

pytestmark = [
    pytest.mark.skipif(not ON_RAY, reason="needs STEPWELL_TEST_BACKEND=ray"),
    pytest.mark.parametrize("kind", KINDS),
]

RAY = {"backend": "ray", "context": "fork", "workers": 5, "restart_delay": 0}
WORDS = ["a", "b", "c"]


def test_a_slow_environment_holds_up_no_other(kind, tmp_path):
    env_fns, options = talks(kind, 10, on_step=at(until(tmp_path / "go"), index=0))
    with Pool(env_fns, **options, **RAY) as pool:
        pool.reset(seed=0)
        assert len(set(pool.map(lambda env: os.getppid()))) == 2
        pool.send(["a"] * 10)
        assert pool.recv(min_envs=9).env_ids.tolist() == list(range(1, 10))
        rollout = pool.step_many([["b"], ["c"]], [1])
        assert [row_of(batch, 0) for batch in rollout] == alone(1, 1, WORDS)[2:]
        (tmp_path / "go").touch()
        assert row_of(pool.recv(), 0) == alone(0, 0, WORDS)[1]


async def test_leases_go_on_through_a_crash_a_kill_and_a_hang(kind, tmp_path):
    def on_step(env):
        faults = {2: segfault, 11: kill, 17: lambda env: pause(env, 1e6)}
        fault = faults.get(env.seed)
        return fault and at(fault, tmp_path / str(env.seed), t=2)(env)

    async def play(seed):
        async with pool.lease() as env:
            results = [await env.reset(seed=seed), await env.step("a"), await env.step("b")]
            assert results == alone(env.env_id, seed, WORDS[:2])

    env_fns, options = talks(kind, 10, on_step=on_step)
    async with aio.Pool(env_fns, on_failure="replay", step_timeout=2, **options, **RAY) as pool:
        await asyncio.gather(*map(play, range(30)))
        assert (pool.statistics().worker_deaths, pool.statistics().timeouts) == (2, 1)
