"""An exception pauses its command until the pool has decided, and nothing meanwhile is lost."""

import logging
import os
import signal
import time
from functools import partial
from unittest import mock

import numpy as np
import pytest

import stepwell
from stepwell import Pool
from tests.support.compare import assert_identical
from tests.support.envs import SimulatorError, T, break_down, counters, log_to, noop, when
from tests.support.faults import kill, once, pid
from tests.support.runs import SENSITIVE, play, results

pytestmark = pytest.mark.timeout(60)

REPLAYING = {"on_failure": "replay", "restart_delay": 0}


def both(first, second):
    return lambda env: (first(env), second(env))


def test_work_that_was_queued_behind_it_runs_once_and_in_order(transport, tmp_path):
    def run(pool):
        pool.reset(seed=0)
        seen = []
        for step in range(6):
            sent = [pool.send([step % 5], [env_id]) for env_id in range(6)]
            seen += [results(each.result()) for each in sent]
        return seen, pool.get_attr("actions")

    hook = when(once(tmp_path / "done", break_down), index=0, t=3)
    with (
        Pool(counters(6, 9, on_step=hook, **SENSITIVE), **transport, **REPLAYING) as broken,
        Pool(counters(6, 9, **SENSITIVE), workers=0) as whole,
    ):
        assert_identical(run(broken), run(whole))
        assert broken.statistics().replays == (1, 0, 0, 0, 0, 0)


def test_a_rollout_that_was_queued_behind_it_is_whole(transport, tmp_path):
    def run(pool):
        pool.reset(seed=0)
        step = pool.send([1], [0])
        rollout = pool.send_collect(lambda obs, ids, starts: np.ones(len(ids), int), 5, env_ids=[1])
        return results(step.result()), rollout.result().obs

    hook = when(once(tmp_path / "done", break_down), index=0)
    with (
        Pool(counters(on_step=hook, **SENSITIVE), **transport, **REPLAYING) as broken,
        Pool(counters(**SENSITIVE), workers=0) as whole,
    ):
        assert_identical(run(broken), run(whole))


@pytest.mark.parametrize("threads", [False, True])
def test_a_worker_that_dies_while_paused_is_rolled_back(threads, tmp_path, monkeypatch):
    hook = when(once(tmp_path / "done", break_down), index=1, t=3)
    env_fns = counters(3, 3, on_step=hook, **SENSITIVE)
    with (
        Pool(env_fns, workers=1, threads=threads, **REPLAYING) as broken,
        Pool(counters(3, 3, **SENSITIVE), workers=0) as whole,
    ):
        worker, supervisor = broken.map(pid)[0], broken._group.supervisor
        decide = supervisor.on_exception

        def decide_after_a_kill(stopped):
            os.kill(worker, signal.SIGKILL)
            return decide(stopped)

        monkeypatch.setattr(supervisor, "on_exception", decide_after_a_kill)
        assert_identical(play(broken, 12, seed=0), play(whole, 12, seed=0))
        seen = broken.statistics()
    assert (seen.exceptions, seen.worker_deaths, sum(seen.restarts)) == (1, 1, 0)


@pytest.mark.parametrize("is_rollout", [False, True])
def test_a_death_in_the_replay_costs_the_others_nothing(is_rollout, tmp_path):
    def run(pool):
        pool.reset(seed=0)
        actions = np.arange(24).reshape(8, 3) % 5
        if is_rollout:
            return pool.step_many(actions).obs[1:]
        return np.stack([pool.step(each).obs for each in actions])

    def die_in_the_replay(env):
        if env.t == 2 and (tmp_path / "raised").exists():
            once(tmp_path / "died", kill)(env)

    hook = both(die_in_the_replay, when(once(tmp_path / "raised", break_down), t=4))
    env_fns = counters(3, 20, on_step=when(hook, index=1), **SENSITIVE)
    with (
        Pool(env_fns, workers=1, **REPLAYING) as broken,
        Pool(counters(3, 20, **SENSITIVE), workers=0) as whole,
    ):
        assert_identical(run(broken)[:, [0, 2]], run(whole)[:, [0, 2]])
        assert broken.statistics().worker_deaths == 1


def test_a_long_rollout_is_replayed_from_the_pools_journal(transport, tmp_path):
    def run(pool):
        pool.reset(seed=0)
        return pool.step_many(np.arange(1500 * 4).reshape(-1, 4) % 5).obs

    first, second = (once(tmp_path / name, break_down) for name in "ab")
    hook = both(when(first, index=0, t=700), when(second, index=1, t=1400))
    with (
        Pool(counters(4, 2000, on_step=hook, **SENSITIVE), **transport, **REPLAYING) as broken,
        Pool(counters(4, 2000, **SENSITIVE), workers=0) as whole,
    ):
        assert_identical(run(broken), run(whole))
        assert broken.statistics().replays == (1, 1, 0, 0)


@pytest.mark.parametrize("on_failure", ["raise", "restart"])
def test_closing_ends_it_and_closes_every_environment_once(on_failure, transport, tmp_path, caplog):
    hooks = {"on_step": when(break_down, index=0), "on_close": log_to(tmp_path / "closed", index)}
    pool = Pool(counters(**hooks), on_failure=on_failure, **transport)
    pool.reset(seed=0)
    pool.send([0], [0])
    pool.close()
    closed = (tmp_path / "closed").read_text().split()
    # It may have been restarted by then, which closes one more instance.
    assert sorted(closed) in (list("0123"), list("00123"))
    assert "killed" not in caplog.text


def index(env):
    return env.index


def test_the_pool_goes_on_if_it_can_not_read_why(tmp_path):
    hook = when(once(tmp_path / "done", break_down), index=0)
    with Pool(counters(2, on_step=hook), workers=1) as pool:
        pool.reset(seed=0)
        with (
            mock.patch.object(pool._group.backend, "decode", side_effect=ImportError("unreadable")),
            pytest.raises(ImportError, match="unreadable"),
        ):
            pool.step(noop(2))
        assert pool.reset(seed=0).obs[:, T].tolist() == [0, 0]
        assert pool.step(noop(2)).obs[:, T].tolist() == [1, 1]


@pytest.mark.parametrize("threads", [False, True])
def test_a_failure_is_logged_before_its_wait(threads, caplog):
    env_fns = counters(2, on_step=when(break_down, index=0))
    with Pool(env_fns, on_failure="restart", restart_delay=30, workers=1, threads=threads) as pool:
        pool.reset(seed=0)
        pool.step(noop(2))
        pool.step(noop(2))
        sent = pool.send(noop(2))
        while "failure 2 of 3" not in caplog.text:
            time.sleep(0.01)
        assert not sent.done()
        pool.close(timeout=0)


def test_a_restart_is_reported_long_after_the_first_steps(transport):
    env_fns = counters(4, 1000, on_step=when(break_down, index=1, t=110))
    with Pool(env_fns, on_failure="restart", max_restarts=1, **transport) as pool:
        pool.reset(seed=0)
        batches = [pool.step(noop()) for _ in range(230)]
    failed = [step for step, it in enumerate(batches, 1) if "env_failure" in it.info_list[1]]
    assert failed == [110, 221]


def test_a_failure_file_has_the_steps_of_chunks(transport, tmp_path):
    env_fns = counters(2, 20, on_step=when(break_down, index=1, t=8), **SENSITIVE)
    options = {"autoreset_mode": "Disabled", "journal": True, "failure_dir": tmp_path}
    with Pool(env_fns, on_failure="restart", **options, **transport) as pool:
        pool.reset(seed=0)
        pool.step([4, 4])
        for _ in range(3):
            for future in pool.send_play(np.tile([1, 2, 3], (2, 1)), chunked=True).values():
                future.result()
    (path,) = tmp_path.iterdir()
    with pytest.raises(SimulatorError):
        stepwell.replay(path, env_fns[1])
    stepwell.replay(path, partial(env_fns[1], on_step=index))  # Raises if the results differ.


def test_closing_does_not_raise_the_errors_of_the_command_that_it_ends(transport):
    pool = Pool(counters(16, on_step=break_down), **transport)
    pool.reset(seed=0)
    sent = pool.send(noop(16))
    while not pool.statistics().exceptions:  # Each row pauses the step once.
        sent.done()
    pool.close()


def test_the_pause_is_not_counted_as_stepping():
    env_fns = counters(2, on_step=when(break_down, index=0))
    with Pool(env_fns, workers=0, on_failure="restart") as pool:
        pool.reset(seed=0)
        pool.send(noop(2))
        time.sleep(0.5)
        pool.recv()
        assert pool.statistics().stepping < 0.25


@pytest.mark.parametrize("on_failure", ["restart", "replay"])
def test_a_kill_in_a_restore_is_not_held_against_the_environment(on_failure, tmp_path):
    def fail(env):
        if (tmp_path / "saved").exists():
            once(tmp_path / "killed", kill)(env)
        when(once(tmp_path / "raised", break_down), t=3)(env)

    options = {"on_failure": on_failure, "journal": True, "prefetch": 1, "workers": 1}
    with Pool(counters(1, 20, on_step=fail, **SENSITIVE), restart_delay=0, **options) as pool:
        pool.reset(seed=0)
        pool.step([0])
        pool.save(tmp_path / "saved")
        pool.restore(tmp_path / "saved")
        seen = pool.statistics()
        assert (seen.worker_deaths, seen.restarts) == (1, (0,))
        pool.step([0])
        assert pool.step([0]).valid.tolist() == [on_failure == "replay"]


@pytest.mark.parametrize("on_failure", ["raise", "restart"])
def test_work_that_was_queued_behind_it_runs_before_closing(on_failure, transport, tmp_path):
    env_fns = counters(on_step=when(break_down, index=0))
    with Pool(env_fns, on_failure=on_failure, **transport) as pool:
        pool.reset(seed=0)
        pool.send([0], [0])
        pool.send_call("run", (log_to(tmp_path / "called", index),), env_ids=[1])
    assert (tmp_path / "called").read_text().split() == ["1"]


@pytest.mark.parametrize("is_after", [False, True], ids=["before", "after"])
@pytest.mark.parametrize("number", [1, 3], ids=["its first part", "its second part"])
def test_ctrl_c_around_it_leaves_nothing_for_the_next_command(number, is_after, tmp_path):
    hook = when(once(tmp_path / "done", break_down), index=0)
    with Pool(counters(2, 9, on_step=hook), workers=0, on_failure="restart") as pool:
        pool.reset(seed=0)
        worker, calls = pool._group.handles[0].worker.worker, []
        handle = worker.handle

        def interrupted(command):
            calls.append(command)
            reply = handle(command) if is_after or len(calls) != number else None
            if len(calls) == number:
                raise KeyboardInterrupt
            return reply

        with mock.patch.object(worker, "handle", interrupted), pytest.raises(KeyboardInterrupt):
            pool.step([1, 1])
        assert pool.get_attr("index") == (0, 1)
        pool.step([2, 2])
        assert pool.get_attr("actions")[1] == [1, 2][number == 1 and not is_after :]


def test_an_error_while_deciding_is_the_commands_error(tmp_path):
    hook = when(once(tmp_path / "done", break_down), index=0)
    with Pool(counters(2, on_step=hook), workers=1, on_failure="restart") as pool:
        pool.reset(seed=0)
        with mock.patch.object(logging.getLogger("stepwell"), "filter", side_effect=LookupError):
            sent = pool.send(noop(2))
            with pytest.raises(LookupError):
                sent.result()
        assert list(pool.needs_reset) == [0, 1]
        pool.reset(seed=0)
        assert pool.step(noop(2)).obs[:, T].tolist() == [1, 1]
