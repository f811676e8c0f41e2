"""Where one of Gymnasium's classes raises, the same `except` clause catches Stepwell's error."""

import copy
import os
import pickle
import signal
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import stepwell
from tests.contract.adapters.forms import BOX
from tests.contract.adapters.peers import assert_caught_alike, forked
from tests.support.envs import Counter, counters, noop

# Gymnasium's asynchronous class leaves its queue's thread and semaphores to the collector.
pytestmark = pytest.mark.may_hold

NESTED = spaces.Dict(arm=BOX, pair=spaces.Tuple([spaces.Discrete(2)] * 2))
ARM, PAIR = np.zeros((2, 2)), (noop(2), noop(2))


def stepping(actions):
    return lambda envs: envs.step(actions)


def resetting(seed=None, **options):
    return lambda envs: envs.reset(seed=seed, options=dict(options) or None)


# name: (the call, words that the message holds)
MISTAKES = {
    "missing key": (stepping({"arm": ARM}), "pair"),
    "short tuple": (stepping({"arm": ARM, "pair": PAIR[:1]}), "pair"),
    "list of dicts": (stepping([{"arm": ARM[0], "pair": (0, 0)}] * 2), "a batch at each leaf"),
    "array for a dict": (stepping(ARM), "nested like"),
    "None": (stepping(None), "nested like"),
    "bare action": (stepping({"arm": 0, "pair": PAIR}), "each of 2 environments"),
    "array without axes": (stepping({"arm": np.array(0), "pair": PAIR}), "each of 2 environments"),
    "too few seeds": (resetting([1]), "seed"),
    "negative seed": (resetting(-5), "seed"),
    "fractional seed": (resetting(0.5), "seed"),
    "fractional seeds": (resetting([0.5, 0.5]), "seed"),
    "too few seeds for a mask": (resetting([1], reset_mask=np.ones(2, bool)), "seed"),
    "mask as a list": (resetting(reset_mask=[True, True]), "reset_mask"),
    "mask of ints": (resetting(reset_mask=np.ones(2, int)), "reset_mask"),
    "long mask of ints": (resetting(reset_mask=np.ones(3, int)), "reset_mask"),
    "empty mask": (resetting(reset_mask=np.zeros(2, bool)), "reset_mask"),
    "too few values": (lambda envs: envs.set_attr("goal", [1]), "values"),
    "missing attribute": (lambda envs: envs.get_attr("gaol"), "gaol"),
    "no name": (lambda envs: envs.call(), "name"),
}


@pytest.mark.filterwarnings("ignore:.*ERROR:UserWarning")
@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_caught_as_in_gymnasium_and_changes_nothing(name):
    mistake, words = MISTAKES[name]
    env_fns = counters(2, action_space=NESTED)
    with (
        stepwell.SyncVectorEnv(env_fns) as ours,
        closing(gym.vector.SyncVectorEnv(env_fns)) as in_turn,
        forked(gym.vector.AsyncVectorEnv, env_fns) as parallel,
    ):
        ours.reset()
        for peer in (in_turn, parallel):
            peer.reset()
            assert_caught_alike(mistake, ours, peer, words)
        assert ours.step({"arm": ARM, "pair": PAIR})[0].tolist() == [[0, 0, 1], [1, 0, 1]]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"env_fns": []}, "empty"),
        ({"env_fns": [Counter()]}, "function"),
        ({"env_fns": [Counter, partial(Counter, action_space=BOX)]}, "action spaces"),
        ({"env_fns": [Counter, partial(Counter, observation_space=BOX)]}, "observation spaces"),
        ({"observation_mode": "similar"}, "observation_mode"),
        ({"observation_mode": (1, 2)}, "observation_mode"),
        ({"autoreset_mode": "Sometimes"}, "autoreset_mode"),
        ({"colour": "red"}, "colour"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_argument_is_caught_as_in_gymnasium(arguments, words):
    def build(kind):
        kind(**{"env_fns": [Counter], **arguments})

    assert_caught_alike(build, stepwell.SyncVectorEnv, gym.vector.SyncVectorEnv, words)


@pytest.mark.parametrize(
    ("space", "value"),
    [
        (spaces.Dict(arm=BOX), {}),
        (spaces.Tuple([BOX]), ()),
        (spaces.Box(0, 9, (2,), np.uint8), np.full(2, 0.5)),
        (BOX, np.zeros(3)),
    ],
    ids=["missing key", "short tuple", "lossy cast", "wrong shape"],
)
def test_a_bad_observation_is_caught_as_in_gymnasium(space, value, transport):
    def observe(env):  # Only one is bad, since the first error to arrive is the one raised.
        return env.observation_space.sample() if env.index else value

    env_fns = counters(2, observation_space=space, observe=observe)
    with (
        stepwell.AsyncVectorEnv(env_fns, **transport) as ours,
        closing(gym.vector.SyncVectorEnv(env_fns)) as peer,
    ):
        assert_caught_alike(resetting(), ours, peer, "environment 0: its observation")


def test_a_workers_death_is_caught_as_in_gymnasium():
    env_fns = counters(1, on_step=lambda env: os.kill(os.getpid(), signal.SIGKILL))
    with (
        stepwell.AsyncVectorEnv(env_fns) as ours,
        forked(gym.vector.AsyncVectorEnv, env_fns) as peer,
    ):
        ours.reset(), peer.reset()
        assert_caught_alike(stepping(noop(1)), ours, peer, "SIGKILL")


def test_the_death_of_an_idle_worker_is_caught_as_in_gymnasium():
    with (
        stepwell.AsyncVectorEnv(counters(1)) as ours,
        forked(gym.vector.AsyncVectorEnv, counters(1)) as peer,
    ):
        ours.reset(), peer.reset()
        os.kill(ours.pool.map(lambda env: os.getpid())[0], signal.SIGKILL)
        peer.processes[0].kill()
        peer.processes[0].join()
        assert_caught_alike(stepping(noop(1)), ours, peer, "SIGKILL")


def test_a_copy_of_parallel_environments_is_refused_with_the_remedy():
    # Not tried on Gymnasium's class, whose half-made copy closes its descriptors a second time.
    with stepwell.AsyncVectorEnv(counters(1), workers=0) as envs:
        with pytest.raises(TypeError, match="SyncVectorEnv can"):
            copy.deepcopy(envs)
        envs.reset()


def test_an_error_of_several_types_reads_plainly_and_can_be_pickled():
    with stepwell.SyncVectorEnv(counters(2, action_space=NESTED)) as envs:
        envs.reset()
        with pytest.raises(KeyError, match=r"^actions\['pair'\]") as caught:
            envs.step({"arm": ARM})
    again = pickle.loads(pickle.dumps(caught.value))
    assert (type(again), str(again)) == (caught.type, str(caught.value))
    assert isinstance(again, ValueError)
    assert isinstance(again, stepwell.StepwellError)
