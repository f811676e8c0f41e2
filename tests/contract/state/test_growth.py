"""How memory and work grow. They are counted and not timed."""

import gc
import sys
import tracemalloc
from functools import partial

import gymnasium as gym
import numpy as np
import pytest

from stepwell import Pool
from tests.support.compare import assert_identical

WORKERS = pytest.mark.parametrize("workers", [0, 1])


class Forgetful(gym.Env):
    """Keeps nothing, so that all memory that grows is the engine's."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)

    def __init__(self, length, width):
        self.length, self.action_space = length, gym.spaces.Box(0, 1, (width,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.total = 0, 0.0
        return np.zeros(1), {}

    def step(self, action):
        self.t, self.total = self.t + 1, self.total + action[0]
        return np.array([self.total]), 0.0, self.t >= self.length, False, {"t": self.t}


def held_after(run):
    """Return the bytes that `run` allocates and that are still in use afterwards."""
    tracemalloc.start()
    try:
        run()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


@WORKERS
@pytest.mark.parametrize("form", [np.array, list], ids=["array", "list"])
def test_a_long_episode_does_not_keep_its_neighbours_actions(form, workers, tmp_path):
    count, width, steps = 32, 256, 600
    env_fns = [partial(Forgetful, 5 if index else 10**6, width) for index in range(count)]
    chance = np.random.default_rng(0)
    with Pool(env_fns, journal=True, workers=workers) as pool:
        pool.reset(seed=0)

        def run():
            for _ in range(steps):
                pool.step(form(chance.random((count, width))))

        needed = steps * width * 8
        assert needed <= held_after(run) < count * needed / 4
        expected = pool.observe()
        pool.save(tmp_path / "run")
        assert_identical(pool.restore(tmp_path / "run").obs, expected)


@WORKERS
def test_the_journal_lets_go_of_episodes_that_have_ended(workers):
    count, width, steps = 4, 256, 2400
    env_fns = [partial(Forgetful, 3 + index, width) for index in range(count)]
    with Pool(env_fns, journal=True, workers=workers) as pool:
        pool.reset(seed=0)

        def run():
            for _ in range(steps):
                pool.step(np.ones((count, width)))

        assert held_after(run) < steps * count * width * 8 / 4


def lines_run_by(call):
    """Return how many lines of Python a call runs. Loops inside C are left to the benchmarks."""
    count, earlier = 0, sys.gettrace()

    def trace(frame, event, _):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(earlier)
    return count


def actions(count):
    return np.zeros((count, 1))


def half_of_the_resets(pool, count, path):
    pool.send_reset()
    pool.recv(count // 2, count // 2)
    pool.recv()


def half_discarded(pool, count, path):
    pool.send(actions(count))
    pool.discard(range(0, count, 2))
    pool.recv()


def with_endings(pool, count, path):
    for _ in range(3):
        batch = pool.step(list(actions(count)), range(count)[::-1])
        assert ("t" in batch.infos) == ("t" in batch.info_list[0]) == batch.valid.all()


CALLS = {
    "recv of half": half_of_the_resets,
    "discard": half_discarded,
    "step": with_endings,
    "reset": lambda pool, count, path: pool.reset(range(1, count), seed=list(range(1, count))),
    "settings": lambda pool, count, path: pool.set_attr("length", list(range(count))),
    "rebuild": lambda pool, count, path: (pool.rebuild(), pool.reset()),
    "checkpoint": lambda pool, count, path: (pool.save(path), pool.restore(path)),
}


@pytest.mark.parametrize("name", CALLS)
def test_work_grows_in_proportion_to_the_environments(name, tmp_path):
    def work(count):
        with Pool([partial(Forgetful, 2, 1)] * count, workers=0, journal=True) as pool:
            pool.reset(seed=0)
            return lines_run_by(lambda: CALLS[name](pool, count, tmp_path / "run"))

    assert work(512) < 1.25 * 8 * work(64)
