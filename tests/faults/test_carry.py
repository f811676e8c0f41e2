"""State that outlives an episode reaches the instances that replace a lost one."""

import collections
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest

import stepwell
from stepwell import Pool
from tests.support.compare import assert_identical
from tests.support.envs import SimulatorError, break_down
from tests.support.faults import kill
from tests.support.stateful import (
    normalised,
    pendulum,
    run,
    saved,
    started,
    torques,
    with_curriculum,
)

WORKERS = {"workers": 2}


@pytest.fixture
def marker(tmp_path):
    return tmp_path / "fail"


def failing_last(make, marker, hook, at="step", count=4):
    return [make] * (count - 1) + [partial(make, marker, hook, at)]


def at_steps(marker, *steps):
    return lambda step: step in steps and marker.touch()


def undisturbed(make, steps, count=4, **options):
    with Pool([make] * count, workers=0, **options) as pool:
        pool.reset(seed=0)
        return run(pool, range(steps))


@pytest.mark.parametrize("autoreset_mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("at", ["step", "reset"])
@pytest.mark.parametrize("hook", [break_down, kill])
@pytest.mark.parametrize(("make", "carry"), [(normalised, ()), (with_curriculum, "lifetime")])
def test_a_replay_gives_the_bits_of_an_undisturbed_run(
    make, carry, hook, at, autoreset_mode, marker
):
    options = {"autoreset_mode": autoreset_mode, "carry": carry}
    env_fns = failing_last(make, marker, hook, at)
    with Pool(env_fns, on_failure="replay", **WORKERS, **options) as pool:
        pool.reset(seed=0)
        seen = run(pool, range(45), at_steps(marker, 2, 13, 23, 34))
        assert pool.statistics().replays[-1] == 4
    assert_identical(seen, undisturbed(make, 45, **options))


@pytest.mark.parametrize("options", [{"seeding": "episode"}, {"recycle_after": 2}], ids=str)
@pytest.mark.parametrize("at", ["step", "reset"])
@pytest.mark.parametrize("workers", [1, 2])
def test_so_it_does_with_derived_seeds_and_recycled_instances(options, at, workers, marker):
    env_fns = failing_last(normalised, marker, break_down, at, count=2)
    with Pool(env_fns, on_failure="replay", **WORKERS | {"workers": workers}, **options) as pool:
        pool.reset(seed=0)
        seen = run(pool, range(40), at_steps(marker, 9, 15, 27))
        assert pool.statistics().replays[-1] == 3
    assert_identical(seen, undisturbed(normalised, 40, 2, seeding=options.get("seeding")))


def test_so_it_does_in_a_rollout(transport, marker):
    hook = kill if transport["workers"] else break_down
    actions = np.stack([torques(step, 4) for step in range(40)])
    with Pool(failing_last(normalised, marker, hook), on_failure="replay", **transport) as pool:
        pool.reset(seed=0)
        first = pool.step_many(actions[:20])
        marker.touch()
        rewards = np.concatenate([first.rewards, pool.step_many(actions[20:]).rewards])
        assert pool.statistics().replays[-1] == 1
    assert_identical(rewards, np.stack([each[1] for each in undisturbed(normalised, 40)]))


@pytest.mark.parametrize("hook", [break_down, kill])
def test_a_restart_goes_on_from_the_start_of_the_lost_episode(hook, marker):
    env_fns = failing_last(with_curriculum, marker, hook)
    options = {"on_failure": "restart", "carry": ["lifetime"], "autoreset_mode": "SameStep"}
    with Pool(env_fns, **WORKERS, **options) as pool:
        pool.reset(seed=0)
        run(pool, range(14), at_steps(marker, 12))
        assert pool.get_attr("lifetime", env_ids=[0, 3]) == (14, 10 + 1)


def test_a_restart_after_a_failed_reset_has_the_whole_episode_before(marker):
    env_fns = failing_last(with_curriculum, marker, break_down, "reset")
    with Pool(env_fns, workers=0, on_failure="restart", carry="lifetime") as pool:
        pool.reset(seed=0)
        run(pool, range(12), at_steps(marker, 8))
        assert pool.get_attr("lifetime") == (10,) * 4


def test_normalisers_outlive_a_death_that_is_raised(marker):
    with Pool(failing_last(normalised, marker, kill), autoreset_mode="SameStep", **WORKERS) as pool:
        pool.reset(seed=0)
        with pytest.raises(stepwell.WorkerDiedError):
            run(pool, range(14), at_steps(marker, 12))
        pool.reset()
        assert round(pool.get_attr("return_rms")[3].count) == 10


def test_rebuild_keeps_all_that_the_instance_had():
    with Pool([with_curriculum], workers=0, carry="lifetime") as pool:
        pool.reset(seed=0)
        run(pool, range(3))
        pool.rebuild()
        pool.reset()
        assert pool.get_attr("lifetime") == (3,)


@pytest.mark.parametrize("hook", [break_down, kill])
@pytest.mark.parametrize(("set_at", "expected"), [(3, 100 + 7 + 1), (11, 100 + 1)])
def test_of_a_setting_and_carried_state_the_later_counts(set_at, expected, hook, marker):
    def before(step):
        if step == set_at:
            pool.set_attr("lifetime", 100)
        at_steps(marker, 12)(step)

    options = {"on_failure": "restart", "carry": "lifetime", "autoreset_mode": "SameStep"}
    with Pool(failing_last(with_curriculum, marker, hook), **WORKERS, **options) as pool:
        pool.reset(seed=0)
        run(pool, range(14), before)
        assert pool.get_attr("lifetime")[3] == expected


@pytest.mark.parametrize("hook", [break_down, kill])
def test_the_statistics_of_past_episodes_are_kept(hook, marker):
    def queues(env_fns, before):
        with Pool(env_fns, on_failure="replay", autoreset_mode="SameStep", **WORKERS) as pool:
            pool.reset(seed=0)
            run(pool, range(1100), before)
            return pool.get_attr("episode_count"), [*map(list, pool.get_attr("return_queue"))]

    seen = queues(failing_last(normalised, marker, hook, count=2), at_steps(marker, 12, 1092))
    assert_identical(seen, queues([normalised] * 2, at_steps(marker)))
    assert seen[0] == (220, 220)


@pytest.mark.parametrize("hook", [break_down, kill])
def test_the_first_restart_says_what_is_carried(hook, marker, caplog):
    caplog.set_level("INFO", "stepwell")
    env_fns = failing_last(with_curriculum, marker, hook)
    with Pool(env_fns, on_failure="restart", carry="bonus", **WORKERS) as pool:
        pool.reset(seed=0)
        run(pool, range(30), at_steps(marker, 2, 20))
    assert caplog.text.count("carry=('bonus',). All else starts anew") == 1


def test_a_replay_that_differs_names_the_remedy(marker):
    env_fns = failing_last(with_curriculum, marker, break_down)
    with Pool(env_fns, workers=0, on_failure="replay") as pool:
        pool.reset(seed=0)
        run(pool, range(20))
        marker.touch()
        assert "name that in carry" in pool.step(torques(0, 4)).infos["env_failure"][3]


def test_a_name_that_no_environment_has_is_refused(transport):
    with pytest.raises(ValueError, match=r"'lifetme', which no layer .* did you mean 'lifetime'"):
        Pool([with_curriculum] * 2, carry=("lifetme",), **transport)


def test_a_name_that_only_some_environments_have_is_accepted():
    with Pool([with_curriculum, pendulum], workers=0, carry="lifetime") as pool:
        assert pool.options["carry"] == ("lifetime",)


@pytest.mark.parametrize("carry", [3, ["a.b"], ("__dict__",), [None], {"a b"}], ids=repr)
def test_what_is_no_name_is_refused(carry):
    with pytest.raises(ValueError, match="carry must be names of attributes"):
        Pool([pendulum], workers=0, carry=carry)


def test_a_value_that_is_not_plain_is_refused_at_once():
    with pytest.raises(TypeError, match=r"Hooked\.hook can't be carried, as it holds a function"):
        Pool([partial(pendulum, None, break_down)], workers=0, carry="hook")


@pytest.mark.parametrize("on_failure", ["raise", "restart"])
def test_a_value_that_stops_being_plain_is_an_error(on_failure, transport):
    with Pool(
        [with_curriculum] * 2, carry="raise_every", on_failure=on_failure, **transport
    ) as pool:
        pool.reset(seed=0)
        pool.map(lambda env: setattr(env, "raise_every", SimulatorError()))
        with pytest.raises(TypeError, match="raise_every can't be carried, as it holds a Simul"):
            pool.reset()


@pytest.mark.parametrize(("make", "carry"), [(normalised, ()), (with_curriculum, "lifetime")])
def test_state_that_resets_need_is_right_with_prefetch(make, carry, transport, marker, caplog):
    options = {"carry": carry, "on_failure": "replay", "prefetch": 1}
    with Pool(failing_last(make, marker, break_down, count=2), **options, **transport) as pool:
        pool.reset(seed=0)
        seen = run(pool, range(30), at_steps(marker, 14))
    assert_identical(seen, undisturbed(make, 30, 2, seeding="episode"))
    assert caplog.text.count("No spares are reset ahead") == 1


def test_instances_that_take_turns_refuse_such_state():
    with pytest.raises(ValueError, match=r"obs_rms.* around the CachedEnvWrapper"):
        stepwell.CachedEnvWrapper([normalised(), normalised()])


def test_spares_have_the_statistics_of_all_episodes(transport):
    def make():
        return gym.wrappers.RecordEpisodeStatistics(pendulum(length=2), buffer_length=3)

    def queues(**options):
        with Pool([make], seeding="episode", **options) as pool:
            pool.reset(seed=0)
            read = lambda env: (env.episode_count, [*env.return_queue])  # noqa: E731
            return [run(pool, [step]) and pool.map(read) for step in range(40)]

    assert queues(prefetch=2, recycle_after=3, **transport) == queues(workers=0)


class Widening(gym.Wrapper):
    """Replaces two arrays that begin as one, and changes in place one that a list also holds."""

    def __init__(self, start):
        super().__init__(pendulum())
        self.low = self.high = start
        self.visits, self.rooms = np.zeros(1), {}
        self.not_carried = [self.visits]

    def reset(self, **kwargs):
        self.low, self.high = self.low - 1, self.high + 1
        self.visits += 1
        self.rooms.setdefault("hall", collections.Counter())[self.visits.item()] += 1
        return super().reset(**kwargs)


@pytest.mark.parametrize("options", [{"workers": 0}, {"recycle_after": 1, **WORKERS}], ids=str)
def test_only_what_was_changed_in_place_is_filled_in_place(options, caplog):
    start = np.zeros(1)
    carry = "low", "high", "visits", "rooms"
    with Pool([partial(Widening, start)] * 2, carry=carry, **options) as pool:
        pool.reset([1])
        for _ in range(3):
            pool.reset()
            pool.rebuild()
        pool.reset()
        seen = pool.map(lambda env: [it.item() for it in (env.low, env.high, *env.not_carried)])
    assert seen == ([-4, 4, 4], [-5, 5, 5])
    assert (start.item(), caplog.messages) == (0, [])


class Scheduled(gym.Wrapper):
    def __init__(self, schedule, *failure):
        super().__init__(pendulum(*failure, length=99))
        self.schedule = schedule

    def step(self, action):
        result = super().step(action)
        self.schedule.steps += 1
        return result


def test_a_restart_does_not_turn_back_what_environments_share(marker):
    schedule = SimpleNamespace(steps=0)
    env_fns = failing_last(partial(Scheduled, schedule), marker, break_down)
    with Pool(env_fns, workers=0, on_failure="restart", carry="schedule") as pool:
        pool.reset(seed=0)
        run(pool, range(12), at_steps(marker, 9))
    assert schedule.steps == 4 * 12 - 2


def test_what_environments_share_and_change_is_not_restored_in_silence():
    schedule = SimpleNamespace(steps=0)
    with (
        started(partial(Scheduled, schedule), 4, carry="schedule") as pool,
        pytest.raises(stepwell.ReplayError, match="schedule can't be carried, as it is shared"),
    ):
        pool.restore(saved(pool))
