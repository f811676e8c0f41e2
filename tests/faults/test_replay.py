"""With `on_failure="replay"`, a run is bit for bit that of an unbroken one."""

import ctypes
import gc
import os
import signal
import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from hypothesis import given, settings
from hypothesis import strategies as st

from stepwell import Pool
from stepwell._pool.recovery import journal
from tests.support.compare import assert_identical
from tests.support.envs import Counter, SimulatorError, break_down, counters, noop, when
from tests.support.faults import FAULTS, deadlines_for, kill, once, pid
from tests.support.runs import SENSITIVE, play, results
from tests.support.skipping import needing
from tests.support.stateful import Curriculum

pytestmark = pytest.mark.timeout(60)

REPLAYING = {"on_failure": "replay", "workers": 2, "restart_delay": 0}
SEEDINGS = {"index": {}, "episode": {"seeding": "episode"}, "prefetch": {"prefetch": 1}}


def kill_process_of(env_id, pool):
    os.kill(pool.map(pid, env_ids=[env_id])[0], signal.SIGKILL)


@pytest.mark.parametrize("seeding", SEEDINGS)
@pytest.mark.parametrize("stage", ["on_step", "on_reset"])
@pytest.mark.parametrize("name", ["exception", "kill"])
def test_a_failure_leaves_no_trace(name, stage, seeding, mode, tmp_path):
    hook = when(once(tmp_path / "done", FAULTS[name].hook), index=3, episode=1)
    hook = when(hook, t=2) if stage == "on_step" else hook
    options = {"autoreset_mode": mode, "record_episodes": True, **SEEDINGS[seeding]}
    with (
        Pool(counters(4, 4, **SENSITIVE, **{stage: hook}), **REPLAYING, **options) as broken,
        Pool(counters(4, 4, **SENSITIVE), workers=0, **options) as whole,
    ):
        assert_identical(play(broken, 25, seed=3), play(whole, 25, seed=3))
        seen = broken.statistics()
    assert (seen.replays[3], sum(seen.restarts)) == (1, 0)


def test_a_hang_leaves_no_trace(tmp_path):
    fault = FAULTS["hang-in-c"]
    env_fns = counters(on_step=when(once(tmp_path / "done", fault.hook), t=2), **SENSITIVE)
    with (
        Pool(env_fns, **REPLAYING, **deadlines_for(fault)) as broken,
        Pool(counters(**SENSITIVE), workers=0) as whole,
    ):
        assert_identical(play(broken, 5, seed=0), play(whole, 5, seed=0))
        assert broken.statistics().timeouts == 1


ids = st.lists(st.integers(0, 3), min_size=1, unique=True)
values = st.integers(0, 3)
levels = st.none() | st.fixed_dictionaries({"level": values})
calls = st.one_of(
    st.builds(lambda a: lambda pool: results(pool.step(np.full(4, a))), values),
    st.builds(lambda i, a: lambda pool: results(pool.step([a] * len(i), i)), ids, values),
    st.builds(
        lambda i, seed, options: lambda pool: results(pool.reset(i, seed=seed, options=options)),
        *(ids, st.none() | values, levels),
    ),
    st.builds(lambda i, goal: lambda pool: pool.set_attr("goal", goal, env_ids=i), ids, values),
    st.builds(lambda i, new: lambda pool: pool.set_reset_options(new, env_ids=i), ids, levels),
)


@settings(max_examples=8)
@given(
    script=st.lists(st.tuples(calls, st.integers(0, 15)), min_size=15, max_size=30),
    mode=st.sampled_from(AutoresetMode),
    seeding=st.sampled_from(["index", "episode"]),
)
def test_kills_between_any_calls_leave_no_trace(script, mode, seeding):
    env_fns, options = counters(4, 5, **SENSITIVE), {"autoreset_mode": mode, "seeding": seeding}
    with (
        Pool(env_fns, **REPLAYING, **options) as broken,
        Pool(env_fns, workers=0, **options) as whole,
    ):
        assert_identical(results(broken.reset(seed=0)), results(whole.reset(seed=0)))
        for call, victim in script:
            if victim < 3:
                kill_process_of(victim, broken)
            assert_identical(call(broken), call(whole))
        assert_identical(results(broken.step(noop())), results(whole.step(noop())))


REAL = {
    "HalfCheetah-v5": ("mujoco", {}),
    "minigrid:MiniGrid-DoorKey-5x5-v0": ("minigrid", {}),
    "ale_py:ALE/Pong-v5": ("ale_py", {"seeding": "episode"}),
    "mo_gymnasium:fishwood-v0": ("mo_gymnasium", {"vector_rewards": True}),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("env_id", [needing(it[0], name) for name, it in REAL.items()])
def test_real_environments(env_id):
    _, options = REAL[env_id]
    env_fns = [partial(gym.make, env_id, max_episode_steps=12, disable_env_checker=True)] * 2
    with (
        Pool(env_fns, **REPLAYING, **options) as broken,
        Pool(env_fns, workers=0, **options) as whole,
    ):
        for seed in (1, None):
            assert_identical(play(broken, 17, seed), play(whole, 17, seed))
            kill_process_of(1, broken)
        assert broken.statistics().replays == (0, 1)


@pytest.mark.needs(package="pettingzoo")
def test_multi_agent_environments(mode):
    from tests.support.relay import relays

    options = {"autoreset_mode": mode, "record_episodes": True}
    with (
        Pool(relays(), **REPLAYING, **options) as broken,
        Pool(relays(), workers=0, **options) as whole,
    ):
        for seed in (1, None, None, None):
            assert_identical(play(broken, 5, seed), play(whole, 5, seed))
            kill_process_of(2, broken)


@pytest.mark.parametrize("victim", ["worker", "instance"])
def test_a_kill_with_prefetch_before_a_call(victim):
    env_fns = counters(**SENSITIVE)
    with (
        Pool(env_fns, prefetch=2, **REPLAYING) as broken,
        Pool(env_fns, workers=0, prefetch=2) as whole,
    ):
        for seed in (1, None, None):
            assert_identical(play(broken, 6, seed), play(whole, 6, seed))
            ask = pid if victim == "instance" else lambda env: os.getppid()
            os.kill(broken.map(ask)[3], signal.SIGKILL)
            assert broken.get_attr("t") == whole.get_attr("t")


def test_rewards_that_differ_are_a_divergence_though_observations_match(caplog):
    def make_env():
        return Curriculum(Counter(**SENSITIVE), raise_every=1)

    with Pool([make_env, partial(Counter, **SENSITIVE)], **REPLAYING | {"workers": 1}) as pool:
        play(pool, 6, seed=0)
        kill_process_of(0, pool)
        batch = pool.step(noop(2))
        assert (batch.truncated.tolist(), batch.valid.tolist()) == ([True, False], [False, True])
        assert "could not be replayed" in batch.info_list[0]["env_failure"]
        assert (pool.statistics().restarts, pool.statistics().replays) == ((1, 0), (0, 1))
    assert "other observations, rewards or flags" in caplog.text


@pytest.mark.parametrize("hook", [break_down, kill])
def test_a_failure_that_comes_again_restarts_its_environment_alone(hook):
    with Pool(
        counters(length=9, on_step=when(hook, index=3, t=2), **SENSITIVE), **REPLAYING
    ) as pool:
        pool.reset()
        pool.step(noop())
        batch = pool.step(noop())
        assert batch.truncated.tolist() == (~batch.valid).tolist() == [False, False, False, True]
        assert pool.statistics().restarts == (0, 0, 0, 1)


def test_a_failure_that_always_comes_is_raised_in_the_end():
    with (
        Pool(counters(on_step=break_down, **SENSITIVE), **REPLAYING) as pool,
        pytest.raises(SimulatorError),
    ):
        play(pool, 9, seed=0)


def test_failures_that_replay_hides_do_not_add_up(tmp_path):
    def crash_once_on_every_step(env):
        once(tmp_path / str(env.t), kill)(env)

    with Pool(counters(1, 99, on_step=crash_once_on_every_step), **REPLAYING) as pool:
        pool.reset()
        assert all(pool.step(noop(1)).valid for _ in range(8))


def test_the_journal_keeps_what_a_paused_environment_needs_and_little_else():
    env_fns = [partial(Counter, 0, 99, **SENSITIVE), partial(Counter, 1, 3, **SENSITIVE)]
    with Pool(env_fns, **REPLAYING | {"workers": 1}) as pool:
        play(pool, 5, seed=0)
        gc.collect()
        before = sys.getallocatedblocks()
        for _ in range(5000):
            pool.step([1], [1])
        gc.collect()
        assert sys.getallocatedblocks() - before < 5000  # Keeping a step takes two or more.
        kill_process_of(0, pool)
        pool.step(noop(2))
        assert pool.statistics().replays == (1, 1)


def test_an_episode_past_the_limit_is_restarted_and_the_user_is_told(monkeypatch, caplog):
    monkeypatch.setattr(journal, "MAX_STEPS", 100)
    with Pool(counters(1, 10**6), **REPLAYING) as pool:
        play(pool, 1200, seed=0)
        assert caplog.text.count("outgrown the journal's limit of 100 steps") == 1
        kill_process_of(0, pool)
        assert "outgrown" in pool.step(noop(1)).info_list[0]["env_failure"]


@pytest.mark.parametrize("form", [np.array, list])
def test_an_environment_may_change_its_action(form, transport, tmp_path):
    def double(env):
        env.actions[-1] *= 2
        when(once(tmp_path / "done", break_down), t=3)(env)

    config = {"action_space": gym.spaces.Box(0, 9, (1,)), "pay": lambda env: env.actions[-1]}
    with Pool(counters(1, 9, on_step=double, **config), on_failure="replay", **transport) as pool:
        pool.reset()
        assert [pool.step(form([np.ones(1)])).rewards[0] for _ in range(4)] == [2] * 4


def test_a_failed_seeded_reset_is_checked_against_the_episode_before(tmp_path):
    on_reset = when(once(tmp_path / "done", break_down), episode=2)
    env_fns = [lambda: Curriculum(Counter(on_reset=on_reset, **SENSITIVE), raise_every=1)]
    with Pool(env_fns, seeding="episode", **REPLAYING) as pool:
        play(pool, 9, seed=0)
        assert (pool.statistics().restarts, pool.statistics().replays) == ((1,), (0,))


def test_a_death_that_no_environment_causes_falls_back_to_a_restart():
    class Deadly:
        def __reduce__(self):
            kill(None)

    env_fns = counters(1, inform=lambda env: {"it": Deadly()} if env.t == 2 else {})
    with Pool(env_fns, **REPLAYING) as pool:
        assert play(pool, 2, seed=0)[-1][3].tolist() == [True]


def test_a_failure_straight_after_a_hang_that_ended_by_itself_is_replayed(tmp_path):
    def doze(env):
        ctypes.PyDLL(None).sleep(1000)  # The signal that asks for a stack ends this.

    def on_step(env):
        when(once(tmp_path / "first", doze), t=1)(env)
        when(once(tmp_path / "second", break_down), t=2)(env)

    with Pool(counters(1, 9, on_step=on_step), step_timeout=0.4, **REPLAYING) as pool:
        pool.reset(seed=0)
        assert [pool.step(noop(1)).valid[0] for _ in range(3)] == [True] * 3
        assert pool.statistics().restarts == (0,)
