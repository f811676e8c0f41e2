"""Each environment has its own copy of its factory's arguments, and large arrays come once."""

import ctypes
from functools import partial

import numpy as np
import pytest

from stepwell import Pool, WorkerDiedError
from tests.contract.processes.test_context import run_script
from tests.support.envs import Counter
from tests.support.faults import kill

STARTS = [None, "fresh"]


def holding(goal):
    env = Counter()
    env.goal = goal
    return env


def large():
    return np.arange(1 << 20, dtype=np.float64)


@pytest.mark.parametrize("context", STARTS)
def test_arguments_closures_and_defaults_are_copied_for_each_environment(context):
    config = {"levels": [1, 2, 3], "grid": np.zeros(9)}

    def recursive(depth=1):
        return recursive(depth - 1) if depth else holding(config)

    def play(env):
        env.goal["grid"] += 1
        return env.goal["levels"].pop(), env.goal["grid"].sum()

    env_fns = [partial(holding, config), recursive, lambda it=config: holding(it)] * 2
    with Pool(env_fns, workers=1, context=context) as pool:
        assert pool.map(play) == ((3, 9),) * 6
        pool.rebuild()
        pool.reset()
        assert pool.map(play) == ((3, 9),) * 6


@pytest.mark.parametrize("context", STARTS)
@pytest.mark.parametrize("pieces", [1, 64])
def test_large_data_reaches_a_worker_once(pieces, context):
    data = np.split(large(), pieces)
    with Pool([partial(holding, data) for _ in range(3)], workers=1, context=context) as pool:
        assert len(set(pool.map(lambda env: env.goal[-1].ctypes.data))) == 1
        assert pool.map(lambda env: np.concatenate(env.goal).sum()) == (large().sum(),) * 3


@pytest.mark.parametrize("context", STARTS)
def test_only_an_environment_with_a_process_of_its_own_can_write_to_it(context):
    def write(env):
        env.goal[0] += 1
        return env.goal[0]

    env_fns = [partial(holding, large())] * 2
    with Pool(env_fns, workers=2, context=context) as pool:
        assert pool.map(write) == (1, 1)
    refused = pytest.raises(ValueError, match=r"(?s)read-only.*workers=len\(env_fns\)")
    with Pool(env_fns, workers=1, context=context) as pool, refused:
        pool.map(write)


def test_a_mapped_file_stays_shared(tmp_path):
    level = np.memmap(tmp_path / "level", mode="w+", shape=1)
    with Pool([partial(holding, level)] * 2, workers=1) as pool:
        level[0] = 7
        assert pool.map(lambda env: int(env.goal[0])) == (7, 7)
    del level


def test_a_fresh_replacement_is_refused_if_the_large_array_has_changed():
    data = large()
    with Pool([partial(holding, data)], context="fresh") as pool:
        data[5] = -1
        with pytest.raises(WorkerDiedError):
            pool.map(kill)
        with pytest.raises(RuntimeError, match="has changed since the pool was built"):
            pool.reset()


GLOBALS = """
from functools import partial
from types import SimpleNamespace

class Terrain: ...

class Attributes:
    def __init__(self, **values):
        self._values = values

    def __getattr__(self, name):  # Unpickling it never ends.
        return self._values[name]

ICE, UNSET, config = Terrain(), object(), {"level": 0}
FRICTION = {ICE: 0.1}

class Maze(Counter):
    def __init__(self, *held):
        super().__init__()
        self.held = held

    def act(self):
        config, terrain, unset, physics = self.held
        config["level"] += 1
        return config["level"], FRICTION.get(terrain), unset is UNSET, physics.g

def play(make):
    with stepwell.Pool([make] * 2, workers=1) as pool:
        print(*pool.call("act"))

play(lambda: Maze(config, ICE, UNSET, SimpleNamespace(g=2)))
play(partial(lambda physics: Maze({"level": 0}, ICE, UNSET, physics), Attributes(g=3)))
"""


def test_globals_of_the_script_are_copied_but_for_keys_and_what_cannot_be(tmp_path):
    assert run_script(GLOBALS, tmp_path) == [
        f"(1, 0.1, True, {g}) (1, 0.1, True, {g})" for g in "23"
    ]


def test_an_early_write_that_numpy_lets_through_gets_a_process_each(monkeypatch):
    monkeypatch.setenv("PYTHON_CPU_COUNT", "1")
    data = large()

    def write(env):
        ctypes.c_double.from_address(env.goal.ctypes.data).value += 1  # As torch would.
        return {"first": env.goal[0]}

    def make():
        env = Counter(inform=write)
        env.goal = data
        return env

    with Pool([make] * 2) as pool:
        assert pool.reset().infos["first"].tolist() == [1, 1]


WATCHED = """
import os, random
os.environ["PYTHON_CPU_COUNT"] = "1"

class Unused:
    def __reduce__(self):
        print("read")

unused = Unused()
chain = end = []
for _ in range(2000):
    end.append(end := [])
rows = [{"price": 1} for _ in range(300_000)]

class Maze(Counter):
    def __init__(self):
        super().__init__()
        self.noise, self.data = random.Random(), (chain, rows)

    def step(self, action):
        exec(CHANGE, {"chain": chain, "rows": rows})
        return super().step(action)

    def reset(self, **arguments):
        obs, info = super().reset(**arguments)
        return obs + self.noise.random(), info

with stepwell.Pool([Maze] * 2) as pool:
    pool.reset()
    pool.step(noop(2))
    print(len(set(pool.map(lambda env: os.getpid()))))
"""


@pytest.mark.parametrize(
    ("change", "processes"),
    [
        ("", "1"),
        ("rows[9]['price'] += 1", "2"),
        ("while chain: chain = chain[0]\nchain.append([])", "2"),
    ],
    ids=["none", "large", "deep"],
)
def test_large_and_deep_data_is_watched_and_unused_data_is_not_read(change, processes, tmp_path):
    assert run_script(f"CHANGE = {change!r}\n{WATCHED}", tmp_path) == [processes]


def test_a_recursion_error_reaches_the_caller():
    def recurse(env):
        return recurse(env)

    with Pool([Counter]) as pool, pytest.raises(RecursionError):
        pool.map(recurse)
