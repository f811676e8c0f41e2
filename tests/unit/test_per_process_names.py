"""Telling from a module's source which values differ between any two processes."""

from types import ModuleType

import pytest

from stepwell._backends.context.per_process_names import per_process_names

SOURCES = {
    "G = 9.8\nNAME = str(G)": "",
    "START = time.time()": "START",
    "PID: int = os.getpid()": "PID",
    "A, B = random.random(), 0": "A B",
    "PATH = f'runs/{RUN}'\nRUN = uuid.uuid4()\nG = 1": "RUN PATH",
    "RNG = default_rng()\nSEED = RNG.integers(9)": "RNG SEED",
    "CFG = {'stamp': time.time(), 'g': 9.8}\nG = CFG['g']": "CFG stamp",
    "cfg = Config(stamp=time.time(), g=9.8)\nG = cfg.g": "cfg stamp",
    "class C:\n  run: str = field(default_factory=uuid.uuid4)\n  g = 1": "run",
    "def stamp():\n  local = time.time()\n  return local\nSTART = stamp()": "stamp START",
    "def start():\n  global BEGAN\n  BEGAN = time.time()": "start BEGAN",
    "CLOCK = time.time": "",
    "this is not Python (": "",
}


@pytest.mark.parametrize("source", SOURCES)
def test_names_that_come_from_a_clock_an_id_or_chance_are_found(source, tmp_path):
    module = ModuleType("cfg")
    module.__file__ = str(tmp_path / "cfg.py")
    (tmp_path / "cfg.py").write_text(source)
    assert per_process_names([module]) == set(SOURCES[source].split())


def test_a_module_without_source_has_none():
    assert per_process_names([ModuleType("made_in_memory")]) == set()
