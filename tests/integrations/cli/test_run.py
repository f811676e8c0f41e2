"""`stepwell run` gives a script what `python` would, and Stepwell's classes."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.scripts import ROOT, environment

COMMAND = Path(sys.executable).with_name("stepwell"), "run"
needs_sb3 = pytest.mark.needs(package="sb3_contrib")


def run(command, *arguments, cwd, given="", **variables):
    done = subprocess.run(
        [*command, *arguments],
        cwd=cwd,
        env=environment({"OMP_NUM_THREADS": "1", **variables}),
        input=given,
        capture_output=True,
        text=True,
        timeout=100,
    )
    return done.returncode, done.stdout, done.stderr


def both(folder, source, *options):
    """Runs a script under each, and returns what ours has printed on stderr."""
    (folder / "train.py").write_text(source)
    status, printed, errors = run(COMMAND, *options, "train.py", cwd=folder)
    assert (status, printed) == run([sys.executable], "train.py", cwd=folder)[:2], errors
    assert status == 0, errors
    return errors


LOOKING = """
import os, signal, sys
print(sys.argv, sys.path, sys.orig_argv[1:], sorted(globals()), __spec__ and __spec__.name)
print(sorted(os.environ.items()), sys.stdin.read(), getattr(sys, "customized", None))
print([signal.getsignal(it) for it in range(1, 16)], {"numpy", "stepwell"} & sys.modules.keys())
"""
ENDINGS = ["", "sys.exit(7)", "sys.exit('why')", "1 / 0", "def f(:", "raise KeyboardInterrupt"]
ENDINGS += ["sys.stdout.flush(); signal.raise_signal(signal.SIGTERM)"]


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("program", [["a b/train.py"], ["-m", "pack.train"], ["pack"]], ids=str)
def test_a_script_sees_and_leaves_what_it_does_under_python(program, ending, tmp_path):
    for name in "a b/train.py", "pack/train.py", "pack/__main__.py":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(LOOKING + ending)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.customized = True")
    arguments = *program, "--strict", "-m", "é $x", "--help"
    paths = f"{tmp_path}:{environment()['PYTHONPATH']}"
    ours, theirs = (
        run(it, *arguments, cwd=tmp_path, given="typed", PYTHONPATH=paths)
        for it in (COMMAND, [sys.executable])
    )
    assert ours == theirs
    assert "typed True" in ours[1] or ending == "def f(:"


def test_a_signal_reaches_the_script(tmp_path):
    (tmp_path / "wait.py").write_text("import time; print(flush=True); time.sleep(60)")
    command = sys.executable, "-m", "stepwell", "run", "wait.py"
    with subprocess.Popen(command, cwd=tmp_path, env=environment(), stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        job.terminate()
    assert job.returncode == -signal.SIGTERM


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "name a script"),
        (["-m"], "name a script"),
        (["trian.py"], "no script 'trian.py'"),
        (["--on-failure", "retry", "train.py"], "invalid choice: 'retry'"),
        (["--on-failure", "train.py"], "invalid choice: 'train.py'"),
        (["--paralel", "train.py"], "--paralel"),
    ],
)
def test_a_bad_command_is_refused_before_anything_runs(arguments, cause, tmp_path):
    (tmp_path / "train.py").write_text("print('ran')")
    status, printed, errors = run(COMMAND, *arguments, cwd=tmp_path)
    assert (status, printed, errors.count("\n"), cause in errors) == (2, "", 1, True)


VECTOR_LOOP = """
import sys
import gymnasium as gym
import numpy as np
from gymnasium.vector import {0} as Chosen

def make():
    env = gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1"))
    return gym.wrappers.NormalizeObservation(env)

envs = Chosen([make] * 3)
assert isinstance(envs, Chosen)
obs, _ = envs.reset(seed=1)
for step in range(60):
    obs, rewards, *flags, infos = envs.step((obs[:, 0] > 0).astype(int))
    print(obs.tolist(), rewards, flags, infos.get("episode", {{}}).get("r"))
print("moved:", hasattr(envs, "pool"), file=sys.stderr)
envs.close()
"""


@pytest.mark.parametrize(
    ("name", "options", "is_moved"),
    [
        ("AsyncVectorEnv", [], True),
        ("SyncVectorEnv", [], False),
        ("SyncVectorEnv", ["--parallel"], True),
    ],
)
def test_a_loop_over_gymnasiums_vector_env_gives_the_same_numbers(
    name, options, is_moved, tmp_path
):
    assert both(tmp_path, VECTOR_LOOP.format(name), *options) == f"moved: {is_moved}\n"


def test_on_failure_reaches_the_workers_or_is_said_to_have_had_no_effect(tmp_path):
    killing = "import os; hasattr(envs, 'pool') and step == 9 and envs.pool.map(lambda env: 0)"
    killing += " and os.kill(envs.pool.map(lambda env: os.getpid())[0], 9)"
    source = VECTOR_LOOP.format("SyncVectorEnv").replace(
        "    print(obs", f"    {killing}\n    print(obs"
    )
    assert "Replaying" in both(tmp_path, source, "--parallel", "--on-failure=replay")
    assert "--on-failure had no effect" in both(tmp_path, source, "--on-failure", "replay")


MODELS = """
import copy, inspect, pickle, sys
import numpy as np, torch
from sb3_contrib import TQC, MaskablePPO
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv

class Skipping(SAC):
    def _excluded_save_params(self):
        return super(SAC, self)._excluded_save_params() + ["actor", "critic", "critic_target"]

class Own(A2C):
    def train(self):
        self.policy.action_net.bias.data += 1

class Beneath(PPO):
    def train(self):
        super().train()

if __name__ == "__main__":
    forking = {"start_method": "fork"}
    envs = make_vec_env("CartPole-v1", 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs=forking)
    assert isinstance(envs, SubprocVecEnv)
    def small(kind, env, **settings):
        return kind("MlpPolicy", env, policy_kwargs={"net_arch": [4]}, seed=0, **settings)

    models = [small(it, envs, n_steps=64) for it in (PPO, Own, Beneath)]
    models += [small(it, "Pendulum-v1", buffer_size=200) for it in (Skipping, TD3, DDPG, TQC)]
    models += [small(DQN, "CartPole-v1", buffer_size=200)]
    models += [small(MaskablePPO, "CartPole-v1", n_steps=64)]
    models[0].__class__ = Beneath
    assert isinstance(models[0], Beneath)
    models[0].__class__ = PPO
    for model in models:
        model.set_random_seed(0)
        model.learn(110, **{"use_masking": False} if isinstance(model, MaskablePPO) else {})
        weights = model.policy.parameters_to_vector()
        print(model.__class__, inspect.signature(model.__class__), torch.rand(1))
        np.save(f"{type(model).__name__}-{hasattr(envs, 'pool')}", weights)
    if hasattr(envs, "pool"):
        models[0].save("model")
        with open("model.pickle", "wb") as file:
            pickle.dump(copy.deepcopy(PPO.load("model")), file)
    else:
        PPO.load("model")
        with open("model.pickle", "rb") as file:
            assert type(pickle.load(file)) is PPO
        assert "stepwell" not in sys.modules
    envs.close()
"""


@needs_sb3
def test_sb3s_algorithms_and_their_subclasses_are_fused_and_their_files_are_plain(tmp_path):
    import numpy as np

    report = both(tmp_path, MODELS)
    for name in "PPO", "Beneath", "Skipping", "TD3", "DDPG", "DQN", "MaskablePPO":
        assert f' {name}\'s updates took the route "fused"' in report
        np.testing.assert_allclose(*map(np.load, tmp_path.glob(f"{name}-*.npy")), atol=1e-4)
    assert 'PPO\'s rollouts took the route "workers"' in report
    assert "Own's updates were not sped up, since it has its own train" in report
    assert "TQC's updates were not sped up, since Stepwell does not have" in report
    assert report.splitlines()[-1].endswith("all else, such as imports.")


@needs_sb3
def test_install_serves_classes_that_are_imported_and_strict_refuses_a_slow_route(tmp_path):
    source = """
import torch, stepwell
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env
stepwell.install(parallel=True, strict=True)
model = A2C("MlpPolicy", make_vec_env("CartPole-v1", 2)).learn(20)
print(model.update_route, model.env.pool.num_envs)
A2C("MlpPolicy", "CartPole-v1", policy_kwargs={"activation_fn": torch.nn.GELU}).learn(20)
"""
    status, printed, errors = run([sys.executable, "-c", source], cwd=tmp_path)
    assert (status, printed) == (1, "fused 2\n")
    assert errors.endswith("A2C's rollouts were not sped up, since the policy has a GELU\n")


@needs_sb3
@pytest.mark.parametrize(("method", "said"), [("fork", '"fused"'), ("spawn", "made no model")])
def test_the_processes_of_a_sweep_report_or_are_said_to_be_slow(method, said, tmp_path):
    (tmp_path / "train.py").write_text(f"""
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from stable_baselines3 import A2C

def trial():
    A2C("MlpPolicy", "CartPole-v1").learn(20)

if __name__ == "__main__":
    with ProcessPoolExecutor(1, multiprocessing.get_context("{method}")) as pool:
        pool.submit(trial).result()
""")
    status, _, errors = run(COMMAND, "train.py", cwd=tmp_path)
    assert (status, errors.count(said), errors.count("made no")) == (0, 1, method == "spawn")


@needs_sb3
def test_a_cleanrl_script_gives_the_same_numbers(tmp_path):
    source = (ROOT / "examples/cleanrl_ppo.py").read_text()
    ours = 'stepwell.make_vec("CartPole-v1", NUM_ENVS, "async", {"record_episodes": True})'
    assert ours in source
    source = source.replace("150_000", "2048").replace("import stepwell", "import gymnasium as gym")
    for mode, options in ("async", []), ("sync", ["--parallel"]):
        envs = f'gym.make_vec("CartPole-v1", NUM_ENVS, "{mode}")'
        stock = f"contextlib.closing(gym.wrappers.vector.RecordEpisodeStatistics({envs}))"
        both(tmp_path, "import contextlib\n" + source.replace(ours, stock), *options)
