"""A pool is for one thread at a time, and says so."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from stepwell import Pool
from tests.support.envs import T, counters, noop, wait_for, when

USES = [
    lambda pool: pool.step(noop()),
    lambda pool: pool.step([0], [0]),
    lambda pool: pool.send(noop()),
    lambda pool: pool.get_attr("t"),
    lambda pool: pool.set_attr("goal", 1),
    lambda pool: pool.broadcast("render"),
    Pool.reset,
    Pool.send_reset,
    Pool.recv,
    Pool.discard,
    Pool.observe,
    Pool.rebuild,
]


@pytest.mark.timeout(30)
@pytest.mark.parametrize("first", ["main thread", "other thread"])
def test_a_second_thread_is_refused_and_the_first_is_unharmed(first, transport, tmp_path):
    started, gate = tmp_path / "started", tmp_path / "gate"
    hook = when(lambda env: (started.touch(), wait_for(gate)(env)), index=3, t=1)

    def step():
        assert pool.step(noop()).obs.tolist() == [[index, 0, 1] for index in range(4)]

    def intrude():
        wait_for(started)(None)
        try:
            for use in USES:
                with pytest.raises(RuntimeError, match="one thread at a time"):
                    use(pool)
        finally:
            gate.touch()

    here, there = (step, intrude) if first == "main thread" else (intrude, step)
    with Pool(counters(on_step=hook), **transport) as pool, ThreadPoolExecutor(1) as thread:
        pool.reset()
        other = thread.submit(there)
        here()
        other.result()
        assert pool.step(noop()).obs[:, T].tolist() == [2] * 4
        assert pool.get_attr("goal") == pool.get_attr("renders") == (0,) * 4


def test_threads_may_take_turns(transport):
    with Pool(counters(length=99), **transport) as pool, ThreadPoolExecutor(1) as thread:
        thread.submit(pool.reset).result()
        for t in (1, 4):
            assert pool.step(noop()).obs[:, T].tolist() == [t] * 4
            assert thread.submit(pool.step, noop()).result().obs[:, T].tolist() == [t + 1] * 4
            thread.submit(pool.send, noop()).result()
            assert pool.recv().obs[:, T].tolist() == [t + 2] * 4
        thread.submit(pool.close).result()
        assert pool.closed


def test_threads_that_race_lose_no_step_and_repeat_none(transport):
    def race():
        seen = []
        while len(seen) < 100:
            try:
                seen.append(pool.step(noop()).obs[:, T].tolist())
            except RuntimeError as error:
                if "one thread at a time" not in str(error):
                    raise
                time.sleep(0)
        return seen

    with Pool(counters(length=999), **transport) as pool, ThreadPoolExecutor(3) as threads:
        pool.reset()
        racers = [threads.submit(race) for _ in range(3)]
        seen = sorted(row for racer in racers for row in racer.result())
    assert seen == [[t] * 4 for t in range(1, 301)]


def test_each_thread_may_have_a_pool_of_its_own(transport, tmp_path):
    gate = tmp_path / "gate"
    with (
        Pool(counters(on_step=wait_for(gate)), **transport) as waiting,
        Pool(counters(on_step=lambda env: gate.touch()), **transport) as opening,
        ThreadPoolExecutor(1) as thread,
    ):
        waiting.reset()
        opening.reset()
        other = thread.submit(waiting.step, noop())
        assert opening.step(noop()).obs.tolist() == other.result().obs.tolist()
