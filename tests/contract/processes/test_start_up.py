"""Workers start from any caller, and build each environment once, away from it."""

import multiprocessing
import os
import threading
from collections import Counter as Tally

import gymnasium as gym
import psutil
import pytest

import stepwell
from stepwell import Pool
from tests.support import process_state
from tests.support.envs import Counter, T, counters, log_to, noop, staggered
from tests.support.reference import assert_matches_sync, tour


def pids(pool):
    return pool.call("run", (lambda env: os.getpid(),))


def through_make_vec(env_fns):
    spec = gym.envs.registration.EnvSpec("Logged-v0", entry_point=env_fns[0])
    return stepwell.make_vec(spec, len(env_fns), "async")


@pytest.mark.parametrize(
    "build",
    [
        Pool,
        lambda env_fns: stepwell.AsyncVectorEnv(env_fns, observation_mode="different"),
        lambda env_fns: stepwell.MOAsyncVectorEnv(env_fns),
        through_make_vec,
    ],
    ids=["Pool", "AsyncVectorEnv", "MOAsyncVectorEnv", "make_vec"],
)
def test_each_factory_runs_once_and_never_in_the_caller(build, tmp_path):
    log = tmp_path / "constructed"
    on_init = log_to(log, lambda env: os.getpid())
    with build(counters(on_init=on_init, reward_space=gym.spaces.Box(0, 1, (2,)))) as built:
        built.reset()
    builders = log.read_text().split()
    assert len(builders) == 4
    assert str(os.getpid()) not in builders


def test_without_workers_environments_live_in_the_caller():
    with Pool(counters(), workers=0) as pool:
        assert set(pids(pool)) == {os.getpid()}


def test_with_a_worker_each_environments_have_their_own_globals():
    env_fns = counters(on_init=process_state.load_level, inform=process_state.report_level)
    with Pool(env_fns, workers=4) as pool:
        assert pool.reset().infos["level"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(("context", "name"), [(None, "stepwell-templ"), ("fresh", "watchdog")])
def test_beside_the_workers_there_is_one_other_process(context, name):
    caller = psutil.Process()
    before = set(caller.children(recursive=True))
    with Pool(counters(), workers=2, context=context) as pool:
        started = set(caller.children(recursive=True)) - before
        (other,) = [child for child in started if child.pid not in pids(pool)]
        assert name in other.name() + other.cmdline()[-1]


@pytest.mark.parametrize(("num_envs", "workers"), [(7, 3), (1, 1), (5, 1), (5, 5)])
def test_any_layout_equals_the_reference(num_envs, workers, mode):
    env_fns = staggered(num_envs, inform=lambda env: {"draw": env.np_random.random()})
    assert_matches_sync(env_fns, tour(num_envs), mode, {"workers": workers})


@pytest.mark.parametrize("context", ["fresh", "fork", "spawn", "forkserver"])
def test_any_start_method_equals_the_reference(context):
    assert_matches_sync(staggered(), tour(4), "SameStep", {"workers": 2, "context": context})


def test_environments_are_shared_out_evenly_as_worker_of_says():
    with Pool(counters(7), workers=3) as pool:
        blocks = Tally(zip(pool.worker_of, pids(pool), strict=True))
    assert sorted(blocks.values()) == [2, 2, 3]
    assert sorted(worker for worker, _ in blocks) == [0, 1, 2]


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs affinity masks")
def test_the_defaults_keep_to_a_one_core_affinity_mask():
    allowed = os.sched_getaffinity(0)
    core = {max(allowed)}
    os.sched_setaffinity(0, core)
    try:
        with stepwell.AsyncVectorEnv(staggered()) as envs:
            assert len(set(pids(envs.pool))) == 1
            assert envs.call("run", lambda env: os.sched_getaffinity(0)) == (core,) * 4
        assert_matches_sync(staggered(), tour(4), "NextStep", {})
    finally:
        os.sched_setaffinity(0, allowed)


def test_a_captured_lock_needs_forks_and_the_error_says_so():
    lock = threading.Lock()
    env_fns = counters(inform=lambda env: {"locked": lock.locked()})
    with pytest.raises(Exception, match="leave out `context`"):
        Pool(env_fns, context="fresh")
    with Pool(env_fns) as pool:
        assert pool.reset().infos["locked"].tolist() == [False] * 4


@pytest.mark.parametrize("context", [None, "fresh"])
def test_an_environment_may_start_processes(context):
    def run_child(env):
        child = multiprocessing.get_context("fork").Process(target=os._exit, args=(7,))
        child.start()
        child.join()
        env.goal = child.exitcode

    # Gymnasium's default, daemon=True, would forbid this.
    with stepwell.AsyncVectorEnv([lambda: Counter(on_init=run_child)], context=context) as envs:
        assert envs.get_attr("goal") == (7,)


def test_a_pool_outlives_the_thread_that_built_it():
    pools = []
    thread = threading.Thread(target=lambda: pools.append(Pool(counters())))
    thread.start()
    thread.join()
    with pools.pop() as pool:
        pool.reset()
        assert pool.step(noop()).obs[:, T].tolist() == [1] * 4


def test_closing_a_pool_leaves_a_later_one_running():
    # The later pool's forked workers inherit the earlier one's descriptors.
    with Pool(counters()) as earlier, Pool(counters()) as later:
        workers = pids(earlier)
        later.reset()
        earlier.close()
        assert not any(map(psutil.pid_exists, workers))
        assert later.step(noop()).obs[:, T].tolist() == [1] * 4
