"""A checkpoint holds carried state, and says when it is saved what it lacks."""

import io
from contextlib import suppress
from dataclasses import replace
from functools import partial

import gymnasium as gym
import pytest

import stepwell
from stepwell import Pool
from tests.support.envs import SimulatorError, break_down
from tests.support.stateful import (
    assert_goes_on_alike,
    normalised,
    pendulum,
    run,
    saved,
    started,
    with_curriculum,
)


@pytest.mark.parametrize("steps", [0, 5, 6, 23])
@pytest.mark.parametrize(("make", "carry"), [(normalised, ()), (with_curriculum, "lifetime")])
def test_another_pool_goes_on_alike(make, carry, steps, transport, caplog):
    with (
        started(make, steps, carry=carry, **transport) as pool,
        Pool([make] * 3, journal=True, carry=carry, **transport) as other,
    ):
        other.restore(saved(pool))
        other.restore(saved(other))
        assert_goes_on_alike(pool, other)
    assert caplog.messages == []


def test_an_environment_that_awaits_a_reset_keeps_its_state():
    with started(with_curriculum, carry="lifetime") as pool:
        pool.rebuild([1])
        with Pool([with_curriculum] * 3, workers=0, journal=True, carry="lifetime") as other:
            other.restore(saved(pool))
            other.reset([1])
            assert other.get_attr("lifetime") == (20,) * 3


def test_a_used_pool_loses_its_own_state():
    with started(normalised) as pool, started(normalised, 40) as other:
        other.restore(saved(pool))
        assert_goes_on_alike(pool, other)
        assert other.get_attr("episode_count") == pool.get_attr("episode_count")


@pytest.mark.parametrize(
    ("theirs", "ours", "message"),
    [
        ((normalised, ()), (pendulum, ()), "holds NormalizeObservation"),
        ((pendulum, ()), (normalised, ()), "have no NormalizeObservation"),
        ((with_curriculum, "lifetime"), (with_curriculum, ()), r"pass carry=\('lifetime',\)"),
    ],
)
def test_state_of_other_wrappers_is_refused_and_changes_nothing(theirs, ours, message):
    with (
        started(theirs[0], 3, carry=theirs[1]) as source,
        started(ours[0], 8, carry=ours[1]) as pool,
        started(ours[0], 8, carry=ours[1]) as twin,
    ):
        with pytest.raises(ValueError, match=message):
            pool.restore(saved(source))
        assert_goes_on_alike(pool, twin)


def test_another_environment_with_the_same_spaces_is_refused():
    def other():
        env = pendulum()
        env.unwrapped.spec = replace(env.unwrapped.spec, id="Metronome-v0")
        return env

    with started(other) as source, started(pendulum) as pool:
        with pytest.raises(ValueError, match="is of Metronome-v0, not Pendulum-v1"):
            pool.restore(saved(source))
        with pytest.raises(ValueError, match="is of Metronome-v0, not Pendulum-v1"):
            pool.load_snapshot(source.snapshot(0))


def test_a_counter_that_is_left_out_fails_the_restore(caplog):
    caplog.set_level("INFO", "stepwell")
    with started(with_curriculum, 39) as pool:
        saved(pool)
        file = saved(pool)
    (line,) = caplog.messages
    assert "carry=(). All else starts anew" in line
    with (
        Pool([with_curriculum] * 3, workers=0, journal=True) as other,
        pytest.raises(stepwell.ReplayError, match="name that in carry"),
    ):
        other.restore(file)


class Late(gym.Wrapper):
    statistics = None

    def step(self, action):
        self.statistics = self.statistics or gym.wrappers.utils.RunningMeanStd()
        return super().step(action)


def test_an_object_that_a_new_instance_lacks_is_made():
    def late():
        return Late(pendulum())

    with started(late, carry="statistics") as pool, started(late, 0, carry="statistics") as other:
        pool.get_attr("statistics")[0].count = 7
        pool.reset()
        other.restore(saved(pool))
        assert [it.count for it in other.get_attr("statistics")] == [7, 1e-4, 1e-4]


def test_episodes_that_a_failure_has_ended_are_named(tmp_path, caplog):
    with started(partial(pendulum, tmp_path / "fail", break_down), 2) as pool:
        (tmp_path / "fail").touch()
        with suppress(SimulatorError):
            run(pool, [0])
        saved(pool)
    assert "lacks the episodes of environments 0 to 2: a failure has ended them" in caplog.text


def test_an_open_file_is_used_from_where_it_stands_and_left_open(tmp_path):
    with started(normalised) as pool, started(normalised, 1) as other:
        with (tmp_path / "run").open("wb") as file:
            file.write(b"weights")
            pool.save(file)
            assert not file.closed
        with (tmp_path / "run").open("rb") as file:
            file.read(len(b"weights"))
            other.restore(file)
            with pytest.raises(ValueError, match="is at its end and needs a seek"):
                other.restore(file)
        assert_goes_on_alike(pool, other)


@pytest.mark.parametrize("method", ["save", "restore"])
@pytest.mark.parametrize("file", [io.StringIO(), None, b"run"], ids=lambda it: type(it).__name__)
def test_what_is_no_binary_file_is_refused(method, file):
    with started(pendulum, 0) as pool, pytest.raises(TypeError, match="open in binary mode"):
        getattr(pool, method)(file)
