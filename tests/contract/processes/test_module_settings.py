"""A setting that was written into a module either reaches the workers, or causes one warning."""

import importlib
import sys
import warnings

import pytest

from stepwell import ContextWarning, Pool, WorkerDiedError
from tests.support.envs import counters
from tests.support.faults import kill
from tests.support.transports import TRANSPORTS

SOURCE = """
import argparse, dataclasses, os, pathlib, random, tempfile, time, types, uuid
import numpy as np
from tests.support.envs import Counter

G = 10.0
LEVELS = [1, 2]
PHYSICS = {"g": 10, "wind": {"x": 0}, "started": time.time()}
WEIGHTS = np.zeros(2)
FOLDER = pathlib.Path("maps")
ARGS = types.SimpleNamespace(size=3, run=uuid.uuid4().hex)
NOT_A_NUMBER, NAMES = float("nan"), {"a", "b", "c", "d"}

@dataclasses.dataclass
class Config:
    size: int = 3
    made: float = dataclasses.field(default_factory=time.time)

CONFIG = Config()
AREA = CONFIG.size ** 2

class Terrain:
    class Slope:
        angle = 5

def reward(): ...

def new_name():
    return f"run-{os.getpid()}"

START, NAME, NOISE = time.time(), new_name(), random.random()
LOG_FOLDER = FOLDER / NAME
_private = 1
initialised, instances = False, 0

def make():
    global initialised, instances
    initialised, instances = True, instances + 1
    return Counter()
"""


@pytest.fixture
def cfg(tmp_path, monkeypatch):
    (tmp_path / "cfg.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("cfg")
    del sys.modules["cfg"]


def warnings_of(env_fns, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ContextWarning)
        with Pool(env_fns, **TRANSPORTS[-1] | options) as pool:
            pool.reset()
    return [str(each.message) for each in caught]


@pytest.mark.parametrize("options", [{}, {"prefetch": 1}], ids=str)
def test_one_warning_gives_the_name_both_values_and_the_remedy(cfg, options):
    cfg.G = 1.6
    (warning,) = warnings_of([cfg.make] * 4, **options)
    assert warning.startswith("cfg.G is 1.6 here, but 10.0 in the workers. ")
    assert "to the factory" in warning


@pytest.mark.parametrize(
    ("change", "names"),
    [
        (
            "LEVELS.append(3); PHYSICS['wind']['x'] = 1; del PHYSICS['g']; WEIGHTS[0] = 1; NEW = 1",
            ["LEVELS", "PHYSICS['wind']['x']", "PHYSICS['g']", "WEIGHTS", "NEW"],
        ),
        (
            "ARGS.size = CONFIG.size = AREA = Terrain.Slope.angle = 7; reward = new_name",
            ["ARGS.size", "CONFIG.size", "AREA", "Terrain.Slope.angle", "reward"],
        ),
    ],
    ids=["containers", "namespaces"],
)
def test_each_kind_of_setting_is_named(cfg, change, names):
    exec(change, vars(cfg))
    (warning,) = warnings_of([cfg.make], workers=1)
    assert [name for name in names if f"cfg.{name} is " not in warning] == []
    assert "more differ" not in warning


def test_times_ids_and_state_that_workers_set_up_themselves_cause_none(cfg):
    cfg._private = 2
    cfg.make()
    assert warnings_of([cfg.make] * 3, workers=1) == []


def test_a_module_that_workers_never_import_causes_none(cfg):
    cfg.G = 1.6
    assert warnings_of(counters(1)) == []


def test_a_module_that_is_first_imported_in_a_reset_is_compared_then(cfg):
    cfg.G = 1.6
    (warning,) = warnings_of(counters(1, on_reset=lambda env: __import__("cfg")))
    assert "cfg.G is 1.6" in warning


def test_a_replacement_that_runs_edited_code_is_reported(cfg, tmp_path, caplog):
    with Pool([cfg.make]) as pool:
        (tmp_path / "cfg.py").write_text(SOURCE.replace("G = 10.0", "G = 1.6"))
        with pytest.raises(WorkerDiedError):
            pool.map(kill)
        pool.reset()
    assert "cfg has been edited" in caplog.text
