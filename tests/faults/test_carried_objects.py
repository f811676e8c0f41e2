"""A carried object comes back as what it was, and overwrites no other."""

import collections
import enum
import os
import random
import signal
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from stepwell import Pool
from stepwell._worker.envs.carry.originals import Originals
from stepwell._worker.envs.carry.values import CannotCarryError
from tests.support.envs import Counter, noop
from tests.support.faults import pid
from tests.support.stateful import saved


class Level:
    def __init__(self, size):
        self.size = size


class Easy:
    size = 1


@dataclass(frozen=True, slots=True)
class Hard:
    size: int


class Mode(enum.Enum):
    SMALL, LARGE = 10, 20


Plan = collections.namedtuple("Plan", "size")
LEVELS = [Level(10), Level(20), Level(30)]


class Maze(gym.Wrapper):
    """Each reset leaves the level for the next, and each step pays the present one's size."""

    def __init__(self):
        super().__init__(Counter(length=2, observe=lambda env: np.full(3, env.t, np.float32)))
        self.level = None
        self.build()

    def build(self):
        self.levels = [Level(10), Level(20), Level(30)]
        self.level = self.levels[0]

    def following(self):
        return self.levels[(self.levels.index(self.level) + 1) % 3]

    def size(self):
        return self.level.size

    def reset(self, **kwargs):
        self.level = self.following()
        return super().reset(**kwargs)

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, float(self.size()), *rest


class OfDicts(Maze):
    def build(self):
        self.levels = [{"size": np.array(size)} for size in (10, 20, 30)]
        self.level = self.levels[0]

    def size(self):
        return self.level["size"]


class OfItsModule(Maze):
    def build(self):
        self.level = LEVELS[0]

    def following(self):
        return LEVELS[(LEVELS.index(self.level) + 1) % 3]


class Staged(Maze):
    def build(self):
        self.level = Easy()

    def following(self):
        return Hard(self.level.size + 1) if type(self.level) is Hard else Hard(100)


class Growing(Maze):
    """Its level is the last of a list that is carried too, and is changed through that."""

    def build(self):
        self.levels = []

    def following(self):
        if self.levels:
            self.levels[-1].size += 5
        self.levels.append(Level(self.level.size + 1 if self.level else 0))
        return self.levels[-1]


class OfOtherKinds(Maze):
    def build(self):
        self.level = Mode.SMALL, None, None, None

    def following(self):
        mode, plan, numpys, pythons = self.level
        mode = Mode.LARGE if mode is Mode.SMALL else Mode.SMALL
        numpys, pythons = numpys or np.random.default_rng(0), pythons or random.Random(0)
        size = (plan.size if plan else 0) + numpys.random() + pythons.random()
        return mode, Plan(size), numpys, pythons

    def size(self):
        return self.level[0].value + self.level[1].size


MAZES = pytest.mark.parametrize("maze", [Maze, OfDicts, OfItsModule, Staged, Growing, OfOtherKinds])


def pool_of(maze, **options):
    carry = ("level", "levels") if maze is Growing else ("level",)
    pool = Pool([maze] * 2, carry=carry, autoreset_mode="SameStep", **options)
    pool.reset(seed=0)
    return pool


def sizes(pool, steps):
    return [pool.step(noop(2)).rewards.tolist() for _ in range(steps)]


def undisturbed(maze, steps):
    with pool_of(maze, workers=0) as pool:
        return sizes(pool, steps)


def test_the_levels_come_in_turn():
    assert [first for first, _ in undisturbed(Maze, 6)[::2]] == [20, 30, 10]


@MAZES
def test_after_a_kill(maze):
    with pool_of(maze, workers=1, on_failure="replay") as pool:
        seen = sizes(pool, 3)
        os.kill(pool.map(pid)[0], signal.SIGKILL)
        assert seen + sizes(pool, 9) == undisturbed(maze, 12)
        assert pool.statistics().replays == (1, 1)


@MAZES
def test_after_a_recycling(maze):
    with pool_of(maze, workers=0, recycle_after=2) as pool:
        assert sizes(pool, 14) == undisturbed(maze, 14)


@MAZES
def test_after_a_resume_or_a_snapshot(maze):
    expected = undisturbed(maze, 12)
    with pool_of(maze, workers=0, journal=True) as pool:
        sizes(pool, 3)
        file, snapshot = saved(pool), pool.snapshot(0)
    with pool_of(maze, workers=0, journal=True) as pool:
        pool.load_snapshot(snapshot)
        assert sizes(pool, 9) == [expected[3], *expected[2:10]]
        pool.restore(file)
        assert sizes(pool, 9) == expected[3:]


@pytest.mark.parametrize(
    ("maze", "name"), [(Maze, "levels-v2"), (Maze, "levels-v3"), (OfOtherKinds, "kinds-v3")]
)
def test_a_stored_file_opens(maze, name):
    """Each was saved after three steps. Version 2 says of an object neither its key nor class."""
    with pool_of(maze, workers=0, journal=True) as pool:
        pool.restore(Path(__file__).parents[1] / "support" / "data" / f"{name}.stepwell")
        assert sizes(pool, 9) == undisturbed(maze, 12)[3:]


@pytest.mark.parametrize(("module", "name"), [("this", "Level"), ("subprocess", "Popen")])
def test_a_file_can_import_nothing_and_make_nothing_that_acts_when_it_goes(module, name):
    with pytest.raises(CannotCarryError, match="no such class exists"):
        Originals(0).fill(None, ("part", [0, module, name, ("object", {})]))
