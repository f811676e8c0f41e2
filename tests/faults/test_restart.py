"""What a trainer sees of a failure that the pool survives."""

import os
import signal

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from stepwell import Pool
from tests.support.envs import Counter, T, break_down, counters, log_to, noop, when
from tests.support.faults import kill, once, pid

pytestmark = pytest.mark.timeout(30)

OPTIONS = {"workers": 2, "on_failure": "restart", "restart_delay": 0}
VECTORS = {"reward_space": spaces.Box(-9, 9, (2,), np.int32), "pay": lambda env: [1, -env.t]}


def rows_of(env_id, batches):
    """For each batch: the time shown, valid, terminated, truncated, and whether it says why."""
    return [
        (
            batch.obs[env_id, T],
            *[int(flags[env_id]) for flags in (batch.valid, batch.terminated, batch.truncated)],
            int("env_failure" in batch.info_list[env_id]),
        )
        for batch in batches
    ]


AFTER_A_FAILURE_AT_2 = {
    AutoresetMode.NEXT_STEP: [(1, 1, 0, 0, 0), (1, 0, 0, 1, 1), (0, 0, 0, 0, 0), (1, 1, 0, 0, 0)],
    AutoresetMode.SAME_STEP: [(1, 1, 0, 0, 0), (0, 0, 0, 1, 1), (1, 1, 0, 0, 0), (2, 1, 0, 0, 0)],
    AutoresetMode.DISABLED: [(1, 1, 0, 0, 0), (1, 0, 0, 1, 1), (1, 1, 0, 0, 0), (2, 1, 0, 0, 0)],
}


@pytest.mark.parametrize("vector_rewards", [False, True])
@pytest.mark.parametrize(("hook", "lost"), [(break_down, [3]), (kill, [2, 3])])
def test_a_lost_episode_ends_in_one_truncated_row(hook, lost, mode, vector_rewards, tmp_path):
    on_step = when(once(tmp_path / "done", hook), index=3, t=2)
    env_fns = counters(length=9, on_step=on_step, **VECTORS if vector_rewards else {})
    with Pool(env_fns, autoreset_mode=mode, vector_rewards=vector_rewards, **OPTIONS) as pool:
        pool.reset()
        batches = [pool.step(noop()), failed := pool.step(noop())]
        if mode is AutoresetMode.DISABLED:
            pool.reset(lost)
        batches += [pool.step(noop()), pool.step(noop())]

    for env_id in range(4):
        untouched = [(t, 1, 0, 0, 0) for t in (1, 2, 3, 4)]
        assert rows_of(env_id, batches) == (
            AFTER_A_FAILURE_AT_2[mode] if env_id in lost else untouched
        )
    assert failed.rewards.shape == ((4, 2) if vector_rewards else (4,))
    assert not failed.rewards[lost].any()
    assert np.flatnonzero(failed.infos["_env_failure"]).tolist() == lost
    if mode is AutoresetMode.SAME_STEP:
        # Environment 2 had already written its second row when its block-mate took it down.
        assert [failed.infos["final_obs"][env_id][T] for env_id in lost] == [1] * len(lost)


def test_idle_block_mates_report_on_their_next_step(tmp_path):
    with Pool(counters(length=9, on_step=when(once(tmp_path / "a", kill), t=2)), **OPTIONS) as pool:
        pool.reset()
        pool.step(noop())
        assert pool.step(noop(1), [2]).truncated.tolist() == [True]
        batch = pool.step(noop(1), [3])
        assert rows_of(0, [batch]) == [(1, 0, 0, 1, 1)]
        assert "SIGKILL" in batch.info_list[0]["env_failure"]


def test_a_death_between_episodes_adds_no_second_ending():
    with Pool(counters(length=1), **OPTIONS) as pool:
        pool.reset()
        assert pool.step(noop()).terminated.all()
        os.kill(pool.call("run", (pid,))[3], signal.SIGKILL)
        assert rows_of(3, [pool.step(noop()), pool.step(noop())]) == [
            (0, 0, 0, 0, 1),
            (1, 1, 1, 0, 0),
        ]


def test_a_failed_automatic_reset_keeps_the_real_ending(transport, tmp_path):
    on_reset = when(once(tmp_path / "done", break_down), index=1, episode=1)
    options = {"on_failure": "restart", "autoreset_mode": "SameStep", **transport}
    with Pool(counters(length=1, on_reset=on_reset), **options) as pool:
        pool.reset()
        batches = [pool.step(noop()), pool.step(noop())]
    assert rows_of(1, batches) == [(0, 1, 1, 0, 1), (0, 1, 1, 0, 0)]


@pytest.mark.parametrize("hook", [break_down, kill])
def test_a_rebuilt_environment_has_its_settings_and_a_new_seed(hook, tmp_path):
    class Tunable(Counter):
        def tune(self, name, value):
            setattr(self, name, value)

    env_fns = [lambda: Tunable(on_step=once(tmp_path / "done", hook))]
    with Pool(env_fns, reset_options={"level": 1}, **OPTIONS) as pool:
        pool.reset(seed=5)
        pool.set_attr("goal", 7)
        for value in range(300):
            pool.broadcast("tune", ("gravity", value))
        pool.broadcast("tune", ("wind", 2))
        pool.call("tune", ("passing", 1))
        pool.step(noop(1))
        pool.step(noop(1))
        (state,) = pool.call("run", (lambda env: {**vars(env), "on_step": None},))
    assert (state["goal"], state["gravity"], state["wind"]) == (7, 299, 2)
    assert state["passing"] == 1
    assert state["options"] == [{"level": 1}]
    assert state["seeds"][0] not in (5, None)


def test_finishing_an_episode_forgives_earlier_failures(transport):
    env_fns = counters(1, length=1, on_step=when(break_down, episode=1))
    with Pool(env_fns, on_failure="restart", max_restarts=1, **transport) as pool:
        pool.reset()
        for _ in range(20):
            pool.step(noop(1))
        assert pool.statistics().restarts == (5,)


def test_recycling_replaces_a_process_that_an_environment_has_to_itself(mode):
    episodes_here = []

    def abort_in_the_third(env):
        episodes_here.append(env.episode)
        if len(episodes_here) == 3:
            os.abort()

    env_fns, lengths = counters(2, on_reset=abort_in_the_third), []
    with Pool(env_fns, workers=2, recycle_after=1, autoreset_mode=mode) as pool:
        pool.reset()
        while len(lengths) < 20:
            batch = pool.step(noop(2))
            assert not batch.truncated.any()
            for row in np.flatnonzero(batch.terminated):
                lengths.append(batch.info_list[row].get("final_obs", batch.obs[row])[T])
                if mode is AutoresetMode.DISABLED:
                    pool.reset([row])
    assert lengths == [3] * 20


@pytest.mark.parametrize("prefetch", [0, 1])
def test_recycling_closes_each_instance_after_its_episodes(transport, prefetch, tmp_path):
    on_close = log_to(tmp_path / "log", lambda env: (env.episode + 1, env.goal))
    options = {"recycle_after": 2, "autoreset_mode": "SameStep", "prefetch": prefetch}
    with Pool(counters(4, length=1, on_close=on_close), **options, **transport) as pool:
        pool.set_attr("goal", 7)
        pool.reset(seed=0)
        for _ in range(7 - prefetch):
            assert pool.step(noop()).terminated.all()
    assert (tmp_path / "log").read_text().splitlines() == ["(2, 7)"] * 16


@pytest.mark.parametrize("workers", [0, 1, 2])
def test_recycling_keeps_the_random_numbers(workers):
    def run(**options):
        env_fns = counters(2, length=1, pay=lambda env: env.np_random.random())
        with Pool(env_fns, workers=workers, **options) as pool:
            pool.reset(seed=3)
            return [pool.step(noop(2)).rewards.tolist() for _ in range(8)]

    assert run(recycle_after=1) == run()


@pytest.mark.parametrize("prefetch", [0, 1])
def test_a_setting_that_needs_a_first_reset_reaches_new_instances(prefetch, tmp_path):
    def aim(env):
        env.goal = 7 + env.seeds.index(env.seeds[0])

    env_fns = counters(1, on_step=once(tmp_path / "done", break_down))
    with Pool(env_fns, prefetch=prefetch, **OPTIONS) as pool:
        pool.reset()
        pool.broadcast("run", (aim,))
        for _ in range(9):
            pool.step(noop(1))
        assert (pool.get_attr("goal"), pool.statistics().restarts) == ((7,), (1,))


@pytest.mark.parametrize("hook", [break_down, kill])
def test_a_seed_that_always_fails_is_given_up(hook):
    with Pool(
        counters(1, on_reset=lambda env: env.seeds[-1] == 5 and hook(env)), **OPTIONS
    ) as pool:
        assert "env_failure" in pool.reset(seed=5).infos


def test_an_instance_may_lose_its_process_before_the_first_reset():
    with Pool(counters(1), prefetch=1, **OPTIONS) as pool:
        os.kill(pool.map(pid)[0], signal.SIGKILL)
        pool.set_attr("goal", 3)
        pool.reset()
        assert pool.get_attr("goal") == (3,)
