"""Interrupts a pool at random moments, and checks that each call took effect whole or not at all.

With tests/platforms/like_macos on PYTHONPATH, it takes the portable link. Exits 1 on a fault.
"""

import argparse
import faulthandler
import itertools
import os
import random
import signal
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np

import stepwell

NUM_ENVS = 4
HANG_SECONDS = 120


class Tally(gym.Env):
    """Counts its steps and resets. An observation depends on all of its episode so far."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = gym.spaces.Discrete(5)

    def __init__(self, length):
        self.length, self.moves, self.level = length, 0, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.moves += 1
        self.obs = np.array([0, self.np_random.random()])
        return self.obs, {}

    def step(self, action):
        self.moves += 1
        t, mixed = self.obs
        self.obs = np.array([t + 1, mixed / 2 + action + self.level])
        return self.obs, float(action), bool(t + 1 >= self.length), False, {"t": int(t)}

    def set_level(self, level):
        self.level = level


def _state(env):
    return (env.moves, env.level), env.obs


# Each takes the pool and a number that is new every time.
MOVES = {
    "array step": lambda pool, number: pool.step(np.full(NUM_ENVS, number % 5)),
    "list step": lambda pool, number: pool.step([number % 5] * NUM_ENVS),
    "reset": lambda pool, number: pool.reset(),
    "seeded reset": lambda pool, number: pool.reset(seed=number),
}
SETTINGS = {
    "broadcast": lambda pool, number: pool.broadcast("set_level", (number,)),
    "set_attr": lambda pool, number: pool.set_attr("level", number),
}
CALLS = MOVES | SETTINGS


class WatchedPool(ExitStack):
    """A pool with two workers, and the states that it may rightly be in.

    With a journal, each state must also restore.
    """

    def __init__(self, journal=True, **options):
        super().__init__()
        env_fns = [partial(Tally, 3 + index) for index in range(NUM_ENVS)]
        self.pool = self.enter_context(
            stepwell.Pool(env_fns, journal=journal, workers=2, **options)
        )
        self._second = self.enter_context(stepwell.Pool(env_fns, journal=True, workers=0))
        self._path = Path(self.enter_context(tempfile.TemporaryDirectory()), "run.stepwell")
        self._numbers = itertools.count(1)
        self.pool.set_attr("level", 0)
        self.pool.reset(seed=0)
        self._before = self._after = 1, 0

    def call(self, name):
        """Make one of `CALLS`. An interrupt may arrive on any line."""
        number, (moves, level) = next(self._numbers), self._before
        self._after = (moves + 1, level) if name in MOVES else (moves, number)
        CALLS[name](self.pool, number)
        self._before = self._after

    def check(self):
        """Raise unless the state is whole, and return whether an unfinished call took effect."""
        states, own_obs = zip(*self.pool.map(_state), strict=True)
        _require(len(set(states)) == 1, f"the call reached only some environments: {states}")
        _require(states[0] in (self._before, self._after), f"a call was lost or repeated: {states}")
        _require(np.array_equal(self.pool.observe(), own_obs), "the observations are stale")
        took_effect = states[0] != self._before
        self._before = states[0]

        if self.pool.options["journal"]:
            self._step_beside_restored(own_obs)
        else:
            batch = self.pool.step(np.arange(NUM_ENVS))
            expected = np.where(batch.valid, np.array(own_obs)[:, 0] + 1, 0)
            _require(np.array_equal(batch.obs[:, 0], expected), "it goes on from another step")
        self._before = self._after = self._before[0] + 1, self._before[1]
        return took_effect

    def _step_beside_restored(self, own_obs):
        self.pool.save(self._path)
        restored = self._second.restore(self._path)
        _require(np.array_equal(restored.obs, own_obs), "the checkpoint is of another state")
        ours, theirs = (pool.step(np.arange(NUM_ENVS)) for pool in (self.pool, self._second))
        for field in ("obs", "rewards", "terminated", "valid"):
            alike = np.array_equal(getattr(ours, field), getattr(theirs, field))
            _require(alike, f"the restored pool goes on with other {field}")


def _require(condition, fault):
    if not condition:
        raise AssertionError(fault)


def interrupt_once(watched, chance):
    """Make random calls until a timer interrupts one, and return its name."""
    fired = False

    def interrupt(number, frame):
        nonlocal fired
        fired = True
        raise KeyboardInterrupt

    # Chosen beforehand, so that how many calls fit in the time leaves the generator alone.
    names = chance.choices(list(CALLS), weights=[4, 4, 1, 1, 2, 1], k=8)
    name, earlier = names[0], signal.signal(signal.SIGALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_REAL, 10 ** chance.uniform(-5.3, -2.7))
        for name in itertools.cycle(names):
            watched.call(name)
            _require(not fired, "the interrupt was swallowed")
    except KeyboardInterrupt:
        return name
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)


def soak(interrupts, seed=0, on_progress=lambda: None, **options):
    """Return counts by call and by whether it took effect, and a line for each fault."""
    chance, counts, faults = random.Random(seed), Counter(), []
    while counts.total() + len(faults) < interrupts:
        with WatchedPool(**options) as watched:  # A new one after each fault.
            try:
                while counts.total() + len(faults) < interrupts:
                    on_progress()
                    name = "a call"
                    name = interrupt_once(watched, chance)
                    counts[name, watched.check()] += 1
            except Exception as error:
                faults.append(f"After {name}: {error!r}")
    return counts, faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--interrupts", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-journal", action="store_true", help="as a pool has by default")
    args = parser.parse_args()
    if args.interrupts < 1:
        parser.error("--interrupts must be at least 1")

    exit_on_hang = partial(faulthandler.dump_traceback_later, HANG_SECONDS, exit=True)
    counts, faults = soak(args.interrupts, args.seed, exit_on_hang, journal=not args.no_journal)
    link = "fast" if hasattr(os, "eventfd") else "portable"
    print(f"{args.interrupts:,} interrupts on the {link} link")
    for name in CALLS:
        print(f"- {name}: {counts[name, True]:,} took effect, {counts[name, False]:,} had none")
    print(f"{len(faults):,} faults", *faults[:20], sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
