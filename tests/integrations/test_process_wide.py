"""Simulators of which a process can hold only one get a process each, with the real libraries."""

import os
from functools import partial

import numpy as np
import pytest

from stepwell import PackingWarning, Pool
from tests.support import simulators
from tests.support.transports import TRANSPORTS

BACKEND = {"backend": TRANSPORTS[-1].get("backend", "local")}
HEIGHTS = 8.0, 7.0, 6.0, 5.0


@pytest.fixture(autouse=True)
def _two_cores_and_egl(monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "2")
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
    ("kind", "processes"),
    [(simulators.Ball, 4), (simulators.BallWithClient, 2), (simulators.BallWithId, 2)],
)
def test_pybullet_gives_the_right_physics(kind, processes, caplog):
    heights, used = run(balls(kind))
    fallen = 9.8 / 2 * (20 / 240) ** 2
    assert heights[:, 0] == pytest.approx(np.array(HEIGHTS) - fallen, abs=0.005)
    assert used == processes
    assert ["PyBullet's default client" in line for line in caplog.messages] == [True] * (used == 4)


@pytest.mark.needs(package="pybullet")
@pytest.mark.parametrize(("kind", "workers"), [(simulators.Ball, 2), (simulators.LateBall, "auto")])
def test_pybullet_warns_where_it_stays_packed(kind, workers):
    with pytest.warns(PackingWarning, match=r"PyBullet.*workers=len\(env_fns\)") as caught:
        run(balls(kind), workers=workers)
    assert len(caught) == 1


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
