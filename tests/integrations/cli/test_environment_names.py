import pickle
import subprocess
import sys
from pathlib import Path

import cloudpickle
import gymnasium
import pytest

from stepwell._tools.environments import resolve
from stepwell._tools.errors import CommandError
from stepwell._tools.workload import Workload


@pytest.fixture(autouse=True)
def _beside_the_test_environments(monkeypatch):
    monkeypatch.chdir(Path(__file__).parent)
    monkeypatch.setattr(sys, "path", sys.path.copy())


@pytest.mark.parametrize(
    ("name", "env_id"),
    [
        ("CartPole-v1", "CartPole-v1"),
        ("CartPole", "CartPole-v1"),
        ("cli_envs:Corridor-v0", "Corridor-v0"),
        ("cli_envs:Pendulum", None),
        ("cli_envs:make_corridor", None),
    ],
)
def test_a_full_id_comes_first_and_then_a_factory(name, env_id):
    assert resolve(name).env_id == env_id


@pytest.mark.parametrize("name", ["cli_envs:Corridor-v0", "cli_envs:make_corridor"])
def test_keyword_arguments_travel_with_the_factory(name):
    make = pickle.loads(cloudpickle.dumps(resolve(name, {"length": 7}).make))
    assert make().unwrapped.length == 7


@pytest.mark.parametrize(
    ("package", "env_id"),
    [
        ("ale_py", "ALE/Pong-v5"),
        ("minigrid", "MiniGrid-Empty-5x5-v0"),
        ("mo_gymnasium", "fishwood-v0"),
    ],
)
def test_a_suites_id_works_in_an_interpreter_that_never_imported_it(package, env_id):
    pytest.importorskip(package)
    subprocess.run(
        [sys.executable, "-c", "import pickle, sys; pickle.load(sys.stdin.buffer)().close()"],
        input=cloudpickle.dumps(resolve(env_id).make),
        check=True,
    )


def test_a_missing_suite_is_named(monkeypatch):
    monkeypatch.delitem(gymnasium.registry, "MiniGrid-Empty-5x5-v0", raising=False)
    monkeypatch.setitem(sys.modules, "minigrid", None)
    with pytest.raises(CommandError, match="pip install minigrid"):
        resolve("MiniGrid-Empty-5x5-v0")


def try_one(name):
    environment = resolve(name)
    with environment.trying():
        Workload.probe(environment.make, 2)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("cartpol-v1", "Did you mean CartPole-v1"),
        ("CartPole-v9", "Did you mean CartPole-v"),
        ("[/nothing alike]", "as in module:[/nothing alike]"),
        ("cli_envs:make_coridor", "Did you mean make_corridor"),
        ("no_such_module:Env-v0", "No module named 'no_such_module'. Install it"),
        ("envs/maze.py:make", "write envs.maze:make"),
        ("cli_envs:needs_package", "needs 'a_missing_simulator'"),
        ("os:getcwd", "returned a str, not a gymnasium.Env"),
        ("cli_envs:OldGym", "step must return (obs, reward, terminated, truncated, info)"),
        ("cli_envs:single_seat", "argument: 'lock_path'. Arguments go in --env-kwargs"),
        ("cli_envs:raising", "RuntimeError: no [/licence]"),
    ],
)
def test_a_bad_name_gets_one_line_of_advice(name, expected):
    with pytest.raises(CommandError) as raised:
        try_one(name)
    (line,) = str(raised.value).splitlines()
    assert expected in line
