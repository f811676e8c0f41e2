"""`stepwell.evaluate`, when its policy or its caller fails."""

import os
import signal
from functools import partial

import numpy as np
import pytest

from stepwell import Episode, WorkerDiedError, evaluate
from tests.support.envs import Counter, T, noop, when
from tests.support.faults import kill, once, segfault, sleep_for_ever

EPISODES = list(map(Episode, range(6)))
IN_WORKERS = {"policy_in": "workers", "on_failure": "restart", "restart_delay": 0, "workers": 1}

any_threads = pytest.mark.parametrize("threads", [False, True])


def uneven(**hooks):
    env = Counter(**hooks)
    env.on_reset = lambda env: setattr(env, "length", 2 + env.seeds[-1])
    return env


def idle(obs, env_ids, episode_start):
    return noop(len(env_ids))


class Recurrent:
    def __init__(self):
        self.steps = {}

    def __call__(self, obs, env_ids, episode_start):
        for env_id, start, t in zip(env_ids, episode_start, obs[:, T], strict=True):
            self.steps[env_id] = 0 if start else self.steps[env_id] + 1
            assert self.steps[env_id] == t
        return noop(len(env_ids))


@any_threads
@pytest.mark.parametrize("t", [2, 5], ids=["in the first command", "later"])
def test_a_new_workers_policy_sees_no_episode_from_its_middle(t, threads, tmp_path):
    make = partial(uneven, on_step=when(once(tmp_path / "done", kill), t=t))
    result = evaluate(Recurrent(), make, EPISODES, num_envs=3, threads=threads, **IN_WORKERS)
    assert (tmp_path / "done").exists()
    assert result.lengths.tolist() == [2, 3, 4, 5, 6, 7]


@any_threads
def test_a_policy_that_keeps_crashing_fails_no_episode(threads, tmp_path):
    def policy(obs, env_ids, episode_start):
        if (obs[:, T] == 1).any():
            segfault(None)
        return noop(len(env_ids))

    options = {"results": tmp_path / "out", "max_restarts": 1, "threads": threads}
    with pytest.raises(WorkerDiedError, match="a call of the policy"):
        evaluate(policy, uneven, EPISODES, num_envs=2, **options, **IN_WORKERS)
    assert (tmp_path / "out").read_text() == ""


def test_a_kill_during_a_call_of_the_policy_costs_a_rerun(tmp_path):
    def policy(obs, env_ids, episode_start):
        if np.any(obs[:, T] == 3):
            once(tmp_path / "done", kill)(None)
        return noop(len(env_ids))

    result = evaluate(policy, uneven, EPISODES, num_envs=3, **IN_WORKERS)
    assert (tmp_path / "done").exists()
    assert result.lengths.tolist() == [2, 3, 4, 5, 6, 7]


def test_a_timeout_that_the_callers_signal_handler_raises_is_raised():
    def give_up(number, frame):
        raise TimeoutError("the job's time is up")

    def signal_and_hang(env):
        os.kill(caller, signal.SIGUSR1)
        sleep_for_ever(env)

    caller, before = os.getpid(), signal.signal(signal.SIGUSR1, give_up)
    make = partial(Counter, on_step=signal_and_hang)
    try:
        with pytest.raises(TimeoutError, match="time is up"):
            evaluate(idle, make, 1, workers=1, step_timeout=20, close_timeout=0.1)
    finally:
        signal.signal(signal.SIGUSR1, before)
