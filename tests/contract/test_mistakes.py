"""A caller's mistake raises at once, names its cause and changes nothing."""

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import ClosedEnvironmentError, ResetNeeded

from stepwell import Pool
from tests.support.envs import Counter, SimulatorError, break_down, counters, noop

# name: (the call, its error, words that the message holds)
MISTAKES = {
    "too few actions": (lambda pool: pool.step(noop(2)), ValueError, "action"),
    "too many actions": (lambda pool: pool.step(noop(5)), ValueError, "action"),
    "one action for all": (lambda pool: pool.step(noop(1)), ValueError, "action"),
    "a bare action": (lambda pool: pool.step(0), ValueError, "action"),
    "too few in a list": (lambda pool: pool.step([0, 0]), ValueError, "action"),
    "too many for a subset": (lambda pool: pool.step(noop(), [0, 1]), ValueError, "action"),
    "wrong action shape": (lambda pool: pool.step(np.zeros((4, 2), int)), ValueError, "shape"),
    "id too large": (lambda pool: pool.step(noop(2), [0, 4]), ValueError, "4"),
    "negative id": (lambda pool: pool.step(noop(2), [0, -1]), ValueError, "-1"),
    "repeated id": (lambda pool: pool.step(noop(2), [1, 1]), ValueError, "1"),
    "bad id in reset": (lambda pool: pool.reset([0, 9]), ValueError, "9"),
    "bad id in call": (lambda pool: pool.call("render", env_ids=[9]), ValueError, "9"),
    "bad id in set_attr": (lambda pool: pool.set_attr("t", 5, env_ids=[0, 9]), ValueError, "9"),
    "too few seeds": (lambda pool: pool.reset(seed=[1, 2]), ValueError, "seed"),
    "too many seeds": (lambda pool: pool.reset([0], seed=[1, 2, 3, 4]), ValueError, "seed"),
    "too few values": (lambda pool: pool.set_attr("t", [5, 5]), ValueError, "value"),
    "missing attribute": (lambda pool: pool.get_attr("gaol"), AttributeError, "gaol"),
    "missing method": (lambda pool: pool.call("rendre"), AttributeError, "rendre"),
    "wrong arguments": (lambda pool: pool.call("render", (1,)), TypeError, "argument"),
    "failing call": (lambda pool: pool.call("run", (break_down,)), SimulatorError, "gearbox"),
    "step through call": (lambda pool: pool.call("step", (0,)), ValueError, "step"),
    "reset through call": (lambda pool: pool.call("reset"), ValueError, "reset"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_raises_and_leaves_the_episodes_running(name, transport):
    mistake, error, words = MISTAKES[name]
    with Pool(counters(), **transport) as pool:
        pool.reset()
        pool.step(noop())
        with pytest.raises(error, match=words):
            mistake(pool)
        assert pool.step(noop()).obs.tolist() == [[index, 0, 2] for index in range(4)]


GRIP = np.zeros(4, int)


@pytest.mark.parametrize(
    "actions",
    [
        {"arm": np.zeros(4), "grip": GRIP},
        {"arm": np.zeros((4, 1)), "grip": GRIP},
        {"arm": np.zeros((3, 4)), "grip": GRIP},
        {"arm": [[0, 0, 0]] * 3 + [[0]], "grip": GRIP},
        {"arm": np.zeros((4, 3)), "grip": GRIP[:2]},
        {"arm": np.zeros((4, 3))},
    ],
    ids=["flat", "broadcastable", "transposed", "ragged list", "one short leaf", "missing key"],
)
def test_each_leaf_of_a_nested_action_is_checked_before_any_is_sent(actions, transport):
    space = spaces.Dict(arm=spaces.Box(-1, 1, (3,)), grip=spaces.Discrete(2))
    with Pool(counters(action_space=space), **transport) as pool:
        pool.reset()
        with pytest.raises(ValueError, match=r"arm|grip"):
            pool.step(actions)
        assert pool.get_attr("t") == (0, 0, 0, 0)


def test_stepping_needs_a_reset_of_every_environment_stepped(transport):
    with Pool(counters(), **transport) as pool:
        with pytest.raises(ResetNeeded):
            pool.step(noop())
        pool.reset([0, 1, 3])
        with pytest.raises(ResetNeeded, match="2"):
            pool.step(noop())
        assert pool.get_attr("t") == (0, 0, 0, 0)


def test_a_closed_pool_refuses_every_call(transport):
    with Pool(counters(), **transport) as pool:
        pool.reset()
    for call in (
        pool.reset,
        pool.render,
        lambda: pool.step(noop()),
        lambda: pool.call("render"),
        lambda: pool.get_attr("t"),
        lambda: pool.set_attr("t", 0),
    ):
        with pytest.raises(ClosedEnvironmentError):
            call()


def test_a_mistyped_option_gets_a_suggestion():
    with pytest.raises(TypeError, match=r"autorest_mode.*autoreset_mode"):
        Pool(counters(), autorest_mode="SameStep")


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("workers", -1),
        ("workers", 1.5),
        ("workers", "all"),
        ("context", "thread"),
        ("autoreset_mode", "Sometimes"),
        ("observation_mode", "similar"),
    ],
)
def test_a_bad_option_is_named_before_any_environment_is_built(option, value):
    with pytest.raises(ValueError, match=option):
        Pool(counters(on_init=break_down), **{option: value})


def test_a_pool_needs_an_environment():
    with pytest.raises(ValueError, match=r"env_fns|environment"):
        Pool([])


def test_environments_in_place_of_factories_are_refused(transport):
    with pytest.raises(TypeError, match=r"callable|function|factor"):
        Pool([Counter(), Counter()], **transport)


@pytest.mark.parametrize("kind", ["observation", "action"])
def test_the_environment_whose_space_differs_is_named(kind, transport):
    env_fns = [*counters(3), lambda: Counter(**{f"{kind}_space": spaces.Box(0, 1, (3,))})]
    with pytest.raises(RuntimeError, match=rf"(?is)(?=.*{kind}.space).*environment 3"):
        Pool(env_fns, **transport)
