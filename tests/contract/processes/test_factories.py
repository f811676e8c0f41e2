"""Each environment has its own copy of its factory's arguments, and large arrays come once."""

from functools import partial

import numpy as np
import pytest

from stepwell import Pool, WorkerDiedError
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
