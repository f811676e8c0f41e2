"""A setting that was written into a module either reaches the workers, or is an error."""

import importlib
import sys

import gymnasium as gym
import pytest
from gymnasium.envs.classic_control import pendulum

from stepwell import ContextError, Pool, WorkerDiedError
from tests.support.envs import counters
from tests.support.faults import kill
from tests.support.process_state import cannot_fork

SOURCE = """
import dataclasses, os, pathlib, random, time, types, uuid
import numpy as np
from tests.support.envs import Counter

G = 10.0
LEVELS = [1, 2]
PHYSICS = {"gravity": 10, "wind": {"x": 0}, "started": time.time()}
WEIGHTS = np.zeros(1000)
FOLDER = pathlib.Path("maps")
ARGS = types.SimpleNamespace(size=3)
NOT_A_NUMBER, NAMES = float("nan"), {"a", "b", "c", "d"}
_options = {"g": 1}

class Terrain:
    slope = 5

    def height(self): ...

def configure(**options):
    _options.update(options)

def randomised(rng):
    return {"gravity": rng.uniform(5, 15)}

START, PID, NOISE, RUN = time.time(), os.getpid(), random.random(), uuid.uuid4().hex
STAMP = time.strftime("%H-%M-%S")
initialised, instances = False, 0

def make():
    global initialised, instances
    initialised, instances = True, instances + 1
    return Counter()

def settings(env=None):
    return G, _options, PHYSICS["gravity"], WEIGHTS.sum(), Terrain.slope
"""


@pytest.fixture
def cfg(tmp_path, monkeypatch):
    (tmp_path / "cfg.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("cfg")
    del sys.modules["cfg"]


def after_replacement(pool, function):
    with pytest.raises(WorkerDiedError):
        pool.map(kill)
    pool.reset()
    return pool.map(function)


@pytest.mark.parametrize("options", [{}, {"prefetch": 1}, {"threads": True}], ids=str)
def test_every_setting_arrives_and_a_replacement_has_the_first(cfg, options):
    cfg.configure(g=2)
    cfg.G, cfg.PHYSICS["gravity"], cfg.WEIGHTS[999], cfg.Terrain.slope = 1.6, 3, 4, 6
    with Pool([cfg.make], **options) as pool:
        first = pool.map(cfg.settings)
        cfg.G = 0
        assert first == after_replacement(pool, cfg.settings) == ((1.6, {"g": 2}, 3, 4, 6),)


@pytest.mark.parametrize(
    ("change", "names"),
    [
        (
            "LEVELS.append(3); configure(g=2); PHYSICS['gravity'] = 1.6; WEIGHTS[999] = NEW = 1",
            "cfg.LEVELS, cfg.NEW, cfg.PHYSICS['gravity'], cfg.WEIGHTS, cfg._options['g'].",
        ),
        (
            "ARGS.size = Terrain.slope = 7; Terrain.height = make; del PHYSICS['wind']",
            "cfg.ARGS, cfg.PHYSICS['wind'], cfg.Terrain.height, cfg.Terrain.slope.",
        ),
    ],
    ids=["containers", "objects"],
)
def test_without_forks_the_error_names_each_setting_the_cause_and_the_remedies(cfg, change, names):
    exec(change, vars(cfg))
    with cannot_fork(), pytest.raises(ContextError, match=r'factory.*context="fresh"') as raised:
        Pool([cfg.make], workers=1)
    assert f"written into {names} " in str(raised.value)
    assert "since jax has started" in str(raised.value)


@pytest.mark.parametrize("options", [{}, {"prefetch": 1}, {"threads": True}], ids=str)
def test_a_setting_in_an_installed_environment_counts_too(options, monkeypatch):
    monkeypatch.setattr(pendulum, "DEFAULT_X", 1.0)
    with cannot_fork(), pytest.raises(ContextError, match=r"pendulum\.DEFAULT_X"):
        Pool([lambda: gym.make("Pendulum-v1")], **options)


def test_times_ids_and_what_workers_set_up_themselves_are_no_settings(cfg):
    with cannot_fork(), Pool([cfg.make] * 3, workers=1) as pool:
        assert pool.map(lambda env: sys.modules["cfg"].instances) == (3, 3, 3)


def test_a_module_counts_once_a_worker_imports_it(cfg):
    cfg.G = 1.6
    env_fns = counters(1, on_reset=lambda env: __import__("cfg"))
    with cannot_fork(), Pool(env_fns) as pool, pytest.raises(ContextError, match=r"cfg\.G"):
        pool.reset()


def test_fresh_workers_that_the_user_chose_are_not_compared_and_ignore_an_edit(cfg, tmp_path):
    cfg.G = 1.6
    with Pool([cfg.make], context="fresh") as pool:
        (tmp_path / "cfg.py").write_text(SOURCE.replace("G = 10.0", "G = 3"))
        assert after_replacement(pool, lambda env: sys.modules["cfg"].G) == (10.0,)
