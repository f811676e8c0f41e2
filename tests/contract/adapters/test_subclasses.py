"""A subclass's overrides are called as they are in a subclass of Gymnasium's `AsyncVectorEnv`."""

import gymnasium as gym
import numpy as np
import pytest

import stepwell
from tests.contract.adapters.peers import forked
from tests.support.compare import assert_identical
from tests.support.envs import SimulatorError, break_down, counters, noop, staggered

HALVES = [f"{method}_{half}" for method in ("reset", "step", "call") for half in ("async", "wait")]


def overriding(name, base):
    """A subclass of `base` whose mixin notes each call of the method, with its keywords."""

    def method(self, *args, **kwargs):
        self.noted.append((len(args), sorted(kwargs)))
        return getattr(base, name)(self, *args, **kwargs)

    return type("Subclass", (type("Mixin", (), {name: method}), base), {"noted": []})


def use(envs):
    return [
        envs.reset(seed=1),
        *[envs.step(noop(2)) for _ in range(3)],
        envs.reset(options={"reset_mask": np.array([False, True])}),
        envs.call(name="t"),
        envs.get_attr("index"),
        envs.render(),
    ]


@pytest.mark.may_hold
@pytest.mark.parametrize("name", [*HALVES, "call", "_add_info"])
def test_an_override_is_called_as_in_gymnasium(name):
    env_fns = staggered(2, inform=lambda env: {"t": env.t})
    with (
        overriding(name, stepwell.AsyncVectorEnv)(env_fns, workers=0) as ours,
        forked(overriding(name, gym.vector.AsyncVectorEnv), env_fns) as peer,
    ):
        assert_identical(use(ours), use(peer))
    if name == "_add_info":
        peer.noted.pop()  # It also adds an empty info for the environment that the mask leaves out.
    assert ours.noted == peer.noted != []


@pytest.mark.parametrize("name", ["close", "close_extras"])
def test_leaving_a_with_block_calls_an_override_of_closing(name):
    with overriding(name, stepwell.AsyncVectorEnv)(counters(), workers=0) as envs:
        pass
    assert envs.noted == [(0, [])]
    assert envs.pool.closed


def test_an_override_of_closing_that_fails_hides_no_error_and_leaves_nothing_open():
    class Failing(stepwell.AsyncVectorEnv):
        def close_extras(self):
            raise OSError("the disk is full")

    with pytest.raises(SimulatorError), Failing(counters(), workers=0) as envs:
        break_down(envs)
    assert envs.pool.closed


def test_a_subclass_may_keep_its_own_envs():
    class Listing(stepwell.AsyncVectorEnv):
        def __init__(self):
            super().__init__(counters(), workers=0)
            self.envs = ["mine"]

    with Listing() as envs:
        assert envs.envs == ["mine"]
