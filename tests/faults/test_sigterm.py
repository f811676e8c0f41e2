"""A signal to every process of a job reaches only the caller."""

import multiprocessing
import signal
import subprocess
import time

import pytest

from stepwell import Pool
from tests.faults.test_clean_up import program
from tests.support.compare import assert_identical
from tests.support.envs import counters
from tests.support.jobs import terminate_all
from tests.support.stateful import normalised, run, started

pytestmark = pytest.mark.timeout(60)

SAVES = """
from tests.support.stateful import normalised, run
signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
pool = Pool([normalised] * 3, workers=2, journal=True, **{options})
try:
    pool.reset(seed=0)
    run(pool, range(13))
    print("ready", flush=True)
    time.sleep(100)
finally:
    run(pool, range(13, 16))
    pool.save({path!r})
    pool.close()
"""


@pytest.mark.parametrize(
    "options",
    [
        {},
        *({"context": it} for it in ("fresh", "fork", "spawn", "forkserver")),
        {"recycle_after": 1},
    ],
    ids=str,
)
def test_the_caller_can_still_step_and_save(options, tmp_path):
    with program(SAVES.format(options=options, path=str(tmp_path / "run"))) as process:
        terminate_all(process.pid)
        assert (process.wait(), process.stderr.read()) == (7, "")
    with started(normalised, 16) as twin, started(normalised, 0) as pool:
        pool.restore(tmp_path / "run")
        assert_identical(run(pool, range(9)), run(twin, range(9)))


@pytest.mark.parametrize("then", ["lambda env: None", "hold_the_gil"])
def test_a_caller_with_no_handler_ends_and_so_does_the_rest(then):
    code = f"""
pool = Pool(counters(2, on_step=announce({then})), workers=2)
pool.reset()
pool.step(noop(2))
time.sleep(100)
"""
    with program(code) as process:
        terminate_all(process.pid)
        assert process.wait(5) == -signal.SIGTERM


def test_workers_that_are_starting_survive_it():
    code = """
import contextlib, threading, psutil
signal.signal(signal.SIGTERM, lambda *_: None)
def pester():
    while not built:
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.terminate()
built = False
thread = threading.Thread(target=pester)
thread.start()
try:
    pool = Pool(counters(2), workers=2)
finally:
    built = True
thread.join()
pool.reset()
print("ready", flush=True)
input()
"""
    with program(code) as process:
        process.communicate("\n")
        assert process.returncode == 0


@pytest.mark.parametrize("options", [{}, {"context": "fresh"}, {"prefetch": 1}], ids=str)
def test_only_the_caller_handles_what_else_a_scheduler_sends(options):
    code = f"""
import psutil
numbers = signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGQUIT, signal.SIGXCPU
for number in numbers:
    signal.signal(number, lambda *_: print("handled", flush=True))
with Pool(counters(2), workers=2, **{options}) as pool:
    pool.reset()
    print("ready", flush=True)
    input()
    job = [psutil.Process(), *psutil.Process().children(recursive=True)]
    for number in numbers:
        for each in job:
            each.send_signal(number)
    print(pool.step(noop(2)).obs[:, T].tolist(), {{it.status() == "zombie" for it in job}})
"""
    with program(code) as process:
        assert process.communicate("\n") == ("handled\n" * 5 + "[1.0, 1.0] {False}\n", "")


def terminate_children(env):
    simulator = subprocess.Popen(["sleep", "20"])
    simulator.terminate()
    fork = multiprocessing.get_context("fork").Process(target=time.sleep, args=(20,))
    fork.start()
    fork.terminate()
    fork.join()
    return simulator.wait(), fork.exitcode


@pytest.mark.parametrize("options", [{}, {"context": "fresh"}, {"prefetch": 1}], ids=str)
def test_an_environment_can_still_terminate_its_own_processes(options):
    with Pool(counters(1), workers=1, **options) as pool:
        assert pool.map(terminate_children) == ((-signal.SIGTERM, -signal.SIGTERM),)
