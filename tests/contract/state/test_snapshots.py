"""A snapshot branches one environment's episode into others."""

import pickle
from functools import partial

import numpy as np
import pytest
from gymnasium.error import ResetNeeded

import stepwell
from stepwell import Pool
from tests.support.compare import assert_identical
from tests.support.envs import Counter, break_down, log_to
from tests.support.faults import kill
from tests.support.runs import SENSITIVE
from tests.support.stateful import normalised, pendulum, run, saved, started, with_curriculum


def push(pool, env_ids, steps=3):
    """The observations and rewards of the same steps, for each of these environments."""
    batches = [
        pool.step(np.full((len(env_ids), 1), 0.5, np.float32), env_ids) for _ in range(steps)
    ]
    return [[(it.obs[row], it.rewards[row]) for it in batches] for row in range(len(env_ids))]


@pytest.mark.parametrize("options", [{}, {"seeding": "episode"}, {"recycle_after": 1}], ids=str)
@pytest.mark.parametrize(("make", "carry"), [(normalised, ()), (with_curriculum, "lifetime")])
def test_branches_go_on_as_their_source(make, carry, options, transport):
    with (
        started(make, 14, carry=carry, **transport, **options) as pool,
        Pool([make] * 4, journal=True, carry=carry, **transport, **options) as other,
    ):
        snapshot, obs = pickle.loads(pickle.dumps(pool.snapshot(1))), pool.observe([1])[0]
        (expected,) = push(pool, [1])
        assert snapshot.steps == 2
        for target, env_ids in [(other, [3, 0, 2]), (other, [0, 1, 2, 3]), (pool, [1, 2])]:
            batch = target.load_snapshot(snapshot, env_ids)
            assert batch.env_ids.tolist() == env_ids
            assert_identical(list(batch.obs), [obs] * len(env_ids))
            assert_identical(push(target, env_ids), [expected] * len(env_ids))


@pytest.mark.parametrize("prefetch", [0, 1])
def test_later_episodes_have_their_own_seeds(prefetch, mode):
    with started(pendulum, 2, autoreset_mode=mode, prefetch=prefetch) as pool:
        pool.load_snapshot(pool.snapshot(0))
        push(pool, [0, 1, 2])
        obs = pool.reset().obs if mode.value == "Disabled" else run(pool, [0])[0][0]
    assert len({row.tobytes() for row in obs}) == 3


def test_under_episode_seeding_they_are_those_that_would_have_come():
    with (
        started(pendulum, 2, seeding="episode") as pool,
        started(pendulum, 2, seeding="episode") as twin,
    ):
        pool.load_snapshot(pool.snapshot(0))
        assert_identical(pool.reset().obs, twin.reset().obs)


@pytest.mark.parametrize("bonuses", [[0.0] * 3, [1.0, 2.0, 3.0]])
def test_later_episodes_have_their_own_settings_and_state(bonuses, transport):
    with started(with_curriculum, 0, carry="lifetime", **transport) as pool:
        pool.set_attr("bonus", bonuses)
        pool.reset()
        push(pool, [0], 4)
        push(pool, [1], 1)
        for _ in range(2):
            pool.load_snapshot(pool.snapshot(0), [1, 2])
        assert (pool.get_attr("bonus"), pool.get_attr("lifetime")) == ((bonuses[0],) * 3, (4,) * 3)
        pool.reset()
        assert (pool.get_attr("bonus"), pool.get_attr("lifetime")) == (tuple(bonuses), (4, 1, 0))


def test_the_others_are_not_disturbed(transport):
    with started(normalised, 8, **transport) as pool, started(normalised, 8) as twin:
        pool.load_snapshot(pool.snapshot(0), [1])
        assert_identical(push(pool, [0, 2], 12), push(twin, [0, 2], 12))


def test_the_flags_and_totals_are_the_sources():
    with started(pendulum, 2, record_episodes=True) as pool:
        running = pool.snapshot(0)
        push(pool, [0], 2)
        expected = pool.step([[0.5]], [0]).info_list[0]["episode"]
        assert pool.load_snapshot(pool.snapshot(0), [2]).truncated.tolist() == [True]
        pool.load_snapshot(running, [1])
        push(pool, [1], 2)
        totals = pool.step([[0.5]], [1]).info_list[0]["episode"]
    assert (totals["r"], totals["l"]) == (expected["r"], 5)


def test_loading_builds_no_instance(tmp_path):
    make = partial(Counter, 0, 9, on_init=log_to(tmp_path / "built", lambda env: 1), **SENSITIVE)
    with Pool([make] * 2, workers=0, journal=True) as pool:
        pool.reset(seed=0)
        for _ in range(5):
            pool.step([1, 2])
            pool.load_snapshot(pool.snapshot(0))
        pool.reset()
    assert (tmp_path / "built").read_text().split() == ["1"] * 2


@pytest.mark.parametrize("at", ["step", "reset"])
@pytest.mark.parametrize("hook", [break_down, kill])
def test_a_branch_survives_a_failure_and_a_checkpoint(hook, at, tmp_path):
    make = partial(normalised, tmp_path / "fail", hook, at)
    options = {"on_failure": "replay", "workers": 2}
    with started(make, 8, **options) as pool, started(normalised, 8) as twin:
        for each in pool, twin:
            each.load_snapshot(each.snapshot(0), [2])
        pool.restore(saved(pool))
        (tmp_path / "fail").touch()
        assert_identical(push(pool, [2], 12), push(twin, [2], 12))
        assert pool.statistics().replays[2] == 1


def test_an_episode_that_does_not_repeat_is_an_error():
    with started(partial(with_curriculum, raise_every=1), 38) as pool:
        with pytest.raises(stepwell.ReplayError, match="environment 1 of the snapshot"):
            pool.load_snapshot(pool.snapshot(0), [1])
        with pytest.raises(ResetNeeded, match="before a snapshot"):
            pool.snapshot(1)


def test_mistakes_are_named_and_change_nothing():
    with started(pendulum, 2) as pool, started(pendulum, 2) as twin:
        for make, options, message in [
            (Counter, {}, "of a pool with actions"),
            (with_curriculum, {"carry": "lifetime"}, "holds Curriculum.lifetime"),
        ]:
            with started(make, 0, **options) as other, pytest.raises(ValueError, match=message):
                pool.load_snapshot(other.snapshot(0))
        with pytest.raises(TypeError, match=r"what pool.snapshot returns"):
            pool.load_snapshot({})
        with pytest.raises(ValueError, match="environment 3"):
            pool.snapshot(3)
        assert_identical(run(pool, range(9)), run(twin, range(9)))
    with Pool([pendulum], workers=0) as pool, pytest.raises(ValueError, match="journal=True"):
        pool.snapshot(0)
