"""State that block-mates share is copied in time, and they keep every core."""

import importlib
import os
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from stepwell import EnvTimeoutError, Pool
from tests.support.envs import SimulatorError, break_down, counters, noop, when
from tests.support.faults import sleep_for_ever

SOURCE = """
import numpy as np

INFO, FRAME = {}, np.zeros(3, np.float32)

def refill_info(env):
    INFO.update(name=f"env {env.index}", at=[env.index, env.t])
    return INFO

def refill_frame(env):
    FRAME[:] = env.index, env.episode, env.t
    return FRAME
"""


@pytest.fixture
def world(tmp_path, monkeypatch):
    (tmp_path / "world.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("world")
    del sys.modules["world"]


def test_a_dict_that_all_refill_is_copied_in_time(world, transport, mode):
    with Pool(counters(inform=world.refill_info), autoreset_mode=mode, **transport) as pool:
        batches = [pool.reset(), pool.step(noop()), pool.step(noop())]
    for t, batch in enumerate(batches):
        assert batch.info_list == [{"name": f"env {it}", "at": [it, t]} for it in range(4)]


def test_a_frame_that_all_refill_is_copied_in_time(world):
    with Pool(counters(), workers=2) as pool:
        assert [frame[0] for frame in pool.map(world.refill_frame)] == [0, 1, 2, 3]


@pytest.mark.parametrize("hook", ["on_init", "on_reset"])
@pytest.mark.parametrize("fault", [break_down, sleep_for_ever])
def test_a_failure_at_the_start_points_to_the_shared_process(hook, fault):
    def notes(workers):
        env_fns = counters(2, **{hook: when(fault, index=1)})
        with (
            pytest.raises((SimulatorError, EnvTimeoutError)) as caught,
            Pool(env_fns, workers=workers, reset_timeout=0.5) as pool,
        ):
            pool.reset()
        return "".join(getattr(caught.value, "__notes__", []))

    assert "shares its process with environment 0" in notes(workers=1)
    assert "workers=len(env_fns)" not in notes(workers=2)


def test_a_later_failure_does_not():
    with Pool(counters(2, on_reset=when(break_down, episode=1)), workers=0) as pool:
        pool.reset()
        with pytest.raises(SimulatorError) as caught:
            pool.reset()
    assert "shares" not in "".join(caught.value.__notes__)


def note_cores(env):
    seen = vars(env).setdefault("cores", [])
    thread = threading.Thread(target=lambda: seen.append(len(os.sched_getaffinity(0))))
    thread.start()
    thread.join()
    seen.append(int(subprocess.check_output("nproc", env={})))


@pytest.mark.parametrize("prefetch", [0, 1])
def test_what_environments_start_has_every_core_at_every_stage(prefetch, tmp_path):
    cores = len(os.sched_getaffinity(0))
    hooks = dict.fromkeys(["on_init", "on_reset", "on_step"], note_cores)
    with Pool(counters(cores, **hooks), prefetch=prefetch) as pool:
        for _ in range(2):
            pool.reset()
            for pause in (0, 0, 0.02, 0, 0.02):  # Workers both spin and sleep.
                time.sleep(pause)
                pool.step(noop(cores))
            assert set(np.concatenate(pool.get_attr("cores"))) == {cores}
            pool.rebuild()


@pytest.mark.needs_hardware
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one core is all there is")
@pytest.mark.parametrize("pin_workers", ["auto", False])
def test_idle_workers_wait_on_a_core_each_unless_told_not_to(pin_workers):
    cores = os.sched_getaffinity(0)
    expected = [{core} if pin_workers else cores for core in sorted(cores)]
    with Pool(counters(len(cores)), workers=len(cores), pin_workers=pin_workers) as pool:
        pids, deadline = pool.map(lambda env: os.getpid()), time.monotonic() + 30
        time.sleep(0.1)
        while (found := list(map(os.sched_getaffinity, pids))) != expected:
            assert time.monotonic() < deadline, found
            pool.reset()  # On a busy machine, a worker stops pinning for some requests.
            time.sleep(0.05)
