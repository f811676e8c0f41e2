"""A pool's whole life with default options, as a user on any system gets it."""

import asyncio
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

import stepwell
from stepwell._backends.process.features import has_fast_link
from tests.support.envs import T, counters, log_to, noop, staggered, when
from tests.support.faults import leave, once, pid, sleep_for_ever
from tests.support.reference import assert_matches_sync, tour
from tests.support.scripts import run_python
from tests.support.talk import KINDS, alone, at, talks, until
from tests.support.transports import PORTABLE


def test_linux_gets_the_fast_link():
    assert has_fast_link() == (sys.platform == "linux" and not PORTABLE)


def test_the_extension_is_used_where_it_could_be_compiled(tmp_path):
    is_wanted = os.environ.get("STEPWELL_PURE_PYTHON") != "1"
    assert stepwell.accelerated == (is_wanted and bool(shutil.which("cc")))
    program = "import stepwell; print(stepwell.accelerated)"
    forced = run_python("-c", program, cwd=tmp_path, variables={"STEPWELL_PURE_PYTHON": "1"})
    assert forced == ["False"]


def test_it_equals_the_reference_with_large_infos():
    env_fns = staggered(inform=lambda env: {"large": b"x" * 300_000, "t": env.t})
    assert assert_matches_sync(env_fns, tour(4), "SameStep", {"workers": 2})


@pytest.mark.parametrize("prefetch", [0, 1])
def test_a_crash_is_survived(prefetch, tmp_path):
    env_fns = counters(2, length=9, on_step=when(once(tmp_path / "done", leave), index=1, t=2))
    with stepwell.Pool(env_fns, workers=2, on_failure="replay", prefetch=prefetch) as pool:
        pool.reset(seed=0)
        assert [pool.step(noop(2)).obs[:, T].tolist() for _ in range(3)][-1] == [3, 3]
        assert pool.statistics().worker_deaths == 1


@pytest.mark.parametrize("kind", KINDS)
async def test_leases_run_side_by_side_and_survive_a_crash(kind, tmp_path):
    env_fns, options = talks(kind, 2, on_step=at(until(tmp_path / "go"), index=0))
    pool = stepwell.aio.Pool(env_fns, workers=1, on_failure="replay", **options)
    async with pool, pool.lease() as slow, pool.lease() as quick:
        await slow.reset(seed=0)
        waiting = asyncio.create_task(slow.step("a"))
        await quick.reset(seed=1)
        await quick.call("hook", once(tmp_path / "done", leave))
        assert await quick.step("b") == alone(1, 1, ["b"])[1]
        (tmp_path / "go").touch()
        assert await waiting == alone(0, 0, ["a"])[1]
        assert pool.statistics().worker_deaths == 1


def test_a_deadline_is_met_and_says_where():
    env_fns = counters(on_step=when(sleep_for_ever, index=2))
    with stepwell.Pool(env_fns, workers=2, step_timeout=0.5) as pool:
        pool.reset()
        with pytest.raises(stepwell.EnvTimeoutError, match="in sleep_for_ever"):
            pool.step(noop())


def start_sleeper(env):
    env.goal = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(999)"])


def test_closing_amid_a_stuck_step_closes_all_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    before, log = set(psutil.Process().children(recursive=True)), tmp_path / "log"
    env_fns = counters(2, on_init=start_sleeper, on_step=sleep_for_ever, on_close=log_to(log, pid))
    pool = stepwell.Pool(env_fns, workers=1, copy=False)
    view = pool.reset().obs
    started = set(psutil.Process().children(recursive=True)) - before
    pool.send(noop(2))
    pool.close(timeout=0)
    assert len(log.read_text().split()) == 2
    assert running(started) == []
    assert os.listdir(tmp_path) == ["log"]
    assert view[:, T].tolist() == [0, 0]


def running(processes, patience=10):
    deadline = time.monotonic() + patience
    while (alive := list(filter(is_alive, processes))) and time.monotonic() < deadline:
        time.sleep(0.05)
    return alive


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


DIES = """
import os, sys, time, psutil, stepwell
from tests.support.envs import counters, noop

def hold_the_gil(env):
    import subprocess
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(999)"], start_new_session=True)
    open("stuck", "w").close()
    sum(range(10**18))

pool = stepwell.Pool(counters(1, on_step=hold_the_gil))
pool.reset()
pool.send(noop(1))
while not os.path.exists("stuck"):
    time.sleep(0.01)
print(*[child.pid for child in psutil.Process().children(recursive=True)], flush=True)
os._exit(0)
"""


def test_the_death_of_the_caller_leaves_nothing_though_a_worker_holds_the_gil(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    variables = dict.fromkeys(["TMPDIR", "TEMP", "TMP"], str(scratch))
    # This returns only once all that share the program's output have ended.
    (line,) = run_python("-c", DIES, cwd=tmp_path, variables=variables)
    pids = list(map(int, line.split()))
    assert len(pids) >= 3
    assert running([it for it in psutil.process_iter() if it.pid in pids]) == []
    assert os.listdir(scratch) == []


SCRIPT = """
import logging, sys
import gymnasium, stepwell

logging.basicConfig(level=logging.INFO, stream=sys.stdout, format="%(message)s")

class Maze(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(9)

    def reset(self, *, seed=None, options=None):
        logging.info("reset with utf8_mode=%d", sys.flags.utf8_mode)
        return 0, {}

gymnasium.register("Maze-v0", entry_point="__main__:Maze", disable_env_checker=True)
with stepwell.Pool([lambda: gymnasium.make("Maze-v0")]) as pool:
    pool.reset()
"""


def test_the_context_of_the_script_arrives(tmp_path):
    Path(tmp_path, "train.py").write_text(SCRIPT)
    assert run_python("-X", "utf8", "train.py", cwd=tmp_path) == ["reset with utf8_mode=1"]


def test_more_connections_than_one_wait_takes_on_windows():
    from multiprocessing import Pipe

    from stepwell._backends.process.link import _readable_in_groups

    pipes = [Pipe() for _ in range(70)]
    assert _readable_in_groups([near for near, _ in pipes], 0.01) == []
    for index in (65, 3):
        near, far = pipes[index]
        far.send_bytes(b"!")
        assert _readable_in_groups([near for near, _ in pipes], 5) == [near]
        near.recv_bytes()


@pytest.mark.parametrize("command", [[], ["bench"], ["check"], ["tune"], ["replay"]], ids=str)
def test_the_command_has_help(command, tmp_path):
    lines = run_python("-X", "utf8", "-m", "stepwell", *command, "--help", cwd=tmp_path)
    assert "Usage" in "".join(lines)
