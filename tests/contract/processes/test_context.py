"""Forked and fresh workers both see how their caller has set itself up."""

import logging
import multiprocessing
import os
import sys
import threading
import warnings
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import psutil
import pytest

from stepwell import EnvTimeoutError, Pool, WorkerDiedError
from tests.support.envs import counters, noop
from tests.support.faults import kill, segfault, sleep_for_ever
from tests.support.scripts import run_python
from tests.support.transports import TRANSPORTS

IN_WORKERS = TRANSPORTS[-1]
PRELUDE = "import stepwell\nfrom tests.support.envs import *\n"


@pytest.fixture(params=[None, "fresh"], ids=["default", "fresh"])
def context(request):
    return request.param


def run_script(code, folder, *flags):
    (folder / "train.py").write_text(PRELUDE + code)
    return run_python(*flags, "train.py", cwd=folder)


def replace_worker(pool):
    with pytest.raises(WorkerDiedError):
        pool.map(kill, env_ids=[0])
    pool.reset()


def test_flags_arrive(context, tmp_path):
    code = f"""
import sys
def flags(env=None):
    return tuple(sys.flags), sys._xoptions, sys.warnoptions, sys.stdout.write_through, sys.argv
with stepwell.Pool(counters(1), context={context!r}) as pool:
    print(pool.map(flags)[0] == flags(), sys.flags.utf8_mode)
"""
    flags = ["-X", "utf8", "-X", "int_max_str_digits=999", "-X", "mine", "-OO", "-s", "-b", "-u"]
    assert run_script(code, tmp_path, *flags, "-Wignore::UserWarning") == ["True 1"]


@pytest.mark.parametrize(
    "options",
    [{}, *({"context": it} for it in ("fresh", "fork", "forkserver")), {"prefetch": 1}],
    ids=str,
)
def test_a_replacement_has_the_first_directory_and_variables(options, tmp_path, monkeypatch):
    def context(env):
        names = "LEVEL", "LATER", "OMPI_COMM_WORLD_RANK", "PMI_RANK"
        return os.getcwd(), *map(os.environ.get, names)

    monkeypatch.chdir(tmp_path)
    for name, value in {"LEVEL": "1", "OMPI_COMM_WORLD_RANK": "0", "PMI_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    with Pool(counters(1), **options) as pool:
        monkeypatch.chdir("/")
        monkeypatch.setenv("LEVEL", "2")
        monkeypatch.setenv("LATER", "2")
        pool.reset()
        first = pool.map(context)
        replace_worker(pool)
        assert first == pool.map(context) == ((str(tmp_path), "1", None, None, None),)
    assert os.environ["PMI_RANK"] == "0"


def test_sets_have_one_order_in_all_pools_workers_and_replacements(context, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    with Pool(counters(1), context=context) as pool:
        hashes = {*pool.map(lambda env: hash("door"))}
    with Pool(counters(2), workers=2, context=context) as pool:
        hashes.update(pool.map(lambda env: hash("door")))
        replace_worker(pool)
        hashes.update(pool.map(lambda env: hash("door")))
    assert len(hashes) == 1
    assert context == "fresh" or hashes == {hash("door")}


def test_the_settings_of_the_interpreter_arrive(context):
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(4321)
    try:
        with np.errstate(divide="raise"), Pool(counters(1), context=context, **IN_WORKERS) as pool:
            seen = pool.map(lambda env: (sys.getrecursionlimit(), np.geterr()["divide"]))
    finally:
        sys.setrecursionlimit(limit)
    assert seen == ((4321, "raise"),)


def test_a_factory_may_capture_the_dict_of_a_manager(context):
    with multiprocessing.get_context("forkserver").Manager() as manager:
        shared = manager.dict()
        env_fns = counters(2, on_init=lambda env: shared.update({env.index: 1}))
        with Pool(env_fns, workers=2, context=context):
            assert shared.copy() == {0: 1, 1: 1}


def test_the_shared_memory_of_the_caller_outlives_a_worker(context):
    block = SharedMemory(create=True, size=8)
    name = block.name
    try:
        env_fns = counters(1, on_init=lambda env: SharedMemory(name).close())
        with Pool(env_fns, context=context) as pool:
            assert pool.map(lambda env: psutil.Process().children()) == ([],)
            replace_worker(pool)
        SharedMemory(name).close()
    finally:
        block.close()
        block.unlink()


def say(env, count=1):
    for number in range(count):
        logging.getLogger("maze").info("%d: line %d", env.index, number)


@pytest.mark.parametrize("prefetch", [0, 1])
def test_records_arrive_in_order_before_the_step_returns(prefetch, context, caplog):
    caplog.set_level(logging.INFO, "maze")
    env_fns = counters(1, on_step=lambda env: say(env, 1000))
    with Pool(env_fns, prefetch=prefetch, context=context, **IN_WORKERS) as pool:
        pool.reset()
        pool.step(noop(1))
        assert caplog.messages == [f"0: line {number}" for number in range(1000)]
    assert (caplog.records[0].name, caplog.records[0].funcName) == ("maze", "say")


@pytest.mark.parametrize("fault", [segfault, sleep_for_ever])
def test_the_last_records_before_a_crash_or_hang_arrive(fault, context, caplog):
    caplog.set_level(logging.INFO, "maze")
    env_fns = counters(1, on_step=lambda env: (say(env), fault(env)))
    with Pool(env_fns, step_timeout=1, context=context, **IN_WORKERS) as pool:
        pool.reset()
        with pytest.raises((WorkerDiedError, EnvTimeoutError)):
            pool.step(noop(1))
    assert caplog.messages == ["0: line 0"]


def test_a_record_keeps_its_exception_and_any_extra(context, caplog):
    def complain(env):
        try:
            raise KeyError("door")
        except KeyError:
            logging.getLogger("maze").exception(
                "stuck", extra={"at": [1], "lock": threading.Lock()}
            )

    with Pool(counters(1, on_init=complain), context=context, **IN_WORKERS):
        (record,) = caplog.records
    assert (record.at, "lock" in record.lock, "KeyError: 'door'" in caplog.text) == (
        [1],
        True,
        True,
    )


NOISY = """
import logging, sys, warnings
log = logging.getLogger("noisy")
log.setLevel(logging.ERROR)
log.addHandler(logging.StreamHandler(sys.stdout))
warnings.simplefilter("always")

class Creak(UserWarning):
    pass

def speak(env):
    log.debug("hidden")
    log.info("heard")
    warnings.warn("creak", Creak)
"""


def test_the_script_overrides_what_a_module_sets_up_and_nothing_comes_twice(context, tmp_path):
    (tmp_path / "noisy.py").write_text(NOISY)
    code = f"""
import logging, warnings, noisy
logging.basicConfig(filename="log", format="%(message)s")
logging.captureWarnings(True)
noisy.log.setLevel(logging.INFO)
warnings.simplefilter("ignore", noisy.Creak)
stepwell.Pool(counters(1, on_init=noisy.speak), context={context!r}).close()
"""
    assert run_script(code, tmp_path) == ["heard"]
    assert (tmp_path / "log").read_text() == "heard\n"


class LocalWarning(UserWarning):
    pass


def test_warning_filters_apply_and_cost_no_import(context):
    def warn(env):
        warnings.warn("ignored", FutureWarning, stacklevel=1)
        return __name__ in sys.modules

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        warnings.simplefilter("ignore", LocalWarning)
        pool = Pool(counters(1), context=context, **IN_WORKERS)
    with pool:
        assert pool.map(warn) == (context is None,)
        with pytest.raises(UserWarning, match="raised"):
            pool.map(lambda env: warnings.warn("raised", stacklevel=1))


MAIN_NAMES = """
import json, sys, threading
import gymnasium
from tests.support.faults import kill

print("the script runs")
main, lock = 5, threading.Lock()

class Maze(Counter):
    def __init__(self):
        from __main__ import main
        super().__init__(main)

gymnasium.register("Maze-v0", entry_point="__main__:Maze")
with stepwell.Pool([lambda: gymnasium.make("Maze-v0")], **OPTIONS) as pool:
    main = 6
    try:
        pool.map(kill)
    except stepwell.WorkerDiedError:
        print(pool.reset().obs[0, INDEX], pool.map(lambda env: type(env.unwrapped)) == (Maze,))
    for name in ("lock", "nothing"):
        try:
            pool.map(lambda env: bool(getattr(sys.modules["__main__"], name)))
        except Exception as error:
            print(type(error).__name__, "inside the factory" in str(error))
"""


@pytest.mark.parametrize("prefetch", [0, 1])
def test_names_of_the_script_are_as_they_first_were(prefetch, context, tmp_path):
    options = {"prefetch": prefetch, "context": context}
    lines = run_script(f"OPTIONS = {options}\n{MAIN_NAMES}", tmp_path)
    of_lock = ["PicklingError True"] if context else []
    assert lines == ["the script runs", "5.0 True", *of_lock, "AttributeError False"]


def test_a_module_that_workers_cannot_import_names_the_remedy(tmp_path, monkeypatch):
    (tmp_path / "hidden_maze.py").write_text("def make(): ...")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        import hidden_maze
    monkeypatch.setitem(sys.modules, "hidden_maze", hidden_maze)
    with pytest.raises(ModuleNotFoundError, match=r"module on sys\.path"):
        Pool([hidden_maze.make], context="fresh")


RAISES = """
import traceback

class Maze(Counter):
    def step(self, action):
        raise KeyError("a wall")

with stepwell.Pool([Maze], context=CONTEXT) as pool:
    pool.reset()
    try:
        pool.step(noop(1))
    except KeyError:
        print(traceback.format_exc())
"""


def test_a_traceback_shows_the_source_of_the_script(context, tmp_path):
    lines = run_script(f"CONTEXT = {context!r}\n{RAISES}", tmp_path)
    place = lines.index('    raise KeyError("a wall")')
    assert lines[place - 1].endswith('train.py", line 9, in step')


STAGES = """
import enum

class Stage(enum.Enum):
    EASY, HARD = 1, 2

class Maze(Counter):
    stage = None

    def is_hard(self):
        return self.stage is Stage.HARD

with stepwell.Pool([Maze], context=CONTEXT) as pool:
    pool.set_attr("stage", [Stage.HARD])
    print(*pool.call("is_hard"), *pool.map(lambda env: isinstance(env, Maze)))
    print(pool.get_attr("stage") == (Stage.HARD,))
"""


def test_a_class_of_the_script_stays_one_class(context, tmp_path):
    assert run_script(f"CONTEXT = {context!r}\n{STAGES}", tmp_path) == ["True True", "True"]
