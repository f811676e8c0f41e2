"""Sharing a process does environments no harm."""

import importlib
import pickle
import random
import sys
import threading

import gymnasium as gym
import numpy as np
import pytest

from stepwell import Pool
from tests.support import process_state
from tests.support.envs import Counter, T, counters, log_to, noop

GLOBAL_DRAWS = {"random": lambda env: random.random(), "numpy": lambda env: np.random.random()}


@pytest.fixture(params=GLOBAL_DRAWS)
def draw(request):
    return GLOBAL_DRAWS[request.param]


@pytest.mark.parametrize("context", [None, "fork"])
def test_factories_that_capture_one_environment_give_separate_ones(context):
    env = Counter(length=9)
    with Pool([lambda: env] * 4, workers=2, context=context) as pool:
        pool.reset()
        assert pool.step(noop()).obs[:, T].tolist() == [1] * 4
    assert env.episode == -1


@pytest.mark.parametrize("wrap", [lambda env: env, gym.Wrapper], ids=["bare", "wrapped"])
def test_one_instance_behind_two_indices_is_an_error(wrap, transport):
    with pytest.raises(ValueError, match=r"same|instance"):
        Pool([lambda: wrap(process_state.only_instance())] * 4, **transport)


def test_without_workers_a_captured_environment_is_one_instance():
    env = Counter()
    with pytest.raises(ValueError, match=r"same|instance"):
        Pool([lambda: env] * 2, workers=0)


class Importing:
    """A factory whose unpickling imports a module, as any that refers to one does."""

    def __init__(self, folder, code, **config):
        (folder / "eager.py").write_text(f"import random, numpy\n{code}")
        self.folder, self.config = folder, config

    def __setstate__(self, state):
        vars(self).update(state)
        sys.path.append(str(self.folder))
        importlib.import_module("eager")

    def __call__(self):
        return Counter(**self.config)


def test_an_import_that_seeds_does_not_make_workers_alike(draw, tmp_path):
    factory = Importing(tmp_path, "random.seed(0), numpy.random.seed(0)", pay=draw)
    with Pool([factory] * 2, workers=2) as pool:
        pool.reset()
        assert np.unique(pool.step(noop(2)).rewards).size == 2


def draws(draw, seed, **config):
    """Three steps' draws from a global generator, a row for each of two workers."""
    with Pool(counters(2, pay=draw, **config), workers=2) as pool:
        pool.reset(seed=seed)
        return np.transpose([pool.step(noop(2)).rewards for _ in range(3)])


@pytest.mark.parametrize("seed", [None, 0])
def test_global_generators_differ_between_workers(draw, seed):
    assert np.unique(draws(draw, seed)).size == 6


def test_global_generators_repeat_in_a_seeded_run(draw):
    assert draws(draw, seed=0).tolist() == draws(draw, seed=0).tolist()


@pytest.mark.parametrize("seeds", [(None, None), (0, 100)], ids=["unseeded", "other seed"])
def test_global_generators_differ_between_other_runs(draw, seeds):
    assert np.unique([draws(draw, seed) for seed in seeds]).size == 12


def test_the_global_generators_of_the_caller_are_never_touched(transport):
    def states():
        return pickle.dumps((random.getstate(), np.random.get_state()))

    before = states()
    with Pool(counters(), **transport) as pool:
        pool.reset(seed=0)
        pool.step(noop())
    assert states() == before


def test_an_instance_stays_on_one_thread(transport, tmp_path):
    path = tmp_path / "threads"
    log = log_to(path, lambda env: (env.index, threading.get_native_id()))
    with Pool(counters(on_init=log, on_reset=log, on_step=log, on_close=log), **transport) as pool:
        pool.reset()
        pool.step(noop())
        pool.call("run", (log,))
    visits = path.read_text().splitlines()
    assert (len(visits), len(set(visits))) == (4 * 5, 4)
