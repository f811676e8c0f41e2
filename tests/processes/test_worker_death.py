"""A dead worker is an error, never a wait."""

import os
import signal
import threading

import pytest

from stepwell import Pool, WorkerDiedError
from tests.support.envs import counters, noop, when

pytestmark = pytest.mark.timeout(20)


def kill(env):
    os.kill(os.getpid(), signal.SIGKILL)


def run(env_fns, **options):
    with Pool(env_fns, workers=2, **options) as pool:
        pool.reset()
        for _ in range(5):
            pool.step(noop())


@pytest.mark.parametrize("context", [None, "fork"])
@pytest.mark.parametrize(
    "hooks",
    [
        {"on_init": when(kill, index=2)},
        {"on_reset": when(kill, index=2)},
        {"on_step": when(kill, index=2, t=2)},
    ],
    ids=["constructor", "reset", "step"],
)
def test_a_killed_worker_raises_with_the_signal(hooks, context):
    with pytest.raises(WorkerDiedError, match="SIGKILL"):
        run(counters(**hooks), context=context)


def test_a_worker_that_exits_raises_with_its_status():
    with pytest.raises(WorkerDiedError, match="43"):
        run(counters(on_step=when(lambda env: os._exit(43), index=2)), context="fork")


def test_a_worker_killed_while_idle_fails_the_next_step():
    with Pool(counters(), workers=2, context="fork") as pool:
        pool.reset()
        (pid,) = pool.call("run", (lambda env: os.getpid(),), env_ids=[3])
        os.kill(pid, signal.SIGKILL)
        with pytest.raises(WorkerDiedError, match="SIGKILL"):
            pool.step(noop())


def test_a_death_in_a_call_raises():
    with Pool(counters(), workers=2, context="fork") as pool, pytest.raises(WorkerDiedError):
        pool.call("run", (kill,), env_ids=[0])


def test_a_result_that_cannot_be_pickled_is_an_error_and_not_a_death():
    with Pool(counters(), workers=2, context="fork") as pool:
        pool.reset()
        with pytest.raises(Exception, match="pickle"):
            pool.call("run", (lambda env: threading.Lock(),))
        assert pool.step(noop()).valid.all()


def test_an_argument_that_cannot_be_pickled_reaches_no_worker():
    with Pool(counters(), workers=2, context="fork") as pool:
        with pytest.raises(Exception, match="pickle"):
            pool.set_attr("goal", [1, 1, 1, threading.Lock()])
        assert pool.get_attr("goal") == (0, 0, 0, 0)
