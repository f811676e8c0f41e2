"""Failures in a row are waited out, and rare ones don't add up."""

import re
import time
from functools import partial

import pytest

from stepwell import Pool, WorkerDiedError
from stepwell._protocol.failures import FailurePolicy
from tests.support.envs import Counter, SimulatorError, break_down, log_to, noop, when
from tests.support.faults import kill, once

WORKER = {"workers": 1}


def test_the_delay_doubles_up_to_a_minute():
    delays = [FailurePolicy().delay(streak) for streak in [*range(1, 10), 10**6]]
    assert delays == [0, 1, 2, 4, 8, 16, 32, 60, 60, 60]
    assert FailurePolicy(restart_delay=90).delay(5) == 90


def fails(path, times, hook):
    """A hook that notes the time of each call, and runs `hook` in the first `times`."""

    def guarded(env):
        log_to(path, lambda env: time.monotonic())(env)
        if len(path.read_text().split()) <= times:
            hook(env)

    return guarded


@pytest.mark.parametrize("on_failure", ["restart", "replay"])
@pytest.mark.parametrize("stage", ["on_init", "on_reset", "on_step"])
@pytest.mark.parametrize("hook", [break_down, kill])
def test_an_outage_is_waited_out_and_is_no_hang(hook, stage, on_failure, tmp_path):
    calls = tmp_path / "calls"
    make = partial(Counter, **{stage: fails(calls, 5, hook)})
    options = {"max_restarts": None, "restart_delay": 0.08, "step_timeout": 0.5}
    with Pool([make], on_failure=on_failure, **WORKER, **options) as pool:
        pool.reset(seed=0)
        while not pool.step(noop(1)).terminated[0]:
            pass
        assert pool.statistics().timeouts == 0
    times = [float(each) for each in calls.read_text().split()]
    assert times[5] - times[4] >= 0.64
    assert times[5] - times[1] >= 0.08 + 0.16 + 0.32 + 0.64


def test_block_mates_share_one_wait(caplog):
    options = {"on_failure": "restart", "restart_delay": 0.01, "autoreset_mode": "SameStep"}
    with Pool([partial(Counter, on_step=break_down)] * 8, workers=0, **options) as pool:
        pool.reset()
        pool.step_many([noop(8)] * 3)
    assert re.findall(r"waits (\S+) s", caplog.text) == ["0.01", "0.02"]


def test_the_first_restart_is_at_once(tmp_path):
    make = partial(Counter, on_step=once(tmp_path / "once", break_down))
    with Pool([make], workers=0, on_failure="restart", restart_delay=1e6) as pool:
        pool.reset()
        assert [pool.step(noop(1)).valid[0] for _ in range(3)] == [False, False, True]


@pytest.mark.timeout(30)
@pytest.mark.parametrize("hook", [break_down, kill])
def test_closing_cuts_the_wait_short(hook, caplog):
    make = partial(Counter, on_reset=hook)
    with Pool([make], on_failure="restart", restart_delay=1e6, workers=1) as pool:
        pool.send_reset()
        while ("failure 2 of 3" if hook is kill else "2 times in a row") not in caplog.text:
            with pytest.raises(TimeoutError):
                pool.recv(timeout=0.2)
        pool.close(0)


@pytest.mark.parametrize("in_rollouts", [False, True])
@pytest.mark.parametrize("hook", [break_down, kill])
def test_rare_failures_of_a_continuing_task_do_not_add_up(hook, in_rollouts):
    make = partial(Counter, length=10**9, on_step=when(hook, t=101))
    with Pool([make], on_failure="restart", restart_delay=1e6, **WORKER) as pool:
        pool.reset()
        if in_rollouts:
            pool.step_many([noop(1)] * 620)
        for _ in range(0 if in_rollouts else 620):
            pool.step(noop(1))
        assert pool.statistics().restarts == (6,)


@pytest.mark.parametrize(("hook", "error"), [(break_down, SimulatorError), (kill, WorkerDiedError)])
def test_frequent_ones_do(hook, error):
    make = partial(Counter, length=10**9, on_step=when(hook, t=100))
    with Pool([make], on_failure="restart", restart_delay=0, **WORKER) as pool:
        pool.reset()
        with pytest.raises(error):
            pool.step_many([noop(1)] * 620)
        assert pool.statistics().restarts == (3,)


def test_a_replay_that_a_kill_cuts_short_is_begun_again(tmp_path):
    def hook(env):
        when(once(tmp_path / "first", kill), t=3)(env)
        if (tmp_path / "first").exists():
            once(tmp_path / "second", kill)(env)

    options = {"on_failure": "replay", "restart_delay": 0}
    with Pool([partial(Counter, length=9, on_step=hook)], **WORKER, **options) as pool:
        pool.reset(seed=0)
        assert pool.step_many([noop(1)] * 5).valid.all()
        assert pool.statistics().worker_deaths == 2


@pytest.mark.parametrize("delay", [-1, None, "1", float("nan"), float("inf")])
def test_a_bad_delay_is_refused(delay):
    with pytest.raises(ValueError, match="restart_delay must be a number of seconds"):
        Pool([Counter], restart_delay=delay)
