"""`Sb3VecEnvWrapper` over mjlab's real cartpole, on the CPU."""

import numpy as np
import pytest

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.timeout(600), pytest.mark.may_hold]


@pytest.fixture
def new_simulator(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    pytest.importorskip("mjlab.tasks")
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.tasks.registry import load_env_cfg

    def build(seconds):
        cfg = load_env_cfg("Mjlab-Cartpole-Balance")
        cfg.scene.num_envs, cfg.episode_length_s = 4, seconds
        cfg.observations["actor"].enable_corruption = False
        return ManagerBasedRlEnv(cfg, device="cpu")

    return build


def test_the_terminal_observation_is_what_a_longer_episode_shows(new_simulator):
    from stepwell.sb3 import Sb3VecEnvWrapper

    def run(seconds, steps):
        with Sb3VecEnvWrapper(new_simulator(seconds), False, obs_group="actor") as envs:
            envs.seed(0)
            envs.reset()
            steps = steps or envs.unwrapped.max_episode_length
            return [envs.step(np.full((4, 1), 0.5)) for _ in range(steps)]

    short = run(0.5, None)
    obs, _, dones, infos = short[-1]
    going_on = run(50, len(short))[-1][0]
    assert dones.all()
    assert np.array_equal([info["terminal_observation"] for info in infos], going_on)
    assert not np.array_equal(obs, going_on)
    assert infos[0]["TimeLimit.truncated"]
    assert infos[0]["episode"]["r"] == pytest.approx(sum(step[1][0] for step in short))
    assert "Episode_Termination/time_out" in infos[0]["episode"]


def test_ppo_trains_on_it(new_simulator):
    from stable_baselines3 import PPO

    from stepwell.sb3 import Sb3VecEnvWrapper

    with Sb3VecEnvWrapper(new_simulator(0.5), obs_group="actor") as envs:
        model = PPO("MlpPolicy", envs, n_steps=32, device="cpu").learn(128)
        lengths = {episode["l"] for episode in model.ep_info_buffer}
        assert lengths == {envs.unwrapped.max_episode_length}
