"""Drives an engine and a reference through the same calls, and demands the same results."""

import copy
from contextlib import closing
from dataclasses import dataclass

import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import stepwell
from tests.support.compare import assert_identical

SPACES = ("single_observation_space", "observation_space", "single_action_space", "action_space")


@dataclass(frozen=True)
class Step:
    """A step with random actions, in `dtype` if one is given."""

    dtype: type | None = None


@dataclass(frozen=True)
class Reset:
    seed: int | list[int | None] | None = None
    mask: list[bool] | None = None
    options: dict | None = None

    def arguments(self):
        """Made anew for each use, since Gymnasium takes the mask out of the dict."""
        options = copy.deepcopy(self.options)
        if self.mask is not None:
            options = {**(options or {}), "reset_mask": np.array(self.mask)}
        return {"seed": self.seed, "options": options}


def tour(num_envs, steps=8, dtype=None):
    """Calls that meet each kind of reset, with `steps` steps after each."""
    stretch = [Step(dtype)] * steps
    every_other = [index % 2 == 0 for index in range(num_envs)]
    return [Reset(seed=7), *stretch, Reset(mask=every_other), *stretch, Reset(), *stretch]


def assert_matches_sync(env_fns, calls, mode, options):
    """Compares Stepwell, built with `options`, with `SyncVectorEnv`. Returns the endings seen."""
    with (
        stepwell.AsyncVectorEnv(env_fns, autoreset_mode=mode, **options) as engine,
        closing(SyncVectorEnv(env_fns, autoreset_mode=mode)) as reference,
    ):
        return assert_same_run(engine, reference, calls)


def assert_same_run(engine, reference, calls):
    """Makes each call on both vector environments. Returns how many episodes ended."""
    for name in SPACES:
        assert getattr(engine, name) == getattr(reference, name), f"{name} differs"
    reference.action_space.seed(0)
    resets_by_hand = reference.metadata["autoreset_mode"] is AutoresetMode.DISABLED
    history = []

    def compare(actual, expected):
        assert_identical(actual, expected, f"call {len(history)}")
        history.append((actual, copy.deepcopy(expected)))

    def reset(call):
        compare(engine.reset(**call.arguments()), reference.reset(**call.arguments()))

    endings = 0
    for call in calls:
        if isinstance(call, Reset):
            reset(call)
            continue
        actions = reference.action_space.sample()
        if call.dtype is not None:
            actions = actions.astype(call.dtype) / 3  # Thirds use every bit of the wider type.
        expected = reference.step(copy.deepcopy(actions))
        compare(engine.step(actions), expected)
        ended = expected[2] | expected[3]
        endings += int(ended.sum())
        if resets_by_hand and ended.any():
            reset(Reset(mask=ended.tolist()))

    for number, (actual, expected) in enumerate(history):
        assert_identical(actual, expected, f"call {number}, read again after the run")
    return endings
