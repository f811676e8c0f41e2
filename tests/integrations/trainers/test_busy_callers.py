"""Workers start rightly from callers in which real libraries have threads or contexts."""

import pytest

from tests.support.scripts import ROOT, run_python

PRELUDE = """
import warnings
import gymnasium, psutil, stepwell
from tests.support.envs import counters, noop
warnings.filterwarnings("error", ".*fork")

def is_fork(env):
    return psutil.Process().name() == "stepwell-worker"
"""

THREADS = """
import cv2, numpy as np, torch
torch.set_num_threads(3)
cv2.setNumThreads(3)

def compute(env=None):
    torch.manual_seed(0)
    layer = torch.nn.Linear(500, 500)
    layer(torch.ones(500, 500)).tanh().sum().backward()
    image = cv2.resize(np.ones((1500, 1500), np.uint8), (700, 700), interpolation=cv2.INTER_AREA)
    return round(layer.bias.grad.sum().item(), -2), image.sum(), (np.eye(600) @ np.eye(600)).sum()

def on_threads(env):
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    return before, compute()

expected = compute()
with stepwell.Pool(counters(1)) as pool:
    print(*pool.map(is_fork), pool.map(on_threads) == ((1, expected),))
print(torch.get_num_threads(), compute() == expected)
"""

SWEEP = """
import optuna, torch
from stable_baselines3 import A2C
from stepwell.sb3 import SubprocVecEnv
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
from torch.utils.tensorboard import SummaryWriter
import glob

writer = SummaryWriter("board")

def objective(trial):
    writer.add_scalar("began", 1, trial.number)
    with SubprocVecEnv([lambda: gymnasium.make("CartPole-v1")] * 4) as envs:
        A2C("MlpPolicy", envs).learn(100)
        return sum(envs.pool.map(is_fork))

study = optuna.create_study()
study.optimize(objective, n_trials=6, n_jobs=3)
with stepwell.Pool(counters(1, on_reset=lambda env: writer.add_scalar("lost", 1))) as pool:
    try:
        pool.reset()
    except RuntimeError as error:
        print("in the factory" in str(error))
writer.close()
(file,) = glob.glob("board/*")
print([it.value for it in study.trials])
print(sorted(it.step for it in EventFileLoader(file).Load() if it.summary.value))
"""

RENDERED = """
from tests.support.simulators import pixels
make = lambda: pixels("Walker2d-v5")

def first_image():
    with stepwell.Pool([make]) as pool:
        return pool.reset(seed=0).obs[0], *pool.map(is_fork)

before, was_fork = first_image()
env = make()
expected = env.reset(seed=0)[0]
after, is_still_fork = first_image()
print(was_fork, is_still_fork, expected.any(), *[(it == expected).all() for it in (before, after)])
env.close()
"""

CELL = """
import asyncio, logging, sys
logging.basicConfig(stream=sys.stdout, format="%(message)s", force=True)

def speak(env):
    logging.warning("logged %d", asyncio.run(asyncio.sleep(0, 7)))

with stepwell.Pool(counters(1, on_reset=speak)) as pool:
    pool.reset()
    print(*pool.map(is_fork))
"""

FAMILIES = """
import ale_py, minigrid, mo_gymnasium, stable_baselines3.common.monitor as monitor
from mpe2 import simple_spread_v4
from tests.support.process_state import cannot_fork

def make():
    ids = "CartPole-v1", "Hopper-v5", "ALE/Pong-v5", "MiniGrid-Empty-5x5-v0", "fruit-tree-v0"
    simple_spread_v4.parallel_env
    for env in [gymnasium.make(it, disable_env_checker=True) for it in ids]:
        env.reset(seed=0)
        env.step(env.action_space.sample())
    return monitor.Monitor(gymnasium.make("CartPole-v1"))

gymnasium.vector.SyncVectorEnv([make])
simple_spread_v4.parallel_env()
with cannot_fork(), stepwell.Pool([make]) as pool:
    print(*pool.map(is_fork))
"""


@pytest.mark.needs(package="cv2")
def test_after_torch_numpy_and_opencv_have_used_threads(tmp_path):
    assert run_python("-c", PRELUDE + THREADS, cwd=tmp_path) == ["True True", "3 True"]


@pytest.mark.needs(package="optuna")
def test_from_optunas_threads_beside_tensorboards_writer(tmp_path):
    lines = run_python("-c", PRELUDE + SWEEP, cwd=tmp_path)
    assert lines == ["True", str([4.0] * 6), str([*range(6)])]


@pytest.mark.needs(package="mujoco")
def test_before_and_after_mujoco_has_rendered(tmp_path):
    variables = {"MUJOCO_GL": "egl", "PYOPENGL_PLATFORM": "egl"}
    lines = run_python("-c", PRELUDE + RENDERED, cwd=tmp_path, variables=variables)
    assert lines == ["True False True True True"]


@pytest.mark.needs(package="ipykernel")
def test_in_a_notebook(tmp_path):
    lines = run_python(ROOT / "tests/support/run_cell.py", PRELUDE + CELL, cwd=tmp_path)
    assert lines == ["logged 7", "True"]


@pytest.mark.needs(package="mo_gymnasium")
def test_using_real_environments_in_the_caller_is_no_setting(tmp_path):
    assert run_python("-c", PRELUDE + FAMILIES, cwd=tmp_path)[-1] == "False"
