"""A rollout's arrays are its user's alone, and it takes little more memory than they do."""

import gc
import importlib
import os
import sys
import threading
import tracemalloc
import weakref
from pathlib import Path

import numpy as np
import psutil
import pytest
from gymnasium import spaces

from stepwell import PolicyOutput, Pool
from tests.support.envs import T, break_down, counters, noop, when
from tests.support.scripts import run_python

SIDE = 256
IMAGES = {
    "observation_space": spaces.Box(0, 255, (SIDE, SIDE), np.uint8),
    "observe": lambda env: np.full((SIDE, SIDE), env.t % 256, np.uint8),
}
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.mark.parametrize("steps", [2, 40], ids=["copied", "mapped"])
def test_later_rollouts_change_none_that_is_kept_and_show_nothing_of_earlier_ones(transport, steps):
    env_fns = counters(2, 999, inform=lambda env: {"early": 1} if env.t <= steps else {}, **IMAGES)
    with Pool(env_fns, **transport) as pool:
        pool.reset()
        kept = {}
        for number in range(6):
            rollout = pool.step_many([noop(2)] * steps)
            assert (rollout.obs[:, 1, 9, 9] == np.arange(steps) + number * steps).all()
            assert all(bool(batch.infos) == (number == 0) for batch in rollout)
            if number in (1, 4):
                kept[number] = rollout.obs[1:, 0]
            else:
                rollout.obs[:] = 255
    for number, obs in kept.items():
        assert (np.arange(1, steps) + number * steps == obs.T).all()


@linux
def test_a_fork_and_its_parent_do_not_change_each_others_rollouts(tmp_path):
    code = """
import os
import numpy as np
from stepwell import Pool
from tests.contract.test_rollout_memory import IMAGES, counters, noop

with Pool(counters(2, 999, **IMAGES), workers=2) as pool:
    pool.reset()
    obs = pool.step_many([noop(2)] * 40).obs
    (changed, change), (waited, wait) = os.pipe(), os.pipe()
    if not os.fork():
        obs[0] = 200
        os.write(change, b"!")
        os.read(waited, 1)
        os._exit(int(obs[1:, 0, 0, 0].tolist() != list(range(1, 40))))
    os.read(changed, 1)
    print(obs[0].max())
    obs[1] = 200
    del obs
    for _ in range(4):
        pool.step_many([noop(2)] * 40)
    os.write(wait, b"!")
    print(os.wait()[1])
"""
    assert run_python("-c", code, cwd=tmp_path) == ["0", "0"]


@linux
def test_a_fork_shares_no_rollout_that_is_old_written_to_or_not_yet_taken(tmp_path):
    code = """
import os
from stepwell import Pool
from tests.contract.test_rollout_memory import IMAGES, counters, noop

def fork_and_write(take):
    if not os.fork():
        for obs in take():
            obs[:] = 200
        os._exit(0)
    assert os.wait()[1] == 0

with Pool(counters(2, 999, **IMAGES), workers=2, context="fresh") as pool:
    pool.reset()
    kept = [pool.step_many([noop(2)] * 40).obs for _ in range(5)]
    kept[0][0] = 1
    fork_and_write(lambda: kept)
    kept[4][0] = 2
    fork_and_write(lambda: kept)
    pending = pool.send_collect(lambda obs, env_ids, episode_start: noop(len(obs)), 40)
    pool.get_attr("t")
    fork_and_write(lambda: [pending.result().obs])
    kept.append(pending.result().obs)
print(*[obs[0].max() for obs in kept], kept[5][-1].max())
"""
    printed = run_python("-c", code, cwd=tmp_path)
    assert " ".join(printed) == "1 40 80 120 2 200 239"


def store_mappings():
    with open("/proc/self/maps") as maps:
        return sum("stepwell-store" in line for line in maps)


@linux
@pytest.mark.fast_link
def test_a_later_rollout_needs_no_new_pages_and_leaves_no_mapping(monkeypatch):
    import resource

    gc.collect()
    before = store_mappings()
    with Pool(counters(2, 999, **IMAGES), workers=2) as pool:
        pool.reset()
        pool.step_many([noop(2)] * 200).obs.max()
        monkeypatch.delattr(os, "posix_fallocate")
        monkeypatch.delattr(psutil, "virtual_memory")
        obs = pool.step_many([noop(2)] * 200).obs
        faults = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        assert obs.max() == 255
        assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - faults < 50  # Or else 400.
        del obs
        with pytest.raises(AttributeError, match="virtual_memory"):
            pool.step_many([noop(2)] * 210)  # It fits the same file, but has more pages.
        monkeypatch.undo()
    gc.collect()
    assert store_mappings() <= before


@linux
def test_rollouts_that_are_kept_hold_no_descriptors():
    with Pool(counters(2, 999, **IMAGES), workers=2) as pool:
        pool.reset()
        kept = [pool.step_many([noop(2)] * 40) for _ in range(4)]
        before = psutil.Process().num_fds()
        kept += [pool.step_many([noop(2)] * 40) for _ in range(4)]
        assert psutil.Process().num_fds() == before


class Counting:
    """A policy that counts its own calls, beside a large state."""

    calls = 0

    def __call__(self, obs, env_ids, episode_start, state):
        self.calls += 1
        return PolicyOutput(noop(len(obs)), {"calls": [self.calls] * len(obs)}, state + 1)


def test_earlier_states_of_a_policy_are_not_kept_and_its_copy_goes_on(transport):
    state = np.zeros((2, 1 << 16))  # 1 MB, and so 150 MB for all steps.
    with Pool(counters(2, 999), on_failure="replay", **transport) as pool:
        pool.reset()
        tracemalloc.start()
        try:
            rollout = pool.collect(Counting(), 150, state=state)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert (rollout.state == 150).all()
    assert rollout.record["calls"][:, 1].tolist() == list(range(1, 151))
    assert rollout.last_obs[:, T].tolist() == [150] * 2
    assert peak < 75e6


@linux
def test_a_workers_link_does_not_hold_every_steps_state():
    def shared_bytes(obs, env_ids, episode_start, state):
        paths = [f"/proc/self/fd/{it}" for it in os.listdir("/proc/self/fd")]
        links = [it for it in paths if "stepwell-link" in os.path.realpath(it)]
        held = sum(os.stat(it).st_blocks * 512 for it in links)
        return PolicyOutput(noop(1), {"held": [held]}, state + 1)

    with Pool(counters(1, 999), on_failure="replay", workers=1) as pool:
        pool.reset()
        rollout = pool.collect(shared_bytes, 100, state=np.zeros((1, 1 << 17)))
    assert rollout.record["held"].max() < 25e6


_ALL_THREADS = threading.Barrier(32)


def meet():
    _ALL_THREADS.wait(20)


def private_bytes(env):
    with open("/proc/self/status") as status:
        return next(int(it.split()[1]) << 10 for it in status if it.startswith("RssAnon"))


@linux
@pytest.mark.fast_link
@pytest.mark.parametrize(
    "kind", ["numpy", pytest.param("torch", marks=pytest.mark.needs(package="torch"))]
)
def test_threads_share_a_policys_weights_until_one_writes_to_them(kind):
    weights = importlib.import_module(kind).ones(1 << 20)  # 4 or 8 MB.

    def policy(obs, env_ids, episode_start):
        meet()
        weights[0] += int(env_ids[0])
        record = {"held": [private_bytes(None)], "sum": [float(weights.sum())]}
        return PolicyOutput(noop(1), record)

    with Pool(counters(32, 9), workers=1, threads=True) as pool:
        pool.reset()
        before, *_ = pool.map(private_bytes)
        record = pool.collect(policy, 2).record
    assert record["sum"].tolist() == [[(1 << 20) + it * t for it in range(32)] for t in (1, 2)]
    assert record["held"].max() - before < 60e6


def test_an_error_that_was_survived_keeps_none_of_the_callers_variables():
    def step_with_data(pool):
        data = np.zeros(4)
        pool.step_many(np.zeros((2, 4), int))
        return weakref.ref(data)

    env_fns = counters(on_step=when(break_down, index=0))
    with Pool(env_fns, workers=2, on_failure="restart") as pool:
        pool.reset(seed=0)
        data = step_with_data(pool)
        assert pool.statistics().exceptions == 1
        assert data() is None


@linux
@pytest.mark.fast_link
def test_a_store_that_is_kept_for_later_holds_no_copy_of_a_record():
    def policy(obs, env_ids, episode_start):
        return PolicyOutput(noop(len(env_ids)), {"wide": np.ones((len(env_ids), 30))})

    with Pool(counters(8, 9999), workers=2) as pool:
        pool.reset()
        record = pool.collect(policy, 2000).record["wide"]
        files = [it for it in Path("/proc/self/fd").iterdir() if it.exists()]
        (store,) = [it.stat() for it in files if "stepwell-store" in str(it.readlink())]
    assert record.all()
    assert store.st_blocks * 512 < record.nbytes / 2
