"""Closing loses no work, and ends in bounded time."""

import atexit
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from stepwell import Pool
from tests.support.envs import counters, log_to, noop, when
from tests.support.faults import sleep_for_ever
from tests.support.scripts import run_python

ONE = {"workers": 1}
EACH_START = [{}, {"context": "fresh"}, {"prefetch": 1}]


def slowly(seconds, hook):
    return lambda env: (time.sleep(seconds), hook(env))


@pytest.mark.parametrize(
    "options", [ONE, ONE | {"prefetch": 1}, {"workers": 0, "prefetch": 1}], ids=str
)
def test_a_slow_close_finishes_and_one_line_says_what_is_awaited(options, tmp_path, caplog):
    def encode_video(env):
        if env.episode >= 0 and env.t:
            time.sleep(3.6)
            (tmp_path / "video").touch()

    with Pool(counters(1, on_close=encode_video), **options) as pool:
        pool.reset()
        pool.step(noop(1))
    assert (tmp_path / "video").exists()
    awaited = ["waiting for the close of environment 0" in line for line in caplog.messages]
    assert awaited == [True] * options["workers"]


@pytest.mark.parametrize("options", EACH_START, ids=str)
def test_threads_and_exit_handlers_finish_and_can_use_their_processes(options, tmp_path):
    def upload_in_background(env):
        service = subprocess.Popen(["tee", "-a", tmp_path / "log"], stdin=-1, stdout=-3, bufsize=0)
        send = slowly(0.2, service.stdin.write)
        threading.Thread(target=send, args=[b"thread\n"]).start()
        env.executor = ThreadPoolExecutor()
        env.executor.submit(send, b"executor\n")
        atexit.register(service.communicate, b"atexit\n")

    Pool(counters(1, on_close=upload_in_background), **options).close()
    assert set((tmp_path / "log").read_text().split()) == {"thread", "executor", "atexit"}


@pytest.mark.parametrize("context", ["", "fork"])
def test_a_forked_worker_does_not_run_the_exit_handlers_of_the_caller(context, tmp_path):
    code = """
import atexit, sys, stepwell
from tests.support.envs import counters
atexit.register(print, "once")
stepwell.Pool(counters(), context=sys.argv[1] or None).close()
"""
    assert run_python("-c", code, context, cwd=tmp_path) == ["once"]


ENCODERS = {
    "fed through a pipe": "cat > raw; sleep 2.5; mv raw video",
    "busy": f"{sys.executable} -c 'import time\nwhile time.process_time() < 2.5: pass'; "
    "echo frames > video",
    "brief": "sleep 0.5; echo frames > video",
}


@pytest.mark.parametrize(
    ("kind", "options"),
    [("fed through a pipe", {}), ("busy", {}), *[("brief", it) for it in EACH_START]],
    ids=str,
)
def test_an_encoder_finishes_its_file(kind, options, tmp_path):
    def start_encoder(env):
        if env.t:
            stdin = subprocess.PIPE if "pipe" in kind else None
            env.goal = subprocess.Popen(ENCODERS[kind], shell=True, cwd=tmp_path, stdin=stdin)
            if stdin:
                env.goal.stdin.write(b"frames\n")  # Left in its buffer, and never closed.

    with Pool(counters(1, on_close=start_encoder), **options) as pool:
        pool.reset()
        pool.step(noop(1))
    assert (tmp_path / "video").read_text() == "frames\n"


def test_a_process_that_never_finishes_is_cut_short_at_close_timeout(caplog):
    def start_simulator(env):
        env.goal = subprocess.Popen(["sleep", "1000"], stdin=subprocess.PIPE)

    Pool(counters(1, on_init=start_simulator), close_timeout=0.6).close()
    (line,) = caplog.messages
    assert "exit handler or process of environment 0 is holding up" in line


OWN_MEMORY = """
import sys, stepwell
from multiprocessing.shared_memory import SharedMemory
from tests.support.envs import counters
from tests.support.faults import kill

def allocate(env):
    env.memory = SharedMemory(create=True, size=8)
    print(env.memory.name, flush=True)

with stepwell.Pool(counters(1, on_init=allocate), context=sys.argv[1] or None) as pool:
    try:
        pool.map(kill)
    except stepwell.WorkerDiedError:
        pool.reset()
"""


@pytest.mark.parametrize("context", ["", "fresh"])
def test_the_shared_memory_of_an_environment_goes_after_a_crash_and_a_close(context, tmp_path):
    names = run_python("-c", OWN_MEMORY, context, cwd=tmp_path)
    assert [os.path.exists(f"/dev/shm/{name}") for name in names] == [False, False]


def test_close_timeout_cuts_work_short_and_says_so_and_the_rest_still_close(tmp_path, caplog):
    def on_close(env):
        when(sleep_for_ever, index=0)(env)
        log_to(tmp_path / "log", lambda env: env.index)(env)

    Pool(counters(3, on_close=on_close), close_timeout=0.6, **ONE).close()
    assert (tmp_path / "log").read_text().split() == ["1", "2"]
    (line,) = caplog.messages
    assert "Environment 0 is holding up close() beyond close_timeout=0.6" in line
    assert "sleep_for_ever" in line


def test_a_thread_that_never_ends_is_cut_short_too(caplog):
    def start_thread(env):
        threading.Thread(target=sleep_for_ever, args=[env]).start()

    Pool(counters(1, on_init=start_thread), close_timeout=0.6, **ONE).close()
    (line,) = caplog.messages
    assert "A thread, exit handler or process of environment 0 is holding up" in line


def test_a_slow_close_finishes_after_a_stuck_step(tmp_path):
    on_close = slowly(0.8, lambda env: (tmp_path / "video").touch())
    pool = Pool(counters(1, on_step=sleep_for_ever, on_close=on_close), **ONE)
    pool.reset()
    pool.send(noop(1))
    pool.close(timeout=0)
    assert (tmp_path / "video").exists()


FORKS = """
import os, sys, stepwell
from tests.support.envs import *

with stepwell.Pool(counters(), workers=2, **OPTIONS) as pool:
    pool.reset()
    pool.step(noop())
    if (fork := os.fork()) == 0:
        try:
            pool.step(noop())
        except RuntimeError as error:
            print("fork of it" in str(error))
        sys.exit()
    os.waitpid(fork, 0)
    print(pool.step(noop()).obs[:, T].tolist(), pool.statistics().worker_deaths)
"""


@pytest.mark.parametrize("options", [{}, {"context": "fresh"}], ids=str)
def test_a_fork_can_neither_use_nor_end_the_pool_of_its_parent(options, tmp_path):
    lines = run_python("-c", f"OPTIONS = {options}\n{FORKS}", cwd=tmp_path)
    assert lines == ["True", "[2.0, 2.0, 2.0, 2.0] 0"]
