"""Failures of environments that run on threads or as tasks, in a pool and under leases."""

import asyncio
import gc
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
from gymnasium.error import ResetNeeded

from stepwell import EnvExitError, EnvTimeoutError, Pool, WorkerDiedError, aio
from stepwell._protocol import deadlines
from tests.support import talk
from tests.support.envs import SimulatorError, break_down, log_to
from tests.support.faults import FAULTS, hold_the_gil, kill, leave, pid, segfault
from tests.support.scripts import environment
from tests.support.talk import KINDS, alone, at, pause, row_of, talks, until

pytestmark = pytest.mark.parametrize("kind", KINDS)

WORDS = ["a", "b"]


def hang(env):
    return pause(env, 1e6)


def build(kind, pool_type=Pool, count=4, workers=2, **arguments):
    hooks = {name: arguments.pop(name) for name in list(arguments) if name.startswith("on_")}
    arguments["on_failure"] = hooks.pop("on_failure", "raise")
    env_fns, options = talks(kind, count, **hooks)
    defaults = {"workers": workers, "restart_delay": 0}
    return pool_type(env_fns, **defaults | options | arguments)


def test_a_deadline_costs_one_environment_and_names_where_it_was_stuck(kind, tmp_path):
    on_step = at(until(tmp_path / "go"), index=1, episode=0)
    with build(kind, on_step=on_step, step_timeout=0.3) as pool:
        pool.reset(seed=0)
        pids = pool.map(pid)
        pool.send(["a"] * 4)
        with pytest.raises(EnvTimeoutError, match="step of environment 1 outlasted") as caught:
            pool.recv()
        assert caught.value.env_id == 1
        assert "talk.py" in str(caught.value).splitlines()[2]
        assert pool.recv().env_ids.tolist() == [0, 2, 3]
        assert row_of(pool.step(["b"], [0]), 0) == alone(0, 0, WORDS)[2]
        pool.reset([1])
        assert pool.map(pid) == pids
        (tmp_path / "go").touch()


def test_a_call_that_returns_late_reaches_no_batch_and_its_instance_is_closed(kind, tmp_path):
    on_step = at(until(tmp_path / "go"), tmp_path / "1", index=1)
    on_close = at(lambda env: (tmp_path / "closed").touch(), index=1)
    survival = {"on_failure": "restart", "step_timeout": 0.3}
    with build(kind, on_step=on_step, on_close=on_close, **survival) as pool:
        pool.reset(seed=0)
        assert pool.step(["late"] * 4).valid.tolist() == [True, False, True, True]
        first = pool.reset([1], seed=[7]).obs
        (tmp_path / "go").touch()
        until(tmp_path / "closed")(None)
        pool.call("grade")
        assert pool.observe([1]) == first
        assert row_of(pool.step(["a"], [1]), 0) == alone(1, 7, ["a"])[1]
        assert pool.statistics().restarts == (0, 1, 0, 0)


@pytest.mark.parametrize("stage", ["on_reset", "on_step"])
@pytest.mark.parametrize("fault", [break_down, kill, leave, segfault, hang])
def test_a_replay_hides_a_failure_from_every_environment(kind, fault, stage, tmp_path):
    hook = at(fault, tmp_path / "done", index=1, t=2 * (stage == "on_step"))
    limits = {"step_timeout": 0.5, "reset_timeout": 0.5} if fault is hang else {}
    with build(kind, on_failure="replay", **{stage: hook}, **limits) as pool:
        pool.reset(seed=0)
        batches = [pool.step([word] * 4) for word in WORDS]
        for row in range(4):
            assert [row_of(it, row) for it in batches] == alone(row, row, WORDS)[1:]
        stats = pool.statistics()
    assert stats.exceptions + stats.worker_deaths + stats.timeouts == 1
    assert not any(stats.restarts)


def test_a_crash_is_one_error_that_names_its_environment(kind):
    with build(kind, count=6, on_step=at(segfault, index=4, episode=0)) as pool:
        pool.reset()
        message = "environments 3 to 5 .* SIGSEGV during the step of environment 4"
        with pytest.raises(WorkerDiedError, match=message) as caught:
            pool.step(["a"] * 6)
        assert caught.value.env_id == 4
        assert "in segfault" in str(caught.value)
        with pytest.raises(ResetNeeded):
            pool.step(["a"], [3])
        pool.reset()
        pool.reset()
        assert pool.step(["a"] * 6).valid.all()
        assert pool.statistics().worker_deaths == 1


def test_a_crash_that_repeats_costs_only_its_own_episode(kind):
    on_step = at(segfault, index=1, action="fatal")
    with build(kind, workers=1, on_step=on_step, on_failure="replay") as pool:
        pool.reset(seed=0)
        batch = pool.step(["a", "fatal", "a", "a"])
        assert batch.valid.tolist() == [True, False, True, True]
        assert pool.statistics().restarts == (0, 1, 0, 0)


def test_an_exit_that_repeats_is_got_past_although_none_is_blamed(kind):
    on_step = at(leave, index=1, action="fatal")
    with build(kind, on_step=on_step, on_failure="replay") as pool:
        pool.reset(seed=0)
        assert pool.step(["a", "fatal", "a", "a"]).valid.tolist()[1:] == [False, True, True]


@pytest.mark.parametrize("raised", [KeyboardInterrupt, asyncio.CancelledError, SystemExit])
def test_what_is_no_exception_fails_one_environment(kind, raised):
    def on_step(env):
        raise raised

    with build(kind, on_step=at(on_step, index=1, episode=0)) as pool:
        pool.reset()
        with pytest.raises(EnvExitError):
            pool.step(["a"] * 4)
        pool.reset()
        assert pool.step(["a"] * 4).valid.all()


def test_a_wait_before_a_restart_holds_up_no_other(kind):
    arguments = {"on_failure": "restart", "restart_delay": 60, "workers": 1}
    pool = build(kind, on_reset=at(break_down, index=0), **arguments)
    try:
        pool.send_reset()
        assert pool.recv(min_envs=3).env_ids.tolist() == [1, 2, 3]
        for _ in range(20):
            pool.step(["a"], [1])
    finally:
        pool.close(timeout=0)


def test_a_call_that_blocks_all_the_others_costs_the_worker(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(deadlines, "_ALLOWANCE_BETWEEN_CALLS", 2)
    fault = hold_the_gil if kind == "threads" else FAULTS["sleep"].hook
    on_step = at(fault, tmp_path / "done", index=1)
    with build(kind, on_step=on_step, step_timeout=0.3) as pool:
        pool.reset()
        message = "may hold the GIL" if kind == "threads" else "blocks the event loop"
        with pytest.raises(EnvTimeoutError, match=message):
            pool.step(["a"] * 4)
        pool.reset()
        assert pool.step(["a"] * 4).valid.all()


def test_closing_does_not_wait_for_ever_for_one_environment(kind, tmp_path):
    on_close = log_to(tmp_path / "log", lambda env: env.index)
    pool = build(kind, on_step=at(hang, index=1), on_close=on_close)
    pool.reset()
    pool.send(["a"] * 4)
    pool.recv(min_envs=3)
    pool.close(timeout=0)
    assert sorted((tmp_path / "log").read_text()) == sorted("0\n2\n3\n" + "1\n" * (kind == "tasks"))


def test_an_error_in_closing_is_raised(kind):
    with pytest.raises(SimulatorError):
        build(kind, on_close=at(break_down, index=2)).close()


def test_environments_are_closed_when_the_caller_is_killed(kind, tmp_path):
    program = f"""
import os, pathlib, stepwell
from tests.support.envs import log_to
from tests.support.talk import talks
env_fns, options = talks({kind!r}, on_close=log_to(pathlib.Path("log"), lambda env: env.index))
pool = stepwell.Pool(env_fns, workers=2, **options)
print(*set(pool.map(lambda env: os.getpid())), flush=True)
os._exit(1)
"""
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, cwd=tmp_path, env=environment(), stdout=subprocess.PIPE)
    for worker in map(int, done.stdout.split()):
        while psutil.pid_exists(worker) and psutil.Process(worker).status() != "zombie":
            time.sleep(0.01)
    assert sorted((tmp_path / "log").read_text().split()) == ["0", "1", "2", "3"]


@pytest.mark.parametrize("on_failure", ["raise", "restart", "replay"])
async def test_each_lease_of_a_dead_worker_is_told_or_goes_on(kind, on_failure, tmp_path):
    """Lease 0 is in a step when the worker dies, and leases 1 and 2 are between calls."""

    def on_step(env):
        (tmp_path / "pid").write_text(str(os.getpid()))
        (tmp_path / "stepping").touch()
        return hang(env)

    hook = at(on_step, tmp_path / "done", index=0, t=2)
    pool = build(kind, aio.Pool, 3, workers=1, on_step=hook, on_failure=on_failure)
    async with pool, pool.lease() as stepping, pool.lease() as idle, pool.lease() as grading:
        for env in (stepping, idle, grading):
            await env.reset(seed=4)
            await env.step("a")
        step = asyncio.create_task(stepping.step("b"))
        while not (tmp_path / "stepping").exists():
            await asyncio.sleep(0.002)
        os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)
        await asyncio.wait([step])
        outcomes = await asyncio.gather(
            step, idle.step("b"), grading.call("grade"), return_exceptions=True
        )
        if on_failure == "replay":
            assert outcomes == [alone(0, 4, WORDS)[2], alone(1, 4, WORDS)[2], 1]
        else:
            first = WorkerDiedError if on_failure == "raise" else aio.EpisodeLostError
            assert list(map(type, outcomes)) == [first, *[aio.EpisodeLostError] * 2]
            assert all("killed by SIGKILL" in str(error) for error in outcomes)
        for env in (stepping, idle, grading):
            results = [await env.reset(seed=9), await env.step("a")]
            assert results == alone(env.env_id, 9, ["a"])


@pytest.mark.parametrize("fault", [break_down, segfault])
async def test_a_lease_never_gets_another_task_than_its_seeds(kind, fault):
    on_reset = at(fault, seed=13)
    pool = build(kind, aio.Pool, 1, on_reset=on_reset, on_failure="restart")
    async with pool, pool.lease() as env:
        with pytest.raises(aio.EpisodeLostError, match="with seed 13 keeps failing"):
            await env.reset(seed=13)
        with pytest.raises(ResetNeeded):
            await env.step("a")
        assert await env.reset(seed=1) == alone(0, 1, [])[0]


async def test_a_hung_step_that_was_cancelled_is_freed_by_its_deadline(kind, tmp_path):
    on_step = at(hang, tmp_path / "done")
    async with build(kind, aio.Pool, 1, on_step=on_step, step_timeout=0.3) as pool:
        async with pool.lease() as env:
            await env.reset()
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(env.step("a"), 0.01)
        async with pool.lease() as env:
            assert [await env.reset(seed=2), await env.step("a")] == alone(0, 2, ["a"])
        assert pool.statistics().timeouts == 1


async def test_the_loop_runs_during_a_restart(kind, tmp_path):
    def on_init(env):
        if (tmp_path / "done").exists():
            (tmp_path / "rebuilding").touch()
            until(tmp_path / "go")(None)

    hooks = {"on_init": on_init, "on_step": at(kill, tmp_path / "done")}
    async with build(kind, aio.Pool, 1, on_failure="replay", **hooks) as pool, pool.lease() as env:
        await env.reset(seed=0)
        step = asyncio.create_task(env.step("a"))
        while not (tmp_path / "rebuilding").exists():
            await asyncio.sleep(0.002)
        (tmp_path / "go").touch()
        assert await step == alone(0, 0, ["a"])[1]


@pytest.mark.parametrize("on_failure", ["raise", "restart", "replay"])
@pytest.mark.parametrize("is_reset", [False, True])
async def test_a_lease_is_told_when_the_effect_of_its_call_is_lost(kind, on_failure, is_reset):
    pool = build(kind, aio.Pool, 2, workers=1, on_failure=on_failure)
    async with pool, pool.lease() as env, pool.lease() as other:
        if is_reset:
            await env.reset(seed=0)
        await env.call("set_level", 3)
        os.kill(await env.call("hook", pid), signal.SIGKILL)
        with suppress(WorkerDiedError):
            await other.reset()
        with pytest.raises(aio.EpisodeLostError, match="SIGKILL"):
            await (env.step("a") if is_reset else env.reset(seed=0))
        with pytest.raises((aio.EpisodeLostError, ResetNeeded)):
            await env.step("a")
        await env.reset(seed=0)
        await env.call("set_level", 3)
        assert (await env.step("a"))[4]["level"] == 3


def test_an_abandoned_instance_is_freed_without_the_garbage_collector(kind, tmp_path):
    def on_init(env):
        gc.disable()
        talk.ALIVE.add(env)

    on_step = at(until(tmp_path / "go"), action="slow")
    limits = {"step_timeout": 0.1, "on_failure": "restart", "max_restarts": None}
    with build(kind, count=1, on_init=on_init, on_step=on_step, **limits) as pool:
        for _ in range(3):
            pool.reset()
            assert pool.step(["slow"]).truncated.all()
        pool.reset()
        (tmp_path / "go").touch()
        while pool.map(lambda env: len(talk.ALIVE)) != (1,):
            time.sleep(0.01)  # The test's time limit ends this if they stay.
