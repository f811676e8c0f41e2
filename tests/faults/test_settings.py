"""Whatever a call has changed in an environment reaches its later instances."""

import os
import signal
from functools import partial

import gymnasium as gym
import numpy as np
import pytest

from stepwell import Pool, WorkerDiedError
from tests.support.envs import Counter, noop
from tests.support.faults import pid
from tests.support.stateful import saved


class World(Counter):
    def __init__(self):
        super().__init__(length=4, observe=lambda env: np.full(3, env.t, np.float32))
        self.params, self.flags, self.walls, self.level = {}, set(), [], 0
        self.weights, self.wind, self.gusts, self.asked = np.zeros(2), 0, [], []

    def set_params(self, params):
        self.params.update(params)

    def set_weight(self, index, value):
        self.weights[index] = value

    def set_flag(self, flag):
        self.flags.add(flag)

    def add_wall(self, wall):
        self.walls.append(wall)

    def double_weight(self, index):
        self.weights[index] *= 2
        return self.weights[index]

    def promote(self, score):
        self.level += score > 1
        return self.level

    def next_level(self):
        self.level += 10

    def blow(self):
        self.gusts.append(self.wind)

    def distance(self, goals):
        return len(goals)

    def masks(self):
        self.asked.append(1)
        return [True]

    def seen(self):
        return self.params, self.flags, self.walls, self.level, [*self.weights], self.gusts


def change(pool):
    pool.call("set_params", ({"wind": 2},))
    pool.call("set_params", ({"gravity": 9},))
    pool.broadcast("set_params", ({"rain": 1},))
    pool.broadcast("set_params", ({"fog": 3},))
    pool.broadcast("set_weight", kwargs={"index": 0, "value": 1.5})
    pool.broadcast("set_weight", kwargs={"index": 1, "value": 2.5})
    assert pool.call("double_weight", (1,)) == (5.0,) * pool.num_envs
    for value in 1, 2:
        pool.broadcast("set_flag", (f"flag {value}",))
        pool.call("set_flag", (value,))
        pool.call("add_wall", (value,))
        pool.call("promote", (value,))
        pool.call("next_level")
        pool.set_attr("wind", value)
        pool.call("blow")


CHANGED = (
    {"wind": 2, "gravity": 9, "rain": 1, "fog": 3},
    {"flag 1", "flag 2", 1, 2},
    [1, 2],
    21,
    [1.5, 5.0],
    [1, 2],
)


def started(**options):
    pool = Pool([World] * 2, **{"workers": 0, **options})
    pool.reset(seed=0)
    pool.step(noop(2))
    return pool


@pytest.mark.parametrize("on_failure", ["restart", "replay"])
def test_after_a_kill(on_failure):
    with started(workers=1, on_failure=on_failure) as pool:
        change(pool)
        for _ in range(2):  # In the episode of the calls, and in a later one.
            os.kill(pool.map(pid)[0], signal.SIGKILL)
            assert pool.step(noop(2)).valid.all() == (on_failure == "replay")
            assert pool.call("seen") == (CHANGED,) * 2
            pool.reset()


def test_after_a_kill_that_is_raised():
    with started(workers=1) as pool:
        pool.call("set_params", ({"wind": 2},))
        pool.call("add_wall", (3,))
        os.kill(pool.map(pid)[0], signal.SIGKILL)
        with pytest.raises(WorkerDiedError):
            pool.step(noop(2))
        pool.reset()
        assert pool.call("seen")[0][:3] == ({"wind": 2}, set(), [3])


@pytest.mark.parametrize("options", [{"recycle_after": 1}, {"prefetch": 2}], ids=str)
def test_in_recycled_instances_and_spares(options, transport):
    with started(**options, **transport) as pool:
        change(pool)
        for _ in range(4):
            pool.reset()
            assert pool.call("seen") == (CHANGED,) * 2


def test_after_a_resume():
    with started(journal=True) as pool, started(journal=True) as other:
        change(pool)
        for _ in range(2):
            other.restore(saved(pool))
            other.restore(saved(other))
            assert other.call("seen") == (CHANGED,) * 2
            pool.reset()


@pytest.mark.needs(package="mujoco")
def test_a_change_to_a_native_simulator_is_kept():
    class Weighed(gym.Wrapper):
        def weigh(self, gravity):
            self.unwrapped.model.opt.gravity[2] = gravity

    make = partial(gym.make, "InvertedPendulum-v5")
    with Pool([lambda: Weighed(make())], workers=0, recycle_after=1) as pool:
        pool.reset()
        pool.call("weigh", (-1.5,))
        pool.reset()
        assert pool.map(lambda env: env.unwrapped.model.opt.gravity[2]) == (-1.5,)


def test_no_topic_is_dropped():
    with started() as pool:
        for index in range(200):
            pool.broadcast("run", (setattr, f"weight_{index}", index))
        pool.rebuild()
        assert [pool.get_attr(f"weight_{it}")[0] for it in range(200)] == [*range(200)]


def test_questions_and_schedules_do_not_grow_a_checkpoint():
    def size_after(steps):
        for step in range(steps):
            pool.call("set_weight", (0, step / steps))
            if step % 100 == 0:
                pool.call("masks")
                pool.call("distance", (np.zeros(1000),))
                pool.broadcast("set_weight", (1, 0.5))
        pool.reset(seed=0)
        return len(saved(pool).read())

    with Pool([World], workers=0, journal=True) as pool:
        assert size_after(1100) == pytest.approx(size_after(1100), rel=0.01)
        pool.rebuild()
        assert pool.get_attr("weights")[0].tolist() == [1099 / 1100, 0.5]


def test_calls_past_the_limit_are_an_error_when_they_are_needed():
    with started(journal=True) as pool:
        for _ in range(34):
            pool.call("set_params", ({"map": bytes(1 << 20)},))
        assert pool.step(noop(2)).valid.all()
        for needs_them in partial(saved, pool), lambda: (pool.rebuild(), pool.reset()):
            with pytest.raises(RuntimeError, match=r"set_params, have passed .* use set_attr"):
                needs_them()
