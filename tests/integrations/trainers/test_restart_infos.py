"""The step that a restart cuts short has the keys of its episode's last info."""

import os
import signal

import numpy as np
import pytest

pytest.importorskip("stable_baselines3")

from stable_baselines3.common.vec_env import VecMonitor

import stepwell
from stepwell.sb3 import PPO, Sb3VecEnvWrapper, SubprocVecEnv
from tests.support.envs import counters, noop, when

RESTART = {"on_failure": "restart", "workers": 1}


def inform(env):
    return {"t": env.t, "where": f"room {env.t}"} | ({"is_success": True} if env.t == 5 else {})


def raise_error(env):
    raise OSError("the simulator is gone")


def die(env):
    os.kill(os.getpid(), signal.SIGKILL)


def failing(fault, at):
    return counters(2, 5, inform=inform, on_step=when(fault, t=at))


@pytest.mark.parametrize(("fault", "at"), [(raise_error, 1), (die, 3)])
@pytest.mark.parametrize(
    "build", [SubprocVecEnv, lambda *a, **k: Sb3VecEnvWrapper(stepwell.AsyncVectorEnv(*a, **k))]
)
def test_vec_monitor_logs_its_keywords(build, fault, at, tmp_path):
    envs = VecMonitor(build(failing(fault, at), **RESTART), str(tmp_path), ("where", "is_success"))
    envs.reset()
    _, _, dones, infos = [envs.step(noop(2)) for _ in range(at)][-1]
    envs.close()
    assert dones.all()
    for info in infos:
        assert (info["t"], info["TimeLimit.truncated"], "env_failure" in info) == (
            at - 1,
            True,
            True,
        )
    rows = (tmp_path / "monitor.csv").read_text().splitlines()[2:]
    assert [row.split(",")[3:] for row in rows] == [[f"room {at - 1}", ""]] * 2


def test_rollouts_in_workers_have_the_keys_too(tmp_path):
    envs = SubprocVecEnv(failing(raise_error, 3), max_restarts=None, restart_delay=0, **RESTART)
    settings = {"n_steps": 8, "batch_size": 16, "device": "cpu", "rollouts": "workers"}
    model = PPO("MlpPolicy", VecMonitor(envs, None, ("t",)), **settings)
    assert model.learn(32).rollout_route == "workers"
    envs.close()
    assert [episode["t"] for episode in model.ep_info_buffer] == [2] * 10


def test_a_vector_env_has_the_columns_when_every_environment_is_lost(mode):
    with stepwell.AsyncVectorEnv(failing(die, 3), autoreset_mode=mode, **RESTART) as envs:
        envs.reset()
        *_, truncated, infos = [envs.step(noop(2)) for _ in range(3)][-1]
    last = infos.get("final_info", infos)
    assert np.all(truncated & infos["_env_failure"] & last["_t"])
    assert (last["t"].tolist(), last["where"].tolist()) == ([2, 2], ["room 2"] * 2)


@pytest.mark.needs(package="pettingzoo")
def test_each_agent_has_its_keys(mode):
    from tests.support.relay import relays

    env_fns = relays(1, alike=True, on_step=when(raise_error, t=2))
    options = {"autoreset_mode": mode, "on_failure": "restart", "workers": 0}
    with stepwell.MultiAgentVectorEnv(env_fns, **options) as envs:
        envs.reset()
        infos = [envs.step(envs.action_space.sample())[4] for _ in range(2)][-1]
        assert infos.get("final_info", infos)["a"]["t"].tolist() == [1]
        rows = Sb3VecEnvWrapper(envs.agents_as_rows())
        rows.reset()
        info = [rows.step(noop(3))[3] for _ in range(2)][-1][0]
    assert (info["t"], info["is_success"], "env_failure" in info) == (1, None, True)
