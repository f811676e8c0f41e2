"""Simulators of which a process can hold only one get a process each, with the real libraries."""

import importlib
import os
from functools import partial

import numpy as np
import pytest

from stepwell import Pool
from stepwell._util.digests import Digester
from tests.support import simulators
from tests.support.envs import counters
from tests.support.transports import TRANSPORTS

BACKEND = {"backend": TRANSPORTS[-1].get("backend", "local")}
HEIGHTS = 8.0, 7.0, 6.0, 5.0


@pytest.fixture(autouse=True)
def _two_cores_and_egl(monkeypatch):
    monkeypatch.setenv("PYTHON_CPU_COUNT", "2")
    monkeypatch.setenv("MUJOCO_GL", "egl")
    monkeypatch.setenv("PYOPENGL_PLATFORM", "egl")


def run(env_fns, steps=20, **options):
    """Return the last observations, and the number of processes."""
    with Pool(env_fns, **options) as pool:
        pool.reset(seed=0)
        pool.action_space.seed(0)
        for _ in range(steps):
            obs = pool.step(pool.action_space.sample()).obs
        return obs, len(set(pool.map(lambda env: os.getpid())))


def balls(kind):
    return [partial(kind, height) for height in HEIGHTS]


@pytest.mark.needs(package="pybullet")
@pytest.mark.parametrize(
    "kind", [simulators.Ball, simulators.BallWithClient, simulators.BallWithId, simulators.LateBall]
)
def test_pybullet_gives_the_right_physics(kind, caplog):
    heights, used = run(balls(kind))
    fallen = 9.8 / 2 * (20 / 240) ** 2
    assert heights[:, 0] == pytest.approx(np.array(HEIGHTS) - fallen, abs=0.005)
    assert used == 4
    assert ["PyBullet" in line for line in caplog.messages] == [True]


@pytest.mark.needs(package="pybullet")
def test_pybullet_gets_a_process_each_with_threads_too():
    assert run(balls(simulators.Ball), threads=True)[1] == 4


@pytest.mark.needs(package="pybullet")
def test_others_stay_packed_where_the_caller_has_imported_pybullet():
    importlib.import_module("pybullet")
    assert run(counters())[1] == 2


@pytest.mark.needs(package="mujoco")
@pytest.mark.parametrize(
    ("ids", "processes"), [(["HalfCheetah-v5", "Walker2d-v5"] * 2, 4), (["Walker2d-v5"] * 4, 2)]
)
def test_mujoco_renders_the_right_pixels(ids, processes):
    env_fns = [partial(simulators.pixels, env_id) for env_id in ids]
    images, used = run(env_fns, steps=2)
    assert used == processes
    assert (images == run(env_fns, steps=2, workers=4)[0]).all()


@pytest.mark.needs(package="mujoco")
def test_mujoco_renders_the_right_pixels_after_a_block_mate_has_been_closed():
    with Pool([partial(simulators.pixels, "Walker2d-v5")] * 2, workers=1) as pool:
        before = pool.reset(seed=0).obs[0]
        pool.rebuild([1])
        assert (pool.reset([0], seed=0).obs[0] == before).all()
        pool.reset([1])
        assert (pool.reset([0], seed=0).obs[0] == before).all()


@pytest.mark.needs(package="stable_retro")
def test_stable_retro_gets_a_process_each():
    frames, used = run([simulators.airstriker] * 3, steps=2)
    assert (used, frames.any()) == (3, True)


TEXTURED = """
<mujoco>
  <asset><texture name="a" type="2d" builtin="checker" width="1024" height="1024"/></asset>
  <worldbody><geom type="plane" size="1 1 1"/><body><freejoint/><geom size="1"/></body></worldbody>
</mujoco>
"""


@pytest.mark.needs(package="mujoco")
@pytest.mark.parametrize(
    "change",
    [
        "mujoco.mj_step(model, data)",
        "data.time = 1",
        "data.qvel[0] = 1",
        "data.contact.dist[0] = 1",
        "model.body_mass[1] = 1",
        "model.tex_data[-1] ^= 1",
        "model.opt.gravity[2] = 1",
        "model.opt.timestep = 1",
        "model.vis.map.zfar = 1",
    ],
)
def test_the_check_sees_a_change_to_a_mujoco_scene_without_copying_it(change, monkeypatch):
    import mujoco

    data = mujoco.MjData(model := mujoco.MjModel.from_xml_string(TEXTURED))
    mujoco.mj_forward(model, data)
    for kind in mujoco.MjModel, mujoco.MjData:
        monkeypatch.setattr(kind, "__getstate__", lambda _: pytest.fail("it was pickled"))
    before = Digester(["__main__"])(data)
    assert Digester(["__main__"])(data) == before
    exec(change, {"mujoco": mujoco, "model": model, "data": data})
    assert Digester(["__main__"])(data) != before
