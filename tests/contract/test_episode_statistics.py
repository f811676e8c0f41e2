"""`record_episodes`."""

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from stepwell import AsyncVectorEnv, Pool
from tests.support.envs import break_down, counters, noop, staggered, when
from tests.support.faults import kill, once


def play(pool, steps, env_ids=None):
    """The summaries of each environment's episodes."""
    summaries = {env_id: [] for env_id in range(pool.num_envs)}
    for _ in range(steps):
        batch = pool.step(noop(len(env_ids or pool.env_ids)), env_ids)
        assert ["episode" in info for info in batch.info_list] == batch.ended.tolist()
        for row in np.flatnonzero(batch.ended):
            summaries[batch.env_ids[row]].append(batch.info_list[row]["episode"])
        if pool.autoreset_mode is AutoresetMode.DISABLED and batch.ended.any():
            pool.reset(batch.env_ids[batch.ended])
    return summaries


@pytest.mark.parametrize("env_ids", [None, [3, 0, 2]])
def test_every_episode_has_its_own_totals(mode, env_ids, transport):
    options = {"record_episodes": True, "discount": 0.5, "autoreset_mode": mode}
    with Pool(staggered(), **options, **transport) as pool:
        pool.reset()
        summaries = play(pool, 30, env_ids)
    for env_id in env_ids or range(4):
        length = 2 + env_id
        assert len(summaries[env_id]) >= 5
        for summary in summaries[env_id]:
            assert 0 <= summary.pop("t") < 60
            assert summary == {"r": length, "dr": 2 - 0.5 ** (length - 1), "l": length}


def test_vector_rewards_get_a_total_for_each_objective(mode, transport):
    vectors = {"reward_space": spaces.Box(-9, 9, (2,), np.int8), "pay": lambda env: [100, -env.t]}
    options = {"record_episodes": True, "discount": 0.5, "vector_rewards": True}
    with Pool(counters(**vectors), autoreset_mode=mode, **options, **transport) as pool:
        pool.reset()
        first, second = play(pool, 7)[3]
    assert first["r"].tolist() == second["r"].tolist() == [300, -6]
    assert first["dr"].tolist() == second["dr"].tolist() == [175, -2.75]


@pytest.mark.parametrize("env_ids", [None, [1]])
def test_a_reset_starts_the_totals_again(mode, env_ids, transport):
    env_fns = counters(length=5)
    with Pool(env_fns, record_episodes=True, autoreset_mode=mode, **transport) as pool:
        pool.reset()
        play(pool, 2)
        pool.reset(env_ids)
        for (summary,) in play(pool, 5).values():
            assert (summary["r"], summary["dr"], summary["l"]) == (5, 5, 5)


def test_stepping_past_the_end_reports_no_second_episode(transport):
    options = {"record_episodes": True, "autoreset_mode": "Disabled", **transport}
    with Pool(counters(length=2), **options) as pool:
        pool.reset()
        assert ["episode" in pool.step(noop()).infos for _ in range(4)] == [0, 1, 0, 0]


@pytest.mark.parametrize("hook", [break_down, kill])
def test_a_restart_reports_the_steps_made_and_starts_afresh(hook, mode, tmp_path):
    env_fns = counters(length=4, on_step=when(once(tmp_path / "done", hook), index=3, t=3))
    options = {"on_failure": "restart", "record_episodes": True, "autoreset_mode": mode}
    with Pool(env_fns, workers=2, **options) as pool:
        pool.reset()
        summaries = play(pool, 9)
    totals = {key: [(each["r"], each["l"]) for each in own] for key, own in summaries.items()}
    assert totals[3] == [(2, 2), (4, 4)]
    assert totals[2][0] == ((2, 2) if hook is kill else (4, 4))


def test_gymnasium_finds_them_in_masked_columns(mode):
    with AsyncVectorEnv(staggered(), record_episodes=True, autoreset_mode=mode, workers=0) as envs:
        envs.reset()
        envs.step(noop())
        infos = envs.step(noop())[4]
    assert infos["_episode"].tolist() == [True, False, False, False]
    assert infos["episode"]["r"].tolist() == infos["episode"]["l"].tolist() == [2, 0, 0, 0]
