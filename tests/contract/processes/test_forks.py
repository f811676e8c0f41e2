"""Forking brings no fault of its own."""

import logging
import multiprocessing
import os
import queue
import signal
import socket
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import psutil
import pytest

from stepwell import Pool, WorkerDiedError
from tests.contract.processes.test_context import run_script
from tests.support.envs import T, counters, noop
from tests.support.faults import kill


def is_fork(env):
    return psutil.Process().name() == "stepwell-worker"


@pytest.mark.parametrize("mode", ["rb", "r+b", "a+b"])
def test_each_worker_reads_a_file_from_where_the_caller_was(mode, tmp_path):
    (tmp_path / "levels").write_bytes(b"0123456")
    with open(tmp_path / "levels", mode, buffering=0) as file:
        file.seek(1)
        env_fns = counters(2, inform=lambda env: {"level": int(file.read(1))})
        with Pool(env_fns, workers=2) as pool:
            assert file.read(3) == b"123"
            assert pool.reset().infos["level"].tolist() == [1, 1]
            with pytest.raises(WorkerDiedError):
                pool.map(kill, env_ids=[0])
            assert pool.reset().infos["level"].tolist() == [1, 2]
        assert file.read(1) == b"4"


@pytest.mark.parametrize("mode", ["w", "a"])
def test_what_is_written_to_an_inherited_file_is_there_once(mode, tmp_path):
    with open(tmp_path / "log", mode) as file:
        print("header", file=file)
        Pool(counters(2, on_init=lambda env: print(env.index, file=file)), workers=2).close()
        print("footer", file=file)
    first, *middle, last = (tmp_path / "log").read_text().split()
    assert (first, sorted(middle), last) == ("header", ["0", "1"], "footer")


def test_a_file_that_an_environment_never_closes_is_flushed(tmp_path):
    def start_log(env):
        env.goal = open(tmp_path / "log", "w")  # noqa: SIM115
        env.goal.write("kept")

    Pool(counters(1, on_init=start_log)).close()
    assert (tmp_path / "log").read_text() == "kept"


def test_a_connection_of_the_caller_fails_loudly_and_stays_the_callers():
    near, far = socket.socketpair()
    with near, far, Pool(counters(1, on_reset=lambda env: near.send(b"worker"))) as pool:
        with pytest.raises(OSError, match=r'open it in the factory, or pass context="fresh"'):
            pool.reset()
        near.send(b"caller")
        near.close()
        assert (far.recv(99), far.recv(99)) == (b"caller", b"")


def test_workers_do_not_keep_a_pipe_of_the_caller_open():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as encoder, Pool(counters(1)):
        encoder.stdin.close()
        assert encoder.wait(20) == 0


@pytest.mark.may_hold
def test_the_objects_of_multiprocessing_stay_shared():
    results, level = multiprocessing.Queue(), multiprocessing.Value("i", 0)
    results.put("caller")
    env_fns = counters(2, on_reset=lambda env: results.put(level.value))
    with Pool(env_fns, workers=1) as pool:
        level.value = 7
        pool.reset()
        assert sorted(str(results.get(timeout=20)) for _ in range(3)) == ["7", "7", "caller"]


def test_the_finalisers_of_workers_run_and_those_of_the_caller_do_not(tmp_path):
    def keep_folder(env):
        os.scratch = tempfile.TemporaryDirectory(dir=tmp_path)

    with tempfile.TemporaryDirectory(dir=tmp_path) as folder:
        with Pool(counters(1, on_init=keep_folder)):
            assert len(os.listdir(tmp_path)) == 2
        assert os.listdir(tmp_path) == [os.path.basename(folder)]


EXECUTOR = """
from concurrent.futures import ThreadPoolExecutor
executor = ThreadPoolExecutor(1)

def run():
    env_fns = counters(1, inform=lambda env: {"sum": executor.submit(sum, [1, 2]).result()})
    with stepwell.Pool(env_fns) as pool:
        print(*pool.reset().infos["sum"])

executor.submit(run).result()
run()
"""


def test_a_thread_pool_works_in_workers_even_from_its_own_thread(tmp_path):
    assert run_script(EXECUTOR, tmp_path, "-Werror") == ["3", "3"]


def test_work_for_a_thread_of_the_caller_is_refused_and_not_lost():
    rows = queue.Queue()
    writer = threading.Thread(target=rows.get)
    writer.start()
    refused = pytest.raises(RuntimeError, match=r"thread of the caller's.*in the factory")
    with Pool(counters(1, on_reset=lambda env: rows.put("row"))) as pool, refused:
        pool.reset()
    rows.put("end")
    writer.join()


SET_UPS = {
    "thread": """
import threading, time
thread = threading.Thread(target=time.sleep, args=[999], daemon=True)
thread.start()
def use(env): print(thread.is_alive())
""",
    "seeded generator": """
import random
generator = random.Random(4)
def use(env): print(generator.random() == random.Random(4).random())
""",
    "exit handler": """
import atexit
rows = []
atexit.register(lambda: rows and print(*rows))
def use(env): rows.append(True)
""",
}


@pytest.mark.parametrize("kind", SET_UPS)
def test_what_a_module_sets_up_and_a_fork_would_lack_gets_fresh_workers(kind, tmp_path):
    (tmp_path / "service.py").write_text(SET_UPS[kind])
    code = "import service\nstepwell.Pool(counters(1, on_init=service.use)).close()"
    assert run_script(code, tmp_path) == ["True"]


@pytest.mark.may_hold
def test_work_for_a_thread_pool_of_multiprocessing_is_refused_and_does_not_hang():
    refused = pytest.raises(RuntimeError, match="thread of the caller's")
    with ThreadPool(1) as threads, refused:
        Pool(counters(1, on_init=lambda env: threads.apply(int)))


HALF_IMPORTED = """
import sys, threading
sys.path.append("site-packages")
sys.began = threading.Event()
threading.Thread(target=__import__, args=["slow"]).start()
sys.began.wait()
print(*stepwell.Pool(counters(1)).map(lambda env: __import__("slow").VALUE))
"""


def test_a_library_that_another_thread_is_importing_arrives_whole(tmp_path):
    (tmp_path / "site-packages").mkdir()
    slow = "import sys, time\nsys.began.set()\ntime.sleep(0.5)\nVALUE = 3"
    (tmp_path / "site-packages/slow.py").write_text(slow)
    assert run_script(HALF_IMPORTED, tmp_path) == ["3"]


def test_pools_can_be_built_while_other_threads_log_and_print():
    def trial(number):
        logging.getLogger("sweep").warning("trial %d", number)
        with Pool(counters(2, on_step=lambda env: print(env.t)), workers=2) as pool:
            pool.reset()
            return pool.step(noop(2)).obs[:, T].tolist(), pool.map(is_fork)

    with ThreadPoolExecutor(4) as sweep:
        assert list(sweep.map(trial, range(8))) == [([1, 1], (True, True))] * 8


GENERATORS = """
import json, random
import numpy as np
from tests.support.faults import kill
drawn, legacy, python = [np.random.default_rng()], np.random.RandomState(), random.Random()
seeded = np.random.default_rng(5)

def draw(env):
    return {"draws": [it.random() for it in (*drawn, legacy, python, seeded)]}

with stepwell.Pool(counters(2, inform=draw), workers=2) as pool:
    rows = [it["draws"] for it in pool.reset().info_list]
    try:
        pool.map(kill, env_ids=[0])
    except stepwell.WorkerDiedError:
        rows += [pool.reset([0]).info_list[0]["draws"], draw(None)["draws"]]
print([len(set(column)) for column in zip(*rows)])
"""


def test_unseeded_generators_of_a_module_differ_in_every_process(tmp_path):
    assert run_script(GENERATORS, tmp_path) == ["[4, 4, 4, 1]"]


def test_output_from_before_the_fork_comes_once_and_that_of_workers_comes(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    code = """
import ctypes
def speak(text):
    print("python", text)
    ctypes.CDLL(None).printf(b"c %s\\n", text.encode())
speak("caller")
stepwell.Pool(counters(1, on_init=lambda env: speak("worker"))).close()
"""
    lines = run_script(code, tmp_path)
    assert sorted(lines) == ["c caller", "c worker", "python caller", "python worker"]


def test_a_run_goes_on_after_its_template_is_killed(caplog):
    with Pool(counters(1, length=9), on_failure="replay") as pool:
        pool.reset(seed=0)
        pool.step(noop(1))
        ((worker, template),) = pool.map(lambda env: (os.getpid(), os.getppid()))
        os.kill(template, signal.SIGKILL)
        assert pool.step(noop(1)).obs[0, T] == 2
        os.kill(worker, signal.SIGKILL)
        assert pool.step(noop(1)).obs[0, T] == 3
    assert "template was killed" in caplog.text


def test_a_fork_of_a_crashed_worker_is_ended_though_it_left_its_group():
    def detach(env):
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            os.setsid()
            os.write(writer, b"!")
            signal.pause()
        return os.read(reader, 1) and child

    with Pool(counters(1)) as pool:
        child = psutil.Process(*pool.map(detach))
        with pytest.raises(WorkerDiedError):
            pool.map(kill)
    assert not child.is_running() or child.status() == psutil.STATUS_ZOMBIE
