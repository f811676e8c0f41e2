"""`stepwell.evaluate` with the wrappers and models of SB3, and against `evaluate_policy`."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import RecordEpisodeStatistics, TimeLimit, TransformReward

pytest.importorskip("stable_baselines3")

from stable_baselines3 import PPO
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from stepwell import Episode, evaluate

pytestmark = pytest.mark.needs(package="ale_py")


def invaders(frames=None):
    game = gym.make("ale_py:SpaceInvadersNoFrameskip-v4", max_episode_steps=frames)
    return AtariWrapper(Monitor(game))


class Sweeper:
    """Sweeps from side to side by the steps since a life began, so it needs `episode_start`."""

    def __init__(self, chunk=None):
        self.steps, self.chunk = np.zeros(2, int), chunk

    def __call__(self, obs, env_ids, episode_start):
        first = np.where(episode_start, 0, self.steps[env_ids])
        self.steps[env_ids] = first + (self.chunk or 1)
        return 4 + (first[:, None] + np.arange(self.chunk) if self.chunk else first) // 23 % 2

    def predict(self, obs, state, episode_start, deterministic):
        return self(obs, np.array([0]), episode_start), None


def by_sb3(make_env, model, seeds):
    games = []
    for seed in seeds:
        envs = DummyVecEnv([make_env])
        envs.seed(seed)
        (score,), (length,) = evaluate_policy(model, envs, 1, return_episode_rewards=True)
        games.append((score, length))
        envs.close()
    return games


def games_of(result):
    return list(zip(result.returns.tolist(), result.lengths.tolist(), strict=True))


@pytest.fixture(scope="module")
def true_games():
    return by_sb3(invaders, Sweeper(), range(3))


@pytest.mark.parametrize(
    "way",
    [{"workers": 0}, {"policy_in": "workers", "workers": 1}, {"chunked": True, "workers": 1}],
    ids=["steps", "in workers", "chunks"],
)
def test_space_invaders_scores_whole_games(way, true_games):
    policy = Sweeper(7 if "chunked" in way else None)
    result = evaluate(policy, invaders, map(Episode, range(3)), num_envs=2, **way)
    assert games_of(result) == true_games
    assert min(result.returns) > 50
    assert [sorted(info) for info in result.final_infos] == [
        ["episode_frame_number", "frame_number", "lives"]
    ] * 3


def test_a_game_that_is_cut_short_is_not_taken_up_by_the_next_episode():
    def make_env():
        return TimeLimit(invaders(), 60)

    games = games_of(evaluate(Sweeper(), make_env, [Episode(1)] * 2, num_envs=1, workers=0))
    assert games[0] == games[1]


def test_a_game_may_end_while_the_wrappers_reset_after_a_life():
    bare = invaders()
    bare.reset(seed=0)
    policy, ended, start = Sweeper(), False, True
    while not ended:
        *_, ended, _, _ = bare.step(policy(None, [0], [start])[0])
        start = False
    frames = len(bare.get_wrapper_attr("rewards")) + 2
    make_env = partial(invaders, frames)
    result = evaluate(Sweeper(), make_env, [Episode(0)] * 2, num_envs=1, workers=0)
    assert result.lengths.tolist() == [frames] * 2


class EndsEarly(gym.Wrapper):
    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated or abs(obs[2]) > 0.1, truncated, info


@pytest.mark.parametrize("monitor", [Monitor, RecordEpisodeStatistics])
def test_rewards_are_the_monitors_and_an_end_that_a_wrapper_adds_is_an_end(monitor):
    def run(wrap):
        def make_env():
            return EndsEarly(wrap(gym.make("CartPole-v1")))

        return evaluate(lambda obs, ids, starts: ids * 0, make_env, 5, discount=0.9, workers=0)

    bare, scaled = run(lambda env: env), run(lambda env: TransformReward(monitor(env), np.negative))
    assert games_of(scaled) == games_of(bare)
    assert scaled.discounted_returns.tolist() == bare.discounted_returns.tolist()


def test_a_model_is_known_by_its_weights_when_results_are_resumed(tmp_path):
    def resumed(model):
        def policy(obs, env_ids, episode_start):
            return model.predict(obs)[0]

        make_env = partial(gym.make, "CartPole-v1")
        return evaluate(policy, make_env, 2, results=tmp_path / "out", workers=0).resumed

    model = PPO("MlpPolicy", "CartPole-v1", n_steps=64, n_epochs=1)
    model.save(tmp_path / "model")
    assert resumed(model) == 0
    assert resumed(PPO.load(tmp_path / "model", gym.make("CartPole-v1"))) == 2
    with pytest.raises(ValueError, match="not known to be these"):
        resumed(model.learn(64))
