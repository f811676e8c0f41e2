"""`stepwell.evaluate`."""

import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from stepwell import evaluate
from tests.support.envs import Counter, T, break_down, log_to, noop, when
from tests.support.faults import kill, once

CARTPOLE = partial(gym.make, "CartPole-v1")


def lean(obs, env_ids, episode_start):
    return (obs[:, 2] > 0).astype(int)


def idle(obs, env_ids, episode_start):
    return noop(len(env_ids))


@pytest.mark.parametrize("num_envs", [1, 3, 20])
def test_each_episode_is_the_plain_one_of_its_seed(num_envs, transport):
    result = evaluate(lean, CARTPOLE, 7, num_envs=num_envs, seed=5, **transport)
    seeds = [np.random.SeedSequence(5, spawn_key=(k,)).generate_state(1)[0] for k in range(7)]
    env, expected = CARTPOLE(), []
    for seed in seeds:
        (obs, _), length, done = env.reset(seed=int(seed)), 0, False
        while not done:
            obs, _, done, _, _ = env.step(int(obs[2] > 0))
            length += 1
        expected.append(length)
    assert result.returns.tolist() == result.lengths.tolist() == expected
    assert result.seeds.tolist() == seeds


def test_long_episodes_count_in_full_and_finished_environments_rest(transport, tmp_path):
    seeds = evaluate(idle, Counter, 4, workers=0).seeds.tolist()
    length_of = dict(zip(seeds, [2, 3, 5, 50], strict=True))
    make_env = partial(
        Counter,
        on_reset=lambda env: setattr(env, "length", length_of[env.seeds[-1]]),
        on_step=log_to(tmp_path / "steps", lambda env: env.t),
    )
    result = evaluate(idle, make_env, 4, num_envs=4, **transport)
    assert result.lengths.tolist() == [2, 3, 5, 50]
    assert len((tmp_path / "steps").read_text().split()) == 60


def test_a_recurrent_policy_can_keep_its_state():
    memory = np.full(3, -1)

    def recurrent(obs, env_ids, episode_start):
        memory[env_ids] = np.where(episode_start, 0, memory[env_ids] + 1)
        assert memory[env_ids].tolist() == obs[:, T].tolist()
        return noop(len(env_ids))

    draw = {"on_reset": lambda env: setattr(env, "length", env.np_random.integers(1, 9))}
    result = evaluate(recurrent, partial(Counter, **draw), 12, num_envs=3, workers=0)
    assert len(set(result.lengths)) > 3


def test_vector_returns_have_a_column_for_each_objective():
    make_env = partial(Counter, reward_space=spaces.Box(0, 9, (2,)), pay=lambda env: [1, env.t])
    result = evaluate(idle, make_env, 2, vector_rewards=True, discount=0.5, workers=0)
    assert result.returns.tolist() == [[3, 6]] * 2
    assert result.discounted_returns.tolist() == [[1.75, 2.75]] * 2


@pytest.mark.parametrize("hook", [break_down, kill])
def test_an_episode_that_a_failure_cuts_short_is_run_again(hook, tmp_path):
    make_env = partial(Counter, pay=lambda env: env.np_random.random())
    faulty = partial(make_env, on_step=when(once(tmp_path / "done", hook), episode=1, t=2))
    options = {"on_failure": "restart", "workers": 2}
    result = evaluate(idle, faulty, 9, num_envs=4, **options)
    assert (tmp_path / "done").exists()
    assert result.returns.tolist() == evaluate(idle, make_env, 9, workers=0).returns.tolist()


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_on_a_terminal_only(terminal, capsys, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    evaluate(idle, Counter, 3, workers=0)
    assert ("3/3" in capsys.readouterr().err) == terminal


@pytest.mark.parametrize("bad", [{"episodes": 0}, {"num_envs": 0}, {"seed": -1}, {"prefetch": 1}])
def test_bad_arguments_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        evaluate(idle, Counter, **{"episodes": 1, **bad})
