"""Work that was sent goes on, and is recovered, while the caller makes no call to the pool."""

import gc
import logging
import os
import signal
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest

from stepwell import PolicyOutput, Pool, WorkerDiedError
from tests.support.envs import SimulatorError, T, break_down, counters, noop, wait_for, when
from tests.support.faults import kill, once, sleep_for_ever
from tests.support.signals import handling, raising, signal_caller
from tests.support.transports import TRANSPORTS, label

LOCK = threading.Lock()


@pytest.fixture(params=TRANSPORTS[1:] or TRANSPORTS, ids=label)
def transport(request):
    """Only workers have a background."""
    return request.param


def idle(obs, env_ids, episode_start):
    return noop(len(env_ids))


def touching(path, **state):
    return when(lambda env: path.touch(), **state)


def both(*hooks):
    return lambda env: [hook(env) for hook in hooks]


def eventually(condition):
    give_up_at = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < give_up_at
        time.sleep(0.005)


def background_threads():
    return [it for it in threading.enumerate() if it.name == "stepwell-background"]


def test_a_queued_rollout_starts(transport, tmp_path):
    with Pool(counters(2, 99, on_step=touching(tmp_path / "last", t=9)), **transport) as pool:
        pool.reset()
        sent = [pool.send_collect(idle, 3) for _ in range(3)]
        eventually((tmp_path / "last").exists)
        assert [it.result().last_obs[0, T] for it in sent] == [3, 6, 9]


def test_a_rollout_that_must_be_read_on_its_way_reaches_its_end(transport, tmp_path):
    def counting(obs, env_ids, episode_start, state):
        return PolicyOutput(noop(len(obs)), state=state + 1)

    env_fns = counters(2, 99, on_step=touching(tmp_path / "last", t=20))
    with Pool(env_fns, on_failure="restart", **transport) as pool:
        pool.reset()
        sent = pool.send_collect(counting, 20, state=np.zeros((2, 1 << 18)))
        eventually((tmp_path / "last").exists)
        assert (sent.result().state == 20).all()


@pytest.mark.parametrize("fault", [kill, sleep_for_ever])
@pytest.mark.parametrize("method", ["send", "send_collect"])
def test_a_lost_worker_is_replaced(transport, method, fault, tmp_path):
    hook = when(both(once(tmp_path / "lost", fault), touching(tmp_path / "again")), index=1, t=2)
    limit = {"step_timeout": 0.4} if fault is sleep_for_ever else {}
    with Pool(counters(2, 99, on_step=hook), on_failure="replay", **limit, **transport) as pool:
        pool.reset(seed=0)
        pool.step(noop(2))
        sent = pool.send(noop(2)) if method == "send" else pool.send_collect(idle, 1)
        eventually((tmp_path / "again").exists)
        assert sent.result().valid.all()
        assert pool.observe()[:, T].tolist() == [2, 2]


def test_a_loss_that_is_not_survived_is_raised_at_the_result(transport):
    with Pool(counters(2, on_step=when(kill, index=1)), **transport) as pool:
        pool.reset()
        sent = pool.send(noop(2))
        eventually(lambda: pool.statistics().worker_deaths)
        with pytest.raises(WorkerDiedError):
            sent.result()


def test_the_caller_may_use_the_pool_while_the_thread_waits(transport, tmp_path):
    env_fns = counters(2, 9999, on_step=when(wait_for(tmp_path / "go"), index=0))
    with Pool(env_fns, **transport) as pool:
        pool.reset()
        for t in range(1, 6):
            last = pool.send_collect(idle, 1, env_ids=[0])
            time.sleep(0.02)
            assert pool.step(noop(1), [1]).obs[0, T] == t
        (tmp_path / "go").touch()
        assert last.result().last_obs[0, T] == 5


def test_there_is_a_thread_only_while_there_is_work_for_it():
    eventually(lambda: not background_threads())
    with Pool(counters(2), workers=2) as pool:
        pool.reset()
        pool.step(noop(2))
        pool.collect(idle, 2)
        assert not background_threads()
        pool.send(noop(2)).result()
        assert len(background_threads()) == 1
        eventually(lambda: not background_threads())
        pool.send(noop(2))
    eventually(lambda: not background_threads())


def test_a_pool_that_is_dropped_with_work_in_the_background_closes(tmp_path):
    hooks = {"on_step": lambda env: time.sleep(0.01), "on_close": touching(tmp_path / "closed")}
    pool = Pool(counters(1, **hooks), workers=1)
    pool.reset()
    pool.send_collect(idle, 9999)
    time.sleep(0.05)
    del pool
    gc.collect()
    assert (tmp_path / "closed").exists()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_fork_that_is_made_while_the_thread_waits_is_refused_and_does_not_hang(tmp_path):
    with Pool(counters(1, on_step=wait_for(tmp_path / "go")), workers=1) as pool:
        pool.reset()
        sent = pool.send_collect(idle, 1)
        time.sleep(0.05)
        if not (child := os.fork()):
            try:
                pool.get_attr("t")
            except RuntimeError as error:
                os._exit(7 * ("belongs to process" in str(error)))
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        (tmp_path / "go").touch()
        assert len(sent.result()) == 1


class Calling(logging.Handler):
    def __init__(self, function):
        super().__init__(logging.WARNING)
        self.emit = lambda record: function()


@contextmanager
def at_a_warning(function):
    logging.getLogger("stepwell").addHandler(handler := Calling(function))
    try:
        yield
    finally:
        logging.getLogger("stepwell").removeHandler(handler)


def failing_once(tmp_path, **options):
    hook = when(once(tmp_path / "done", break_down), index=0)
    env_fns = counters(2, on_step=hook, on_close=touching(tmp_path / "closed"))
    pool = Pool(env_fns, workers=2, on_failure="restart", **options)
    pool.reset()
    return pool


def test_a_log_handler_on_the_thread_is_refused_but_may_close(tmp_path):
    errors = []

    def use():
        try:
            pool.observe()
        except RuntimeError as error:
            errors.append(str(error))
        pool.close()

    with failing_once(tmp_path) as pool, at_a_warning(use):
        pool.send(noop(2))
        eventually((tmp_path / "closed").exists)
        eventually(lambda: not background_threads())
    assert "set a flag" in errors[0]


@pytest.mark.parametrize("method", ["recv", "close"])
def test_an_error_on_the_thread_reaches_the_next_call_and_stops_no_close(method, tmp_path, caplog):
    with failing_once(tmp_path) as pool:
        with at_a_warning(lambda: break_down(None)):
            pool.send(noop(2))
            eventually(lambda: not background_threads())
        if method == "recv":
            with pytest.raises(SimulatorError):
                pool.recv()
    assert (tmp_path / "closed").exists()
    assert ("in the background" in caplog.text) == (method == "close")


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_the_caller_is_not_forked_while_it_may_hold_a_lock(tmp_path):
    def hook(env):
        once(tmp_path / "done", kill)(env)
        with LOCK:
            pass

    with Pool(counters(1, on_step=hook), context="fork", on_failure="replay") as pool:
        pool.reset()
        with LOCK:
            sent = pool.send_collect(idle, 2)
            time.sleep(0.4)
        assert sent.result(30).valid.all()


def test_a_rollout_whose_wait_was_interrupted_reaches_its_end(tmp_path):
    def counting(obs, env_ids, episode_start, state):
        return PolicyOutput(noop(len(obs)), state=state + 1)

    hook = both(when(signal_caller(signal.SIGUSR1), t=1), touching(tmp_path / "last", t=20))
    with Pool(counters(1, 99, on_step=hook), on_failure="restart") as pool:
        pool.reset()
        with handling(signal.SIGUSR1, raising(KeyboardInterrupt)), pytest.raises(KeyboardInterrupt):
            pool.collect(counting, 20, state=np.zeros((1, 1 << 19)))
        eventually((tmp_path / "last").exists)
