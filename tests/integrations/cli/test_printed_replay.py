"""The `stepwell replay` command that a pool prints, run by a shell in another directory."""

import json
import os
import shlex
import subprocess

import pytest

from stepwell._pool.storage import archive
from tests.support.scripts import environment, run_python

MODULE = """
import asyncio, ctypes, os, sys
import gymnasium as gym

class Maze(gym.Env):
    '''Fails in its third step, but only with an argument that is not the default.'''
    observation_space = gym.spaces.Discrete(9)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, fault=None):
        self.fault = fault
        open("level.txt").close()

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return 0, {}

    def step(self, action):
        self.t += 1
        if self.t == 3 and self.fault:
            self.fail()
        return self.t, 1.0, False, False, {}

    def fail(self):
        while self.fault == "hang":
            ctypes.PyDLL(None).sleep(300)
        {"exit": sys.exit, "leave": os._exit}.get(self.fault, {}.__getitem__)(0)

class Scaled(gym.RewardWrapper):
    def __init__(self, env, by=1):
        super().__init__(env)
        self.by = by

    def reward(self, reward):
        return self.by * reward

class Talker:
    async def reset(self, seed=None):
        self.said = []
        return "hello", {}

    async def step(self, action):
        await asyncio.sleep(0)
        self.said.append(action)
        return "go on", self.fail(), False, False, {}

    def fail(self):
        return {1: 1.0, 2: 2.0}[len(self.said)]

def wrapped(by, fault=None):
    return Scaled(gym.make("Maze-v0", fault=fault), by)

def mended(fault=None):
    return Maze()

def otherwise():
    return Maze("exit")

gym.register("Maze-v0", Maze)
"""

SCRIPT = """
import json
from functools import partial
import gymnasium as gym
import stepwell
from mazes.core import Maze, Scaled, Talker, wrapped

class Local(Maze):
    pass

def in_script():
    return Scaled(gym.make("Local-v0", fault="raise"), 2)

def command(envs):
    with envs.pool as pool:
        try:
            pool.reset(seed=0)
            for _ in range(3):
                pool.step([1])
        except Exception as error:
            return error.__notes__[-1].partition("again: ")[2]

if __name__ == "__main__":
    gym.register("Local-v0", Local)
    options = {"journal": True, "failure_dir": "it's broken", "workers": 0}
    pool = lambda make, **more: stepwell.AsyncVectorEnv([make], **options | more)
    by_id = lambda name, **more: stepwell.make_vec(name, 1, None, options, **more)
    apart = {"workers": 1}
    pools = {
        "id of a module": lambda: by_id("Maze-v0", fault="raise"),
        "id of the script": lambda: pool(lambda: gym.make("Local-v0", fault="raise")),
        "wrappers": lambda: by_id("Maze-v0", fault="raise", wrappers=[partial(Scaled, by=3)]),
        "partial": lambda: pool(partial(wrapped, 5, fault="raise")),
        "function of the script": lambda: pool(in_script),
        "hang": lambda: pool(partial(Maze, "hang"), step_timeout=0.5, **apart),
        "exit": lambda: pool(partial(Maze, "exit"), **apart),
        "leave": lambda: pool(partial(Maze, "leave"), **apart),
        "async": lambda: pool(Talker),
        "lambda": lambda: pool(lambda: Maze("raise")),
    }
    print(json.dumps({name: command(build()) for name, build in pools.items()}))
"""

pytestmark = pytest.mark.skipif(os.name != "posix", reason="forks, and uses a POSIX shell")


@pytest.fixture(scope="module")
def commands(tmp_path_factory):
    home = tmp_path_factory.mktemp("my $project")
    (home / "the code" / "mazes").mkdir(parents=True)
    (home / "the code" / "mazes" / "core.py").write_text(MODULE)
    (home / "the code" / "train-ppo.py").write_text(SCRIPT)
    (home / "level.txt").touch()
    return json.loads(run_python("the code/train-ppo.py", cwd=home)[-1])


def shell(command):
    variables = environment()
    return subprocess.run(command, shell=True, env=variables, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("id of a module", "KeyError: 0"),
        ("partial", "KeyError: 0"),
        ("hang", "outlasted --step-timeout=0.5"),
        ("async", "KeyError: 3"),
        ("exit", "SystemExit: 0"),
        ("leave", "exited with status 0"),
    ],
)
def test_it_works_as_printed(commands, name, expected):
    done = shell(commands[name])
    assert done.returncode == 1, done.stderr
    assert "2 steps, as recorded.\nThe failure happened again." in done.stdout
    assert expected in done.stderr
    assert "in fail" in done.stderr or name == "leave"


def test_it_says_what_to_supply_where_no_command_can_work(commands):
    for name in ("lambda", "wrappers", "id of the script", "function of the script"):
        assert "--env MODULE:FACTORY" in commands[name]
        assert "or call stepwell.replay(path, env_fn)" in commands[name]
    done = shell(commands["lambda"])
    assert (done.returncode, "Replace MODULE:FACTORY" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("env", "status"),
    [("Maze-v0", 1), ("Maze", 1), ("mended", 0), ("otherwise", 3), ("absent", 2)],
)
def test_env_keeps_the_recorded_arguments_and_the_status_tells_the_outcome(commands, env, status):
    printed = commands["id of a module"]
    done = shell(printed.replace("--entry-point mazes.core:Maze", f"--env mazes.core:{env}"))
    assert done.returncode == status, done.stdout + done.stderr


def test_a_command_of_the_last_release_still_runs(commands):
    path = shlex.split(commands["wrappers"].partition(" replay ")[2])[0]
    content = archive.read(path, "failure")
    content["wrappers"] = [{"name": "mazes.core:Scaled", "args": [], "kwargs": {"by": 3}}]
    archive.write(path, "failure", content)
    done = shell(
        commands["wrappers"].replace("--env MODULE:FACTORY", "--wrapper mazes.core:Scaled")
    )
    assert "2 steps, as recorded.\nThe failure happened again." in done.stdout


def test_a_file_gets_nothing_imported(commands):
    done = shell(
        commands["partial"].replace("--env mazes.core:wrapped --entry-point mazes.core:Maze", "")
    )
    assert done.returncode == 2
    assert "pass --env module:Maze-v0" in done.stderr
