"""Spares change when resets happen, and nothing else."""

import itertools
import threading
import time
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from stepwell import AsyncVectorEnv, Pool
from tests.support.compare import assert_identical
from tests.support.envs import Counter, counters, log_to, noop, wait_for
from tests.support.faults import pid, sleep_for_ever
from tests.support.reference import assert_same_run, tour
from tests.support.scripts import run_python

pytestmark = pytest.mark.timeout(60)


@pytest.mark.parametrize("prefetch", [1, 3])
def test_a_run_equals_the_one_without(prefetch, mode, transport):
    env_fns = [partial(gym.make, "CartPole-v1", max_episode_steps=3 + i) for i in range(3)]
    with (
        AsyncVectorEnv(env_fns, autoreset_mode=mode, prefetch=prefetch, **transport) as engine,
        AsyncVectorEnv(env_fns, autoreset_mode=mode, seeding="episode", workers=0) as reference,
    ):
        assert assert_same_run(engine, reference, tour(3, steps=20)) > 20


class Maze(Counter):
    """Shows what its reset knew, and takes a varying time over it."""

    def __init__(self):
        super().__init__(length=2, observation_space=spaces.Box(-np.inf, np.inf, (5,)))
        self.size = 0
        self.observe = lambda env: np.array([*env.layout, env.t], np.float32)

    def reset(self, *, seed=None, options=None):
        time.sleep(seed % 3 / 1000)
        self.layout = [seed % 1000, self.goal, self.size, (options or {}).get("level", -1)]
        return super().reset(seed=seed)

    def grow(self):
        self.size += 1


ids = st.sampled_from([None, [0], [1], [1, 0]])
values = st.integers(0, 3)
levels = st.none() | st.fixed_dictionaries({"level": values})
calls = st.one_of(
    st.just(lambda pool: pool.step(noop(2)).obs),
    st.just(lambda pool: [pool.step(noop(2)).obs for _ in range(4)]),
    st.builds(
        lambda i, seed, options: lambda pool: pool.reset(i, seed=seed, options=options).obs,
        *(ids, st.none() | values, levels),
    ),
    st.builds(lambda i, goal: lambda pool: pool.set_attr("goal", goal, env_ids=i), ids, values),
    st.builds(lambda i: lambda pool: pool.broadcast("grow", env_ids=i), ids),
    st.builds(lambda i, new: lambda pool: pool.set_reset_options(new, env_ids=i), ids, levels),
)


@given(script=st.lists(calls, min_size=8, max_size=25), prefetch=st.integers(1, 3))
def test_no_episode_prepared_under_old_settings_is_served(script, prefetch, transport):
    def run(**options):
        with Pool([Maze] * 2, seeding="episode", autoreset_mode="SameStep", **options) as pool:
            return [pool.reset(seed=0).obs, *[call(pool) for call in script]]

    assert_identical(run(prefetch=prefetch, **transport), run(workers=0))


def lines_once_there_are(count, path):
    while not path.exists() or len(path.read_text().splitlines()) < count:
        time.sleep(0.005)
    return path.read_text().splitlines()


def test_steps_and_prepared_episodes_do_not_wait_for_a_reset(transport, tmp_path):
    def on_reset(env):
        if env.episode > 0:
            wait_for(tmp_path / "go")(env)

    env_fns = counters(1, on_reset=on_reset)
    with Pool(env_fns, prefetch=2, autoreset_mode="SameStep", **transport) as pool:
        pool.reset()
        assert sum(pool.step(noop(1)).terminated[0] for _ in range(8)) == 2
        (tmp_path / "go").touch()
        assert pool.step(noop(1)).terminated[0]


def test_a_plain_call_leaves_the_spares_alone(transport, tmp_path):
    env_fns = counters(1, on_reset=log_to(tmp_path / "log", lambda env: env.seeds[-1]))
    with Pool(env_fns, prefetch=2, autoreset_mode="SameStep", **transport) as pool:
        pool.reset()
        for _ in range(6):
            pool.call("render")
            pool.step(noop(1))
        assert pool.get_attr("renders") == (0,)
    seeds = lines_once_there_are(5, tmp_path / "log")
    assert len(seeds) == len(set(seeds)) == 5


def test_settings_pile_no_work_on_a_busy_spare(transport, tmp_path):
    def on_reset(env):
        log_to(tmp_path / "log", lambda env: env.goal)(env)
        if env.episode > 0:
            wait_for(tmp_path / "go")(env)

    with Pool(counters(1, on_reset=on_reset), prefetch=1, **transport) as pool:
        pool.reset()
        pool.reset()
        for goal in range(1, 51):
            pool.set_attr("goal", goal)
        (tmp_path / "go").touch()
        pool.reset()
        assert pool.get_attr("goal") == (50,)
    assert set((tmp_path / "log").read_text().split()) == {"0", "50"}


def test_every_instance_is_built_and_closed_once_on_a_thread_of_its_own(transport, tmp_path):
    def note(event):
        return log_to(tmp_path / event, lambda env: (pid(env), threading.get_ident(), id(env)))

    events = ("on_init", "on_reset", "on_step", "on_close")
    with Pool(counters(2, **{e: note(e) for e in events}), prefetch=2, **transport) as pool:
        pool.reset()
        for _ in range(12):
            pool.step(noop(2))
    built, reset, stepped, closed = [(tmp_path / e).read_text().splitlines() for e in events]
    assert len({line.rpartition(",")[0] for line in built}) == len(built) == len(closed) == 6
    assert set(built) == set(reset) == set(stepped) == set(closed)


def test_close_does_not_wait_for_a_spare_that_never_finishes(tmp_path):
    def on_reset(env):
        if env.episode > 0:
            sleep_for_ever(env)

    env_fns = counters(1, on_reset=on_reset, on_close=log_to(tmp_path / "log", pid))
    with Pool(env_fns, prefetch=1) as pool:
        pool.reset()
        pool.reset()
    assert len(set((tmp_path / "log").read_text().split())) == 2


def test_a_spare_must_be_another_instance():
    env = Counter()
    with pytest.raises(ValueError, match="environment 0 and its spare are the same instance"):
        Pool([lambda: env], prefetch=1, workers=0)


def test_the_classes_of_a_script_come_back_from_a_spare_as_themselves(tmp_path):
    code = """
import stepwell
from tests.support.envs import *

class Trap(Exception): pass
class Loot: pass

def spring(env):
    raise Trap("a pit")

env_fns = counters(1, inform=lambda env: {"loot": Loot()}, on_step=spring)
with stepwell.Pool(env_fns, prefetch=1) as pool:
    print(all(type(pool.reset().info_list[0]["loot"]) is Loot for _ in range(3)))
    try:
        pool.step(noop(1))
    except Trap as error:
        print(error)
"""
    assert run_python("-c", code, cwd=tmp_path) == ["True", "a pit"]


def test_spares_have_global_generators_of_their_own():
    env_fns = counters(2, length=1, pay=lambda env: np.random.random())

    def run():
        with Pool(env_fns, prefetch=1, autoreset_mode="SameStep") as pool:
            pool.reset(seed=0)
            return list(itertools.chain(*[pool.step(noop(2)).rewards for _ in range(4)]))

    first = run()
    assert len(set(first)) == 8
    assert run() == first


def test_rebuild_replaces_the_spares_too():
    with Pool(counters(1), prefetch=1) as pool:
        before = {(pool.reset(), pool.map(pid))[1] for _ in range(2)}
        pool.rebuild()
        assert before.isdisjoint({(pool.reset(), pool.map(pid))[1] for _ in range(2)})
