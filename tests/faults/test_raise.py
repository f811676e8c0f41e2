"""What is and is not a failure, and that no late reply is taken for a fresh one."""

import multiprocessing
import os
import random
import signal
import threading
import time

import numpy as np
import pytest

from stepwell import AsyncVectorEnv, Pool, WorkerDiedError
from tests.support.envs import T, counters, noop, wait_for, when
from tests.support.faults import kill, pid

pytestmark = pytest.mark.timeout(30)

IN_WORKERS = {"workers": 2}


def test_a_death_is_noticed_while_another_worker_is_still_busy(tmp_path):
    def on_step(env):
        (wait_for(tmp_path / "go") if env.index == 0 else kill)(env)

    with Pool(counters(on_step=on_step), workers=2) as pool:
        pool.reset()
        with pytest.raises(WorkerDiedError) as caught:
            pool.step(noop())
        assert (caught.value.env_id, caught.value.exitcode) == (2, -signal.SIGKILL)
        (tmp_path / "go").touch()


def test_a_worker_killed_while_idle_fails_the_next_step():
    with Pool(counters(), **IN_WORKERS) as pool:
        pool.reset()
        os.kill(pool.call("run", (pid,))[3], signal.SIGKILL)
        with pytest.raises(WorkerDiedError, match="SIGKILL while no environment was running"):
            pool.step(noop())


def test_a_slow_but_healthy_block_is_no_hang():
    env_fns = counters(10, on_step=lambda env: time.sleep(0.1))
    with Pool(env_fns, workers=1, step_timeout=0.5) as pool:
        pool.reset()
        assert pool.step(noop(10)).valid.all()


@pytest.mark.parametrize("prefetch", [0, 1])
def test_an_automatic_reset_has_the_deadline_of_a_reset(prefetch):
    env_fns = counters(2, length=1, on_reset=lambda env: time.sleep(0.6))
    options = {"step_timeout": 0.3, "reset_timeout": 10, "autoreset_mode": "SameStep"}
    with Pool(env_fns, prefetch=prefetch, **options, **IN_WORKERS) as pool:
        pool.reset()
        assert pool.step(noop(2)).terminated.all()
        assert pool.step(noop(2)).terminated.all()


def test_time_between_calls_counts_towards_no_deadline():
    with Pool(counters(), step_timeout=0.2, **IN_WORKERS) as pool:
        pool.reset()
        pool.send(noop())
        time.sleep(0.5)
        assert pool.recv().valid.all()


def test_a_result_that_cannot_be_pickled_is_an_error_and_not_a_death():
    with Pool(counters(), **IN_WORKERS) as pool:
        pool.reset()
        with pytest.raises(Exception, match="pickle"):
            pool.call("run", (lambda env: threading.Lock(),))
        assert pool.step(noop()).valid.all()


def test_an_argument_that_cannot_be_pickled_reaches_no_worker():
    with Pool(counters(), **IN_WORKERS) as pool:
        with pytest.raises(Exception, match="pickle"):
            pool.set_attr("goal", [1, 1, 1, threading.Lock()])
        assert pool.get_attr("goal") == (0, 0, 0, 0)


def test_a_step_that_timed_out_does_not_answer_the_next(tmp_path):
    env_fns = counters(length=9, on_step=when(wait_for(tmp_path / "go"), t=1), inform=own_time)
    with AsyncVectorEnv(env_fns, **IN_WORKERS) as envs:
        envs.reset()
        envs.step_async(noop())
        with pytest.raises(multiprocessing.TimeoutError):
            envs.step_wait(timeout=0.05)
        (tmp_path / "go").touch()
        obs, *_, infos = envs.step(noop())
        assert obs[:, T].tolist() == infos["t"].tolist() == [2] * 4


def own_time(env):
    return {"t": env.t, "action": env.actions[-1] if env.actions else -1}


@pytest.mark.timeout(60, method="thread")
def test_an_interrupt_at_any_moment_leaves_later_results_fresh():
    armed, chance, interrupts = False, random.Random(0), 0

    def interrupt(number, frame):
        if armed:
            raise KeyboardInterrupt

    earlier = signal.signal(signal.SIGALRM, interrupt)
    try:
        with AsyncVectorEnv(counters(length=10**9, inform=own_time), **IN_WORKERS) as envs:
            envs.reset()
            while interrupts < 600:
                try:
                    armed = True
                    signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-6, 3e-4))
                    while True:
                        chance.choice(CALLS)(envs)
                except KeyboardInterrupt:
                    armed = False
                interrupts += 1
                obs, *_, infos = envs.step(np.full(4, 4))
                assert infos["action"].tolist() == [4] * 4
                assert obs[:, T].tolist() == infos["t"].tolist() == list(envs.call("t"))
    finally:
        signal.signal(signal.SIGALRM, earlier)


CALLS = [
    lambda envs: envs.step(noop()),
    lambda envs: envs.step([1, 1, 1, 1]),
    lambda envs: envs.call("index"),
    lambda envs: envs.reset(),
]
