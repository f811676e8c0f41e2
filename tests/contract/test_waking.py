"""Workers that have fallen asleep between two calls."""

import os
import time

import pytest

from stepwell import Pool
from tests.support.envs import T, counters, log_to, noop
from tests.support.transports import PORTABLE

LONG_ENOUGH_TO_SLEEP = 0.1


def test_a_send_wakes_every_worker_without_waiting_for_recv(transport, tmp_path):
    path = tmp_path / "steps"
    path.touch()
    with Pool(counters(on_step=log_to(path, lambda env: env.index)), **transport) as pool:
        pool.reset()
        time.sleep(LONG_ENOUGH_TO_SLEEP)
        pool.send(noop())
        deadline = time.monotonic() + 20
        while len(path.read_text().split()) < 4:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        assert pool.recv().obs[:, T].tolist() == [1] * 4


@pytest.mark.fast_link
@pytest.mark.needs_hardware
@pytest.mark.skipif(PORTABLE, reason="only the ring knows of cores")
@pytest.mark.parametrize("env_ids", [None, [0, 1]], ids=["lock step", "chosen"])
@pytest.mark.parametrize("neighbour", [0, 1])
def test_the_worker_on_the_callers_core_is_woken_last(neighbour, env_ids, monkeypatch):
    from stepwell._backends.process.ring import _REQUESTS

    allowed, rung, ring = os.sched_getaffinity(0), [], os.eventfd_write
    if len(allowed) < 2:
        pytest.skip("needs two cores")
    cores = sorted(allowed)
    with Pool(counters(2), workers=2) as pool:
        pool.map(lambda env: os.sched_setaffinity(0, {cores[env.index]}))
        pool.reset()
        doorbells = [handle.worker.link._doorbell for handle in pool._group.handles]
        os.sched_setaffinity(0, {cores[neighbour]})
        try:
            while not all(it.worker.link._memory[_REQUESTS] for it in pool._group.handles):
                time.sleep(0.01)
            time.sleep(LONG_ENOUGH_TO_SLEEP)  # A first sleep ends by itself, so let that pass.
            monkeypatch.setattr(os, "eventfd_write", lambda *it: (rung.append(it[0]), ring(*it)))
            pool.step(noop(2), env_ids)
        finally:
            os.sched_setaffinity(0, allowed)
        assert list(dict.fromkeys(rung)) == [doorbells[1 - neighbour], doorbells[neighbour]]
