"""`stepwell.aio.Pool`, while nothing fails but its callers."""

import asyncio
import gc
import random
import threading
from contextlib import AsyncExitStack, suppress

import numpy as np
import psutil
import pytest
from gymnasium import spaces
from gymnasium.error import ClosedEnvironmentError, ResetNeeded

from stepwell import Pool, aio
from tests.support.compare import assert_identical
from tests.support.envs import Counter, SimulatorError, break_down, counters, log_to
from tests.support.scripts import run_python
from tests.support.talk import AsyncTalk, alone, at, pause, talks, until

TWO = {"workers": 2}


async def episode(pool, seed, options=None):
    """Returns what a lease gave for one episode, and what a plain loop gives."""
    async with pool.lease() as env:
        results, actions = [await env.reset(seed=seed, options=options)], []
        while len(results) == 1 or not results[-1][2]:
            actions.append(f"{seed} 说 {len(results)}")
            results.append(await env.step(actions[-1]))
        assert await env.call("grade", scale=3) == 3 * len(actions)
        return results, alone(env.env_id, seed, actions, options)


async def assert_all_can_be_leased(pool):
    async with asyncio.timeout(30), AsyncExitStack() as stack:
        leases = [await stack.enter_async_context(pool.lease()) for _ in range(pool.num_envs)]
        assert sorted(lease.env_id for lease in leases) == list(range(pool.num_envs))


async def test_more_tasks_than_environments_each_get_a_plain_loops_results(kind):
    env_fns, options = talks(kind, 5, on_reset=lambda env: pause(env, 0.001))
    async with aio.Pool(env_fns, **options, **TWO) as pool:
        each = [episode(pool, seed // 4, {"n": seed}) for seed in range(40)]
        for results, expected in await asyncio.gather(*each):
            assert_identical(results, expected)


async def test_arrays_and_vector_rewards_are_as_the_environment_gave_them(transport):
    config = {
        "reward_space": spaces.Box(0, 9, (2,)),
        "pay": lambda env: np.array([1, env.t], np.float32),
        "inform": lambda env: {"t": env.t},
    }
    plain = Counter(0, **config)
    pool = aio.Pool(counters(1, **config), vector_rewards=True, **transport)
    async with pool, pool.lease() as env:
        results = [await env.reset(seed=1)] + [await env.step(2) for _ in range(4)]
        assert pool.single_action_space == plain.action_space
    assert_identical(results, [plain.reset(seed=1)] + [plain.step(2) for _ in range(4)])


@pytest.mark.parametrize("seed", range(3))
async def test_a_storm_of_cancellations_loses_nothing_and_mixes_up_nothing(kind, seed):
    rng, checked = random.Random(seed), []
    hooks = dict.fromkeys(["on_reset", "on_step"], lambda env: pause(env, env.t % 3 / 1000))
    env_fns, options = talks(kind, 6, **hooks)

    async def user(name):
        async with pool.lease() as env:
            first = await env.reset(seed=name, options={"user": name})
            assert first == alone(env.env_id, name, [], {"user": name})[0]
            for t in range(1, 9):
                # A step that is given up still happens, so `t` stays right.
                with suppress(TimeoutError):
                    async with asyncio.timeout(rng.choice([0, 0.001, 0.003, 60])):
                        obs, *_, info = await env.step(f"{name}/{t}")
                    assert info["said"] == {"text": f"{name}/{t}", "turns": [t]}
                    assert str(tuple(first[1]["task"]["secret"])) in obs
                    checked.append(name)

    async with aio.Pool(env_fns, **options, **TWO) as pool:
        tasks = []
        for name in range(300):
            tasks.append(asyncio.create_task(user(name)))
            await asyncio.sleep(rng.choice([0, 0, 0.001, 0.003]))
            for victim in rng.choices(tasks[-12:], k=rng.choice([0, 1, 1, 2])):
                victim.cancel()
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
        assert {type(it) for it in outcomes} == {type(None), asyncio.CancelledError}
        assert len(checked) > 50
        await assert_all_can_be_leased(pool)


@pytest.mark.parametrize("turns", range(8))
async def test_a_task_that_is_cancelled_as_it_is_granted_a_lease_gives_it_back(turns):
    async def hold():
        async with pool.lease():
            await asyncio.Event().wait()

    async with aio.Pool(counters(1), workers=0) as pool:
        async with pool.lease():
            task = asyncio.create_task(hold())
            await asyncio.sleep(0)
        threading.Event().wait(0.02)  # The grant is on its way, and the loop has not seen it.
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        await assert_all_can_be_leased(pool)


async def test_an_environment_is_not_leased_again_while_a_cancelled_call_runs(kind, tmp_path):
    env_fns, options = talks(kind, 2, on_step=at(until(tmp_path / "go"), index=0))
    async with aio.Pool(env_fns, workers=1, **options) as pool:
        async with pool.lease() as env:
            await env.reset()
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(env.step("a"), 0.01)
        for _ in range(3):
            async with pool.lease() as env:
                assert env.env_id == 1
        (tmp_path / "go").touch()
        await assert_all_can_be_leased(pool)


async def test_mistakes_get_clear_errors_and_cost_nothing():
    pool = aio.Pool(counters(1), **TWO)
    with pytest.raises(RuntimeError, match="not open yet"):
        await pool.lease().__aenter__()
    async with pool:
        with pytest.raises(RuntimeError, match="has no environment yet"):
            await pool.lease().reset()
        async with pool.lease() as env:
            await env.reset()
            with pytest.raises(ValueError, match="shape"):
                await env.step([1, 2])
            with pytest.raises(ValueError, match="a seed must be"):
                await env.reset(seed=-1)
            with pytest.raises(AttributeError, match="absent"):
                await env.call("absent")
            with pytest.raises(ValueError, match="can't be used for step"):
                await env.call("step", 1)
            assert (await env.step(1))[0].tolist() == [0, 0, 1]
        for use in (env.reset(), env.step(0), env.call("render")):
            with pytest.raises(RuntimeError, match="lease of environment 0 has ended"):
                await use
        with pytest.raises(RuntimeError, match="for one `async with`"):
            await env.__aenter__()
        async with pool.lease() as env:
            with pytest.raises(ResetNeeded, match="in this lease"):
                await env.step(0)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"prefetch": 1}, "as it is given"), ({"autoreset_mode": "SameStep"}, "'Disabled' only")],
)
def test_options_that_would_change_a_leases_episode_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        aio.Pool(counters(1), **options)


@pytest.mark.needs(package="mpe2")
async def test_a_multi_agent_lease_gives_pettingzoos_dicts():
    from mpe2 import simple_spread_v4

    plain, actions = simple_spread_v4.parallel_env(), {f"agent_{i}": i for i in range(3)}
    pool = aio.Pool([simple_spread_v4.parallel_env] * 2, threads=True, **TWO)
    async with pool, pool.lease() as env:
        assert_identical(await env.reset(seed=1), plain.reset(seed=1))
        (obs, *rest), (expected_obs, *expected) = await env.step(actions), plain.step(actions)
    assert_identical(obs, expected_obs)
    assert rest == expected


async def test_instances_are_recycled_between_leases_only(kind):
    env_fns, options = talks(kind, 1)
    async with aio.Pool(env_fns, recycle_after=2, **options, **TWO) as pool:
        for level in (1, 2):
            async with pool.lease() as env:
                assert await env.call("level") == 0
                await env.call("set_level", level)
                for seed in range(3):
                    await env.reset(seed=seed)
                    assert (await env.step("a"))[4]["level"] == level


async def test_a_broadcast_reaches_leased_and_free_environments(kind):
    env_fns, options = talks(kind, 2)
    async with aio.Pool(env_fns, **options, **TWO) as pool, pool.lease() as env:
        await env.reset()
        assert await pool.broadcast("set_level", 4) == [None, None]
        assert (await env.step("a"))[4]["level"] == 4
        async with pool.lease() as other:
            assert await other.call("level") == 4


async def test_the_loop_runs_during_construction_and_closing(tmp_path):
    """Each stage ends only if the loop gets to run a callback meanwhile."""

    def stage(name):
        def hook(env):
            (tmp_path / name).touch()
            until(tmp_path / f"end of {name}")(None)

        return hook

    async def end_stages():
        for name in ("init", "close"):
            while not (tmp_path / name).exists():
                await asyncio.sleep(0.002)
            (tmp_path / f"end of {name}").touch()

    helper = asyncio.create_task(end_stages())
    for_each = counters(2, on_init=stage("init"), on_close=stage("close"))
    async with aio.Pool(for_each, close_timeout=None, **TWO):
        pass
    assert helper.done()


async def test_closing_ends_the_calls_and_leases_that_wait(tmp_path):
    async def user():
        async with pool.lease() as env:
            await env.reset()

    env_fns, _ = talks("tasks", 1, on_reset=until(tmp_path / "never"))
    pool = await aio.Pool(env_fns, **TWO)
    users = [asyncio.create_task(user()) for _ in range(2)]
    await asyncio.sleep(0.05)
    await pool.close(timeout=0)
    for task in [*users, user()]:
        with pytest.raises(ClosedEnvironmentError):
            await task
    await pool.close()


async def test_a_pool_whose_opening_is_cancelled_closes_itself(tmp_path):
    on_close = log_to(tmp_path / "log", lambda env: env.index)
    pool = aio.Pool(counters(1, on_init=until(tmp_path / "go"), on_close=on_close), **TWO)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(pool.__aenter__(), 0.01)
    (tmp_path / "go").touch()
    await pool.close()
    assert (tmp_path / "log").read_text() == "0\n"


async def test_an_error_in_construction_is_raised_by_the_opening():
    with pytest.raises(SimulatorError):
        await aio.Pool(counters(2, on_init=break_down), threads=True, **TWO)


def test_a_pool_outlives_an_event_loop_and_closes_when_it_is_dropped(kind):
    async def opened():
        return await aio.Pool(env_fns, **options, **TWO)

    env_fns, options = talks(kind, 2)
    pool = asyncio.run(opened())
    for seed in range(2):
        assert_identical(*asyncio.run(episode(pool, seed)))
    closed = pool._driver.closed
    del pool
    gc.collect()
    assert closed.result(30) is None


@pytest.mark.fast_link
async def test_an_idle_pool_never_wakes(kind):
    def switches():
        """Counts them for every thread but this one. Linux counts each thread apart."""
        own = psutil.Process()
        threads = [it.id for each in (own, *own.children()) for it in each.threads()]
        wanted = set(threads) - others
        return sum(sum(psutil.Process(each).num_ctx_switches()) for each in wanted)

    own = psutil.Process()
    others = {it.id for each in (own, *own.children()) for it in each.threads()}
    env_fns, options = talks(kind)
    async with aio.Pool(env_fns, **options, **TWO) as pool, pool.lease() as env:
        await env.reset()
        counts = [None, switches()]
        while counts[-1] != counts[-2]:  # The test's time limit ends this if the pool polls.
            await asyncio.sleep(0.5)
            counts.append(switches())
        assert counts[-1] > 0


def test_a_script_that_leaves_its_pool_open_still_closes_its_environments(tmp_path):
    program = """
import asyncio, stepwell
from tests.support.talk import talks

async def main():
    env_fns, _ = talks("tasks", 2, on_close=lambda env: print("closed"))
    return await stepwell.aio.Pool(env_fns, workers=1)

pool = asyncio.run(main())
"""
    assert run_python("-c", program, cwd=tmp_path) == ["closed"] * 2


async def test_the_instance_that_shows_a_factory_to_be_async_is_closed_beside_a_running_loop():
    built, closed = [], []
    with Pool([lambda: AsyncTalk(on_init=built.append, on_close=closed.append)], workers=0):
        assert closed == built[:1]
    assert closed == built
