"""However a program ends, nothing of its pool stays."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress

import psutil
import pytest
from gymnasium import spaces

from stepwell import Pool
from tests.support.envs import counters, log_to, noop
from tests.support.faults import hold_the_gil, pid, sleep_for_ever
from tests.support.scripts import environment, run_python

pytestmark = pytest.mark.timeout(30)

PRELUDE = """
import os, signal, subprocess, sys, time
signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs inherit SIG_IGN.
from stepwell import Pool
from tests.support.envs import *
from tests.support.faults import *

def start_daemon(env):
    subprocess.Popen(["sleep", "1000"], start_new_session=True)

def announce(then):
    return when(lambda env: (print("ready", flush=True), then(env)), index=0, t=1)
"""


@contextmanager
def program(code):
    """Yields a running program, once it has printed a line, and then sees its family out."""
    with subprocess.Popen(
        [sys.executable, "-c", PRELUDE + code],
        env=environment(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
    ) as process:
        family = []
        try:
            assert process.stdout.readline() == "ready\n", process.stderr.read()
            family = psutil.Process(process.pid).children(recursive=True)
            assert len(family) >= 2
            yield process
            deadline = time.monotonic() + 20
            while survivors(family) and time.monotonic() < deadline:
                time.sleep(0.02)
            assert not survivors(family)
        finally:
            for each in [process, *survivors(family)]:
                each.kill()


def survivors(processes):
    alive = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            alive += [process] if process.status() != psutil.STATUS_ZOMBIE else []
    return alive


@pytest.mark.parametrize("options", ["", "context='fresh'", "prefetch=1"])
def test_an_uncaught_exception_ends_the_program_and_all_it_started(options):
    code = f"""
pool = Pool(counters(on_init=start_daemon), workers=2, {options})
pool.reset(); pool.step(noop()); print("ready", flush=True); input()
raise KeyError("the trainer's own")
"""
    with program(code) as process:
        _, errors = process.communicate("\n", timeout=10)
        assert process.returncode == 1
        assert errors.count("Traceback") == 1


@pytest.mark.parametrize("options", ["", "context='fresh'", "prefetch=1"])
@pytest.mark.parametrize("doing", ["lambda env: None", "sleep_for_ever", "hold_the_gil"])
def test_killing_the_caller_ends_all_it_started(doing, options):
    code = f"""
signal.signal(signal.SIGALRM, lambda number, frame: None)
pool = Pool(counters(on_init=start_daemon, on_step=announce({doing})), workers=2, {options})
pool.reset(); pool.step(noop()); input()
"""
    with program(code) as process:
        process.kill()


@pytest.mark.parametrize("options", ["", "context='fresh'", "prefetch=1"])
def test_ctrl_c_reaches_only_the_caller_whose_handler_can_use_the_pool(options):
    code = f"""
pool = Pool(counters(on_step=announce(lambda env: time.sleep(1))), workers=2, {options})
pool.reset()
try:
    pool.step(noop())
except KeyboardInterrupt:
    print(pool.step(noop()).obs[:, T].tolist())
    pool.close()
"""
    with program(code) as process:
        os.killpg(process.pid, signal.SIGINT)
        assert process.communicate(timeout=10) == ("[2.0, 2.0, 2.0, 2.0]\n", "")
        assert process.returncode == 0


def test_ctrl_c_ends_a_slow_close_at_once_and_says_so():
    code = """
block = when(lambda env: (print("ready", flush=True), sleep_for_ever(env)), index=0)
Pool(counters(on_close=block), workers=2, close_timeout=None).close()
"""
    with program(code) as process:
        process.send_signal(signal.SIGINT)
        assert "killed before it has finished closing" in process.communicate(timeout=10)[1]


@pytest.mark.parametrize("options", ["", "prefetch=1"])
def test_a_suspended_job_is_no_hang(options):
    code = f"""
def work(env):
    for _ in range(30):
        time.sleep(0.01)

with Pool(counters(on_step=announce(work)), workers=2, step_timeout=1, {options}) as pool:
    pool.reset()
    print(pool.step(noop()).valid.all())
"""
    with program(code) as process:
        time.sleep(0.15)  # So that the step has been seen running.
        job = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
        for each in job:
            each.suspend()
        time.sleep(1.5)
        for each in job:
            each.resume()
        assert process.communicate(timeout=10) == ("True\n", "")


@pytest.mark.parametrize(("blocker", "block"), [(2, sleep_for_ever), (3, hold_the_gil)])
def test_close_closes_each_once_and_returns_though_one_blocks(blocker, block, tmp_path):
    def on_close(env):
        log_to(tmp_path / "log", lambda env: env.index)(env)
        if env.index == blocker:
            block(env)

    pool = Pool(counters(on_close=on_close), workers=2, reset_timeout=0.5)
    pool.close()
    pool.close()
    assert sorted((tmp_path / "log").read_text().split()) == ["0", "1", "2", "3"]


def test_close_does_not_wait_for_a_step_that_never_ends(tmp_path):
    env_fns = counters(on_step=sleep_for_ever, on_close=log_to(tmp_path / "log", pid))
    pool = Pool(env_fns, workers=2)
    pool.reset()
    pool.send(noop())
    pool.close(timeout=0)
    assert len((tmp_path / "log").read_text().split()) == 4


def test_a_pool_that_nothing_refers_to_closes_itself(tmp_path):
    pool = Pool(counters(on_close=log_to(tmp_path / "log", pid)), workers=2)
    pool.reset()
    workers = pool.call("run", (pid,))
    del pool
    gc.collect()
    assert sorted(map(int, (tmp_path / "log").read_text().split())) == sorted(workers)
    assert not any(map(psutil.pid_exists, workers))


def test_closed_pools_hold_nothing(tmp_path):
    code = """
import psutil, resource
resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
me, pools = psutil.Process(), []
for _ in range(50):
    pools.append(Pool(counters(), workers=2, copy=False))
    pools[-1].reset()
    pools[-1].close()
    print(me.num_fds(), me.num_threads(), len(me.children()))
"""
    lines = run_python("-c", PRELUDE + code, cwd=tmp_path)
    assert len(lines) == 50
    assert len(set(lines)) == 1


def test_too_few_descriptors_is_a_clear_error_at_any_limit(tmp_path):
    code = """
import psutil, resource
me, (_, hard) = psutil.Process(), resource.getrlimit(resource.RLIMIT_NOFILE)
Pool(counters(), workers=1).close()
before = me.num_fds()
for spare in range(2, 11):
    resource.setrlimit(resource.RLIMIT_NOFILE, (before + spare, hard))
    try:
        Pool(counters(8), workers=8)
    except OSError as error:
        print("ulimit -n" in str(error), end=" ")
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    print(me.num_fds() - before, len(me.children()))
"""
    assert run_python("-c", PRELUDE + code, cwd=tmp_path) == ["True 0 0"] * 9


def test_too_little_memory_is_a_clear_error():
    huge = spaces.MultiBinary(2 * psutil.virtual_memory().total)
    with pytest.raises(MemoryError, match=r"could not reserve .* MB of shared memory"):
        Pool(counters(observation_space=huge), workers=2)


def test_reset_options_that_cannot_be_sent_leave_no_worker():
    before = psutil.Process().children(recursive=True)
    with pytest.raises(Exception, match="lock") as caught:
        Pool(counters(), workers=2, reset_options={"lock": threading.Lock()})
    assert caught.traceback  # It holds the pool, which is therefore not collected.
    assert psutil.Process().children(recursive=True) == before
