"""`state_dict` and `load_state_dict`, through Gymnasium's vector wrappers."""

import json
import threading

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import VectorWrapper
from gymnasium.wrappers import vector

import stepwell
from stepwell._pool.state_dicts.wrappers import _KINDS
from tests.support.compare import assert_identical
from tests.support.stateful import pendulum, started, torques, with_curriculum

RECORDED = [vector.RecordEpisodeStatistics]
ALL = [
    *RECORDED,
    vector.ClipAction,
    vector.NormalizeObservation,
    lambda envs: vector.DtypeObservation(envs, np.float64),
    vector.NormalizeReward,
    vector.DictInfoToList,
]


@pytest.fixture
def build():
    built = []

    def build(wrappers=ALL, count=3, **options):
        options = {"workers": 0, "journal": True, "carry": "lifetime", **options}
        envs = stepwell.AsyncVectorEnv([with_curriculum] * count, **options)
        built.append(envs)
        for wrapper in wrappers:
            envs = wrapper(envs)
        return envs

    yield build
    for envs in built:
        envs.close()


def steps(envs, count, seed=None):
    """What the steps return, less the times that episodes took."""
    seen = [] if seed is None else [envs.reset(seed=seed)]
    seen += [envs.step(torques(step, envs.num_envs)) for step in range(count)]
    for *_, infos in seen:
        for info in infos if isinstance(infos, list) else [infos]:
            info.get("episode", {}).pop("t", None)
    return seen


@pytest.mark.parametrize("count", [0, 11, 12, 14])
def test_another_stack_goes_on_alike(count, build, transport):
    envs, other = build(**transport), build(**transport)
    obs = steps(envs, count, seed=0)[-1][0]
    state = json.loads(json.dumps(stepwell.state_dict(envs)))
    assert_identical(stepwell.load_state_dict(other, state), obs)
    assert_identical(steps(other, 20), steps(envs, 20))


def test_an_episode_is_reported_whole_with_its_age(build):
    envs, other = build(RECORDED), build(RECORDED)
    steps(envs, 10, seed=0)
    envs.episode_start_times -= 1000
    stepwell.load_state_dict(other, stepwell.state_dict(envs))
    episode = other.step(torques(0, 3))[-1]["episode"]
    assert (episode["l"].tolist(), other.episode_count, len(other.return_queue)) == ([5] * 3, 6, 6)
    assert (episode["t"] // 100).tolist() == [10] * 3


def test_a_bare_pool_returns_its_observations():
    with started(pendulum) as pool, started(pendulum, 1) as other:
        assert_identical(stepwell.load_state_dict(other, stepwell.state_dict(pool)), pool.observe())


def cut(part):
    return lambda state: {**state, part: state[part][:400]}


def altered(part):
    return lambda state: {**state, part: state[part][:200] + "AAAA" + state[part][204:]}


@pytest.mark.parametrize(
    "damage",
    [
        *(change(part) for change in (cut, altered) for part in ("pool", "wrappers")),
        lambda state: {"pool": state["pool"]},
        lambda state: {"pool": state["wrappers"], "wrappers": state["pool"]},
        lambda state: {"envs": state},
        lambda state: None,
    ],
)
def test_a_damaged_state_changes_nothing(damage, build):
    source, envs, twin = build(), build(), build()
    for each, seed in (source, 1), (envs, 0), (twin, 0):
        steps(each, 7 + seed, seed)
    with pytest.raises(ValueError, match=r"^the state "):
        stepwell.load_state_dict(envs, damage(stepwell.state_dict(source)))
    assert_identical(steps(envs, 9), steps(twin, 9))


@pytest.mark.parametrize(
    ("theirs", "message"),
    [
        ({"wrappers": RECORDED}, "of the vector wrappers RecordEpisodeStatistics, and these are"),
        ({"count": 2}, "another form or shape"),
        ({"seeding": "episode"}, "of a pool with seeding episode"),
    ],
)
def test_a_state_of_another_kind_changes_nothing(theirs, message, build):
    source, envs, twin = build(**theirs), build(), build()
    for each, seed in (source, 1), (envs, 0), (twin, 0):
        steps(each, 7 + seed, seed)
    with pytest.raises(ValueError, match=message):
        stepwell.load_state_dict(envs, stepwell.state_dict(source))
    assert_identical(steps(envs, 9), steps(twin, 9))


class Mine(VectorWrapper):
    """Pays the mean of the rewards so far."""

    def __init__(self, envs):
        super().__init__(envs)
        self.seen = {"total": np.zeros(envs.num_envs), "count": 0}

    def step(self, actions):
        obs, rewards, *rest = self.env.step(actions)
        self.seen["total"] += rewards
        self.seen["count"] += 1
        return obs, self.seen["total"] / self.seen["count"], *rest


class Growing(vector.NormalizeReward):
    scale = 0

    def step(self, actions):
        obs, rewards, *rest = super().step(actions)
        self.scale += 1
        return obs, rewards * self.scale, *rest


@pytest.mark.parametrize("wrappers", [[Mine, *RECORDED, Mine], [Growing]])
def test_the_users_own_wrappers_go_on_alike(wrappers, build):
    envs, other = build(wrappers), build(wrappers)
    steps(envs, 7, seed=0)
    stepwell.load_state_dict(other, stepwell.state_dict(envs))
    assert_identical(steps(other, 9), steps(envs, 9))


def test_an_attribute_that_is_no_data_is_named_once(build):
    envs = build([Mine])
    envs.lock = threading.Lock()
    envs.reset(seed=0)
    with pytest.warns(stepwell.StateWarning, match=r"leaves out Mine\.lock") as caught:
        stepwell.state_dict(envs)
    assert (len(caught), caught[0].filename) == (1, __file__)
    assert stepwell.load_state_dict(envs, stepwell.state_dict(envs)) is None


def test_every_vector_wrapper_of_gymnasium_that_has_state_is_known():
    stateless = ("Clip", "Dict", "Dtype", "Filter", "Flatten", "Gray", "Human", "Res", "Transform")
    rest = {
        it for it in vector.__all__ if not it.startswith((*stateless, "Vectorize", "Jax", "Numpy"))
    }
    assert rest <= _KINDS.keys()


def test_mistakes_are_named(build):
    with pytest.raises(ValueError, match="state_dict needs a pool that was built with journal"):
        stepwell.state_dict(build(journal=False))
    with pytest.raises(TypeError, match=r"found a gymnasium\.vector.*SyncVectorEnv"):
        stepwell.state_dict(vector.ClipReward(gym.vector.SyncVectorEnv([pendulum]), 0, 1))
