"""Environments that share state through a module get a process each, before any wrong result."""

import asyncio
import importlib
import os
import signal
import sys
from functools import partial

import gymnasium as gym
import numpy as np
import psutil
import pytest

import stepwell
import stepwell.aio
from stepwell import Pool
from tests.support import process_state
from tests.support.envs import Counter, counters, noop
from tests.support.scripts import ROOT, run_python

SOURCE = """
import functools
from typing import NamedTuple
import gymnasium as gym
import numpy as np
from gymnasium.spaces import flatten

STATE, level, GRID = {"steps": 0}, 1, np.zeros(9_000_000, np.uint8)
LEVELS = (it for it in range(99))
FILE = open(__file__, "rb")

class Own(gym.spaces.Discrete):
    pass

class Clock:
    _time = 0

@functools.cache
def world():
    return [0]

def in_dict(env):
    STATE["steps"] += 1
    return STATE["steps"]

def in_class(env):
    Clock._time += 1
    return Clock._time

def in_array(env):
    GRID[-1] += 1
    return GRID[-1]

def in_default(env, seen=[]):
    seen.append(env.index)
    return len(seen)

def in_cache(env):
    world()[0] += 1
    return world()[0]

def in_generator(env):
    return next(LEVELS)

def in_file(env):
    return FILE.read(1)[0]

def through_a_library(env):
    return flatten(Own(2), 0)[0]

def there_and_back(env):
    STATE["steps"] += -1 if env.index % 2 else 1
    return STATE["steps"]

def in_odd_ones(env):
    return in_dict(env) if env.index % 2 else STATE["steps"]

def in_the_last(env):
    return in_dict(env) if env.index == 7 else 0

def in_the_last_two(env):
    return in_dict(env) if env.index >= 6 else 0

def load_level(env):
    global level
    level = 1 + (env.index == 1)

def read_level(env):
    return level

def count_calls(obs, env_ids, episode_start):
    Clock._time += 1
    return np.zeros(len(obs), int)

class Walker(gym.Env):
    '''Counts its steps in the module, and shows that count and what it has drawn unseeded.'''

    observation_space = gym.spaces.Box(-np.inf, np.inf, (5,), float)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, length=99, entropy=lambda: 0):
        self.length, self.wind, self.entropy = length, 0, entropy
        self.maze = np.random.rand() + np.random.default_rng().random()

    def set_wind(self, wind):
        self.wind += wind

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.goal = 0, self.np_random.random() + np.random.rand() + self.entropy()
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        STATE["steps"] += 1
        return self.observe(), STATE["steps"], self.t == self.length, False, {}

    def observe(self):
        return np.array([STATE["steps"], self.wind, self.maze, self.goal, self.t])
"""
STEPS, WIND = 0, 1


@pytest.fixture(autouse=True)
def _one_core(monkeypatch):
    monkeypatch.setenv("PYTHON_CPU_COUNT", "1")


@pytest.fixture
def world(tmp_path, monkeypatch):
    (tmp_path / "world.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("world")
    sys.modules.pop("world").FILE.close()


def processes(pool):
    return len(set(pool.map(lambda env: os.getpid())))


def rewards_of(envs, steps=5):
    envs.reset(seed=0)
    results = [envs.step(noop(envs.num_envs)) for _ in range(steps)]
    return [(it[1] if type(it) is tuple else it.rewards).tolist() for it in results]


def expected_of(env_fns, steps=5):
    peer = gym.vector.AsyncVectorEnv(env_fns, shared_memory=False, context="fork")
    try:
        return rewards_of(peer, steps)
    finally:
        peer.close()


@pytest.mark.parametrize("cores", ["1", "2"])
def test_steps_that_are_counted_in_a_dict_of_the_module(world, cores, monkeypatch, caplog):
    monkeypatch.setenv("PYTHON_CPU_COUNT", cores)
    with Pool([world.Walker] * 4) as pool:
        assert rewards_of(pool, 20)[-1] == [20] * 4
        assert processes(pool) == 4
    assert caplog.messages == [
        "Each environment gets a process of its own, since they change world.STATE['steps'], "
        "which all in one process would share."
    ]


@pytest.mark.parametrize(
    "pay",
    [
        *("in_class", "in_array", "in_default", "in_cache", "in_generator"),
        *("there_and_back", "in_odd_ones"),
    ],
)
def test_any_state_that_the_first_step_changes(world, pay):
    env_fns = counters(2, pay=getattr(world, pay))
    with Pool(env_fns) as pool:
        assert rewards_of(pool) == expected_of(env_fns)


@pytest.mark.parametrize(("hook", "workers"), [("on_init", 3), ("on_reset", 1)])
def test_a_level_that_is_loaded_into_the_module(world, hook, workers):
    with Pool(counters(3, pay=world.read_level, **{hook: world.load_level})) as pool:
        assert rewards_of(pool, 1) == [[1, 2, 1]]
        assert (processes(pool), len(set(pool.worker_of))) == (3, workers)


def test_a_file_that_the_module_has_open(world):
    with Pool(counters(2, pay=world.in_file)) as pool:
        assert rewards_of(pool, 3) == [[it, it] for it in SOURCE[:3].encode()]


def test_a_change_by_the_last_of_many(world):
    env_fns = counters(8, pay=world.in_the_last)
    with Pool(env_fns) as pool:
        assert rewards_of(pool, 2) == [[0] * 7 + [1], [0] * 7 + [2]]
        assert processes(pool) == 8


def test_a_result_that_sharing_has_spoilt_is_never_returned(world):
    with Pool(counters(8, pay=world.in_the_last_two)) as pool:
        pool.reset()
        with pytest.raises(RuntimeError, match=r"world.STATE.*workers=len\(env_fns\)"):
            pool.step(noop(8))
        assert rewards_of(pool, 1) == [[0] * 6 + [2, 2]]


def test_an_unseeded_episode_and_its_settings_go_on(world):
    with Pool([world.Walker] * 3) as pool:
        pool.set_attr("wind", [1, 2, 3])
        pool.reset()
        pool.call("set_wind", (10,))
        before = pool.reset().obs
        after = pool.step(noop(3)).obs
    assert np.unique(before[:, 2:4]).size == 6
    assert before[:, WIND].tolist() == [11, 12, 13]
    assert np.array_equal(after, before + np.array([1, 0, 0, 0, 1]))


def test_an_episode_that_can_not_be_repeated_is_an_error_until_a_reset(world):
    with Pool([partial(world.Walker, entropy=os.getpid)] * 2) as pool:
        pool.reset()
        with pytest.raises(RuntimeError, match=r"did not repeat.*workers=len\(env_fns\)"):
            pool.step(noop(2))
        with pytest.raises(gym.error.ResetNeeded):
            pool.step([0], [1])
        first, second = rewards_of(pool, 2)
        assert np.subtract(second, first).tolist() == [1, 1]


def sent_one_by_one(pool):
    for _ in range(3):
        for env_id in (2, 0, 1):
            pool.send([0], [env_id])
        pool.recv()


def one_far_ahead(pool):
    for env_id in (1, 1, 1, 0, 2, 0, 2, 0, 2):
        pool.step([0], [env_id])


@pytest.mark.parametrize(
    "drive",
    [
        sent_one_by_one,
        one_far_ahead,
        lambda pool: pool.step_many([noop(3)] * 3),
        lambda pool: pool.collect(lambda obs, ids, starts: noop(len(ids)), 3),
        lambda pool: pool.collect(lambda obs, ids, starts: noop(len(ids)), 3, policy_in="caller"),
    ],
    ids=["send", "subsets", "step_many", "collect", "collect in the caller"],
)
def test_every_way_of_stepping(world, drive):
    with Pool([world.Walker] * 3) as pool:
        pool.send_reset()
        pool.recv()
        drive(pool)
        assert pool.observe()[:, STEPS].tolist() == [3, 3, 3]


@pytest.mark.parametrize("policy_in", ["caller", "workers"])
def test_an_evaluation(world, policy_in):
    def policy(obs, env_ids, episode_start):
        return noop(len(env_ids))

    result = stepwell.evaluate(policy, partial(world.Walker, 3), 2, num_envs=2, policy_in=policy_in)
    assert list(result.returns) == [1 + 2 + 3] * 2


def test_leases(world):
    async def episode(pool):
        async with pool.lease() as env:
            await env.reset()
            return [(await env.step(0))[1] for _ in range(3)]

    async def main():
        async with stepwell.aio.Pool([world.Walker] * 3) as pool:
            return await asyncio.gather(*[episode(pool) for _ in range(3)])

    assert asyncio.run(main()) == [[1, 2, 3]] * 3


def test_a_replacement_and_a_restored_pool_keep_them_apart(world, tmp_path, caplog):
    env_fns = counters(2, 99, pay=world.in_dict)
    with Pool(env_fns, on_failure="replay") as pool:
        rewards_of(pool, 3)
        pool.save(tmp_path / "run")
        (pid,) = pool.map(lambda env: os.getpid(), env_ids=[0])
        os.kill(pid, signal.SIGKILL)
        assert pool.step(noop(2)).rewards.tolist() == [4, 4]
        pool._group.handles[0].worker.kill()
        assert pool.step(noop(2)).rewards.tolist() == [5, 5]
    assert sum("process of its own" in line for line in caplog.messages) == 1
    with Pool(env_fns, journal=True) as pool:
        pool.restore(tmp_path / "run")
        assert pool.step(noop(2)).rewards.tolist() == [4, 4]


@pytest.mark.needs(package="stable_baselines3")
def test_monitors_files_have_each_episode_once(world, tmp_path):
    from stable_baselines3.common.monitor import Monitor

    def make(index):
        return Monitor(world.Walker(1), str(tmp_path / str(index)))

    with Pool([partial(make, it) for it in range(2)], autoreset_mode="SameStep") as pool:
        rewards_of(pool, 3)
    for index in range(2):
        rows = (tmp_path / f"{index}.monitor.csv").read_text().splitlines()[2:]
        assert [float(row.split(",")[0]) for row in rows] == [1, 2, 3]


@pytest.mark.parametrize("context", [None, "fresh"])
def test_a_global_of_the_script(tmp_path, context):
    code = f"""
import stepwell
from tests.support.envs import Counter

position = 0

class Walker(Counter):
    def step(self, action):
        global position
        position += 1
        self.pay = lambda env: position
        return super().step(action)

with stepwell.Pool([Walker] * 2, context={context!r}) as pool:
    pool.reset()
    print(pool.step_many([[0, 0]] * 2).rewards.tolist())
"""
    assert run_python("-c", code, cwd=tmp_path) == ["[[1.0, 1.0], [2.0, 2.0]]"]


@pytest.mark.needs(package="ipykernel")
def test_the_shell_of_a_notebook_is_no_shared_state(tmp_path):
    cell = """
import os, stepwell, warnings
from tests.support.envs import counters

with stepwell.Pool(counters(2, on_step=lambda env: warnings.warn("a step"))) as pool:
    pool.reset()
    pool.step([0, 0])
    print("processes:", len(set(pool.map(lambda env: os.getpid()))))
"""
    assert "processes: 1" in run_python(ROOT / "tests/support/run_cell.py", cell, cwd=tmp_path)


def test_one_object_that_every_factory_returns():
    with Pool([process_state.only_instance] * 2) as pool:
        pool.reset()
        assert pool.step(noop(2)).obs[:, 2].tolist() == [1, 1]


def test_a_large_argument_that_environments_write_to():
    def add_one(grid, env):
        grid[0] += 1
        return grid[0]

    with Pool([partial(Counter, pay=partial(add_one, np.zeros(1_000_000)))] * 2) as pool:
        assert rewards_of(pool, 2) == [[1, 1], [2, 2]]


def test_a_number_of_workers_says_that_sharing_is_harmless(world, caplog):
    with Pool([world.Walker] * 2, workers=1) as pool:
        assert rewards_of(pool, 2) == [[1, 2], [3, 4]]
    assert not caplog.messages


def test_the_state_of_a_policy_is_not_the_environments(world):
    with Pool(counters(2)) as pool:
        pool.reset()
        pool.collect(world.count_calls, 3)
        assert processes(pool) == 1


def test_the_cache_of_a_librarys_function_is_no_shared_state(world):
    with Pool(counters(2, pay=world.through_a_library)) as pool:
        assert (rewards_of(pool, 1), processes(pool)) == ([[1, 1]], 1)


def test_nothing_is_left_of_the_check_after_the_first_step():
    def is_watched(env):
        frame, files = sys._getframe(), []
        while frame := frame.f_back:
            files.append(frame.f_code.co_filename)
        return any(f"envs{os.sep}sharing" in file for file in files)

    with Pool(counters(2, 9, pay=is_watched)) as pool:
        assert rewards_of(pool, 2) == [[1, 1], [0, 0]]
        assert psutil.Process(pool.map(lambda env: os.getpid())[0]).children() == []


@pytest.mark.parametrize("hook", ["on_init", "on_step"])
def test_more_processes_than_fit_are_an_error(world, hook, tmp_path):
    code = f"""
import resource, stepwell, world
from tests.support.envs import counters, noop

resource.setrlimit(resource.RLIMIT_NOFILE, (60, 60))
try:
    with stepwell.Pool(counters(64, {hook}=world.in_dict)) as pool:
        pool.reset()
        pool.step(noop(64))
except RuntimeError as error:
    print(error)
"""
    (line,) = run_python("-c", code, cwd=tmp_path)
    assert "world.STATE" in line
    assert "workers=n" in line


def test_warnings_that_are_errors_end_no_episode(world):
    """The suite makes every warning an error."""
    with Pool(counters(2, 99, on_step=lambda env: np.random.rand(), pay=world.in_dict)) as pool:
        assert rewards_of(pool, 20)[-1] == [20, 20]
