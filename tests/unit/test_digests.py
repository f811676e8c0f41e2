"""Digests of a module's values are equal where the values are, and only there."""

import json
import mmap
import os
import subprocess
import sys
import tracemalloc
from types import ModuleType

import numpy as np
import pytest

import stepwell
from stepwell._util.digests import Digester
from stepwell._util.module_values import is_own, values_of

SOURCE = """
import collections, dataclasses, enum, itertools, logging, re, threading
import numpy as np

@dataclasses.dataclass
class Config:
    g: float = 9.8
    lock: object = dataclasses.field(default_factory=threading.Lock)
    made = 0

class Colour(enum.Enum):
    RED = 1

_PARAMS = {name: len(name) for name in {"wind", "gravity", "mass", "drag"}}
NAMES = {"a", "bb", "ccc", ("d", frozenset("efg"))}
CONFIG = Config()
BIG = np.arange(200_000.0).reshape(400, 500)
OBJECTS = np.array([{"a": 1}, None])
QUEUE = collections.deque([1, 2])
COUNTS = collections.defaultdict(int)
IDS = itertools.count()
RNG = np.random.default_rng(0)
LOG, PATTERN, COLOUR = logging.getLogger("x"), re.compile("a"), Colour.RED
FILE = open(np.__file__, 'rb')
from random import random
CYCLE = [1]
CYCLE.append({"again": CYCLE})
PAIR = [[1.5, "some text"]] * 2
"""


def digests(module: ModuleType) -> dict[str, bytes]:
    digest = Digester()
    return {name: digest(value) for name, value in values_of(vars(module))}


def _digests(then: str = "") -> dict[str, bytes]:
    module = ModuleType("cfg")
    exec(SOURCE + then, vars(module))
    with module.FILE:
        return digests(module)


def _changed(then: str) -> set[str]:
    before, after = _digests(), _digests(then)
    return {name for name in before | after if before.get(name) != after.get(name)}


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ("_PARAMS['wind'] = 2", "_PARAMS['wind']"),
        ("NAMES.add('z')", "NAMES"),
        ("CONFIG.g = 1.6", "CONFIG"),
        ("Config.made += 1", "Config.made"),
        ("BIG[399, 1] = 0", "BIG"),
        ("OBJECTS[0]['a'] = 2", "OBJECTS"),
        ("QUEUE.rotate()", "QUEUE"),
        ("COUNTS['a'] += 1", "COUNTS"),
        ("next(IDS)", "IDS"),
        ("RNG.random()", "RNG"),
        ("CYCLE[0] = 2", "CYCLE"),
        ("NEW = None", "NEW"),
        ("FILE.read(1)", "FILE"),
    ],
)
def test_a_change_shows_in_that_value_alone(change, name):
    assert _changed(change) == {f"cfg.{name}"}


def test_sharing_and_layout_do_not_count():
    then = "PAIR = [[1.5, ' '.join(['some', 'text'])] for _ in 'ab']; BIG = np.asfortranarray(BIG)"
    assert _changed(then) == set()


def test_the_global_generators_do_not_count():
    assert _changed("random()") == set()


def test_other_hash_seeds_give_the_same_digests():
    script = (
        f"{SOURCE}\nimport sys\nfrom tests.unit.test_digests import digests\n"
        "print(sorted(digests(sys.modules[__name__]).items()))"
    )
    one, other = (
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "12"
    )
    assert one == other


def test_a_lazy_object_is_not_woken():
    class Lazy:
        def __getattribute__(self, name):
            touched.append(name)

    touched = []
    Digester()(Lazy())
    assert touched == []


def test_an_array_whose_memory_has_been_closed_is_not_read():
    with mmap.mmap(-1, 8000) as memory:
        array = np.ndarray(1000, buffer=memory)
    assert Digester()(array) == Digester()(array[:])


def test_only_the_users_source_files_are_their_own():
    assert is_own(__file__)
    others = json.__file__, np.__file__, stepwell.__file__, "/home/fast.so", None
    assert [file for file in others if is_own(file)] == []


def test_only_what_an_installer_has_put_in_a_folder_is_not_the_users(tmp_path):
    def own():
        return [it for it in installed + others if is_own(str(tmp_path / it))]

    installed = ["tool/__init__.py", "space/a/b.py", "single.py"]
    others = ["mine.py", "space/mine.py", "editable/__init__.py", "editable/single.py"]
    listed = [*installed, "__editable__.editable-1.pth"]
    assert own() == installed + others
    for name in "tool-1.dist-info", "without_a_record-1.dist-info":
        (tmp_path / name).mkdir()
    (tmp_path / "tool-1.dist-info/RECORD").write_text("".join(f"{it},,\r\n" for it in listed))
    os.utime(tmp_path, (0, 0))  # The clock may not have moved.
    assert own() == others


def test_a_large_array_is_not_copied():
    module = ModuleType("data")
    vars(module).update(whole=(whole := np.ones((2000, 1000))), part=whole.T[::2])
    tracemalloc.start()
    try:
        digests(module)
        assert tracemalloc.get_traced_memory()[1] < whole.nbytes / 8
    finally:
        tracemalloc.stop()
