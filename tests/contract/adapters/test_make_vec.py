"""`make_vec` builds what Gymnasium's does, in parallel where that is safe."""

import copy
import os
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec, VectorizeMode

import stepwell
from tests.contract.adapters.peers import assert_caught_alike
from tests.support.compare import assert_identical
from tests.support.envs import Counter
from tests.support.reference import assert_same_run, tour
from tests.support.scripts import run_python

COUNTER = EnvSpec("Counter-v0", entry_point=Counter)


def runs_in_the_caller(envs):
    return envs.call("run", lambda env: os.getpid())[0] == os.getpid()


def test_the_default_is_parallel():
    with (
        stepwell.make_vec("Acrobot-v1", 3) as engine,
        closing(gym.make_vec("Acrobot-v1", 3)) as reference,
    ):
        assert type(engine) is stepwell.AsyncVectorEnv
        assert_same_run(engine, reference, tour(3, steps=30))


@pytest.mark.parametrize(
    ("name", "in_the_caller"),
    [(None, False), ("async", False), ("sync", True), (VectorizeMode.SYNC, True)],
)
def test_only_sync_mode_runs_in_the_caller(name, in_the_caller):
    with stepwell.make_vec(COUNTER, vectorization_mode=name) as envs:
        assert envs.num_envs == 1
        assert runs_in_the_caller(envs) == in_the_caller


def test_a_native_vector_env_is_left_to_gymnasium():
    with (
        closing(stepwell.make_vec("CartPole-v1", 3, "vector_entry_point")) as envs,
        closing(gym.make_vec("CartPole-v1", 3, "vector_entry_point")) as original,
    ):
        assert (type(envs), envs.num_envs) == (type(original), 3)


def test_wrappers_keywords_and_options_all_take_effect(mode, transport):
    wrappers = [
        partial(gym.wrappers.TransformReward, func=lambda reward: reward + 1),
        partial(gym.wrappers.TransformReward, func=lambda reward: reward * 3),
    ]
    keywords = {"wrappers": wrappers, "g": 1.6, "max_episode_steps": 5}
    options = {"autoreset_mode": mode}
    with (
        stepwell.make_vec("Pendulum-v1", 3, None, options | transport, **keywords) as engine,
        closing(gym.make_vec("Pendulum-v1", 3, "sync", options, **keywords)) as reference,
    ):
        assert assert_same_run(engine, reference, tour(3)) > 0


def test_the_spec_names_the_id_and_builds_the_same_again():
    with (
        stepwell.make_vec("Pendulum-v1", 3, "sync", g=1.6) as envs,
        stepwell.make_vec(envs.spec) as again,
    ):
        assert envs.spec.id == "Pendulum-v1"
        assert repr(envs) == "SyncVectorEnv(Pendulum-v1, num_envs=3)"
        assert again.get_attr("g") == (1.6,) * 3
    assert "g" not in gym.spec("Pendulum-v1").kwargs


def test_an_id_may_name_the_module_that_registers_it(tmp_path, monkeypatch):
    (tmp_path / "registers_on_import.py").write_text(
        "import gymnasium\n"
        "gymnasium.register('Imported-v0', 'tests.support.envs:Counter', kwargs={'index': 8})\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    try:
        with stepwell.make_vec("registers_on_import:Imported-v0", 2) as envs:
            assert envs.get_attr("index") == (8, 8)
    finally:
        gym.registry.pop("Imported-v0", None)


def test_a_mistyped_id_gets_the_suggestion_of_gymnasium():
    with pytest.raises(gym.error.NameNotFound, match="CartPole"):
        stepwell.make_vec("CartPol-v1", 2)


def test_an_unknown_mode_is_refused():
    with pytest.raises(ValueError, match="threads"):
        stepwell.make_vec("CartPole-v1", 2, "threads")


NATIVE = gym.spec("CartPole-v1").vector_entry_point


def test_an_id_with_only_a_native_vector_env_gets_that():
    spec = EnvSpec("OnlyNative-v0", vector_entry_point=NATIVE, max_episode_steps=9)
    with closing(stepwell.make_vec(spec, 3)) as ours, closing(gym.make_vec(spec, 3)) as peer:
        assert (type(ours), ours.spec) == (type(peer), peer.spec)
        assert_identical(ours.reset(seed=0), peer.reset(seed=0))


def test_an_id_with_both_entry_points_gives_gymnasiums_numbers():
    def run(make_vec):
        with closing(make_vec("CartPole-v1", 3)) as envs:
            return envs.reset(seed=0), [envs.step(np.ones(3, int))[0].copy() for _ in range(30)]

    assert_identical(run(stepwell.make_vec), run(gym.make_vec))
    with stepwell.make_vec("CartPole-v1", 3, vector_kwargs={"workers": 1}) as envs:
        assert envs.pool.num_envs == 3


@dataclass(frozen=True)
class Settings:
    value: object


class Frozen(NamedTuple):
    value: object


def local_function():
    return lambda env: env


SHARED = {
    "dict": {"level": 1},
    "list in a tuple": (1, ["opponent"]),
    "array": np.zeros(3),
    "object": SimpleNamespace(level=1),
    "bound method": {"level": 1}.get,
    "closure": local_function(),
    "partial of a list": partial(Counter, []),
    "list in a frozen dataclass": Settings([]),
}
CONSTANT = {
    "numbers and text": (1, 2.5, "a", b"b", None, np.float32(1), frozenset({1})),
    "path, enum and dtype": (Path("maps"), VectorizeMode.SYNC, np.dtype(int), np.uint8),
    "library's code": (Counter, partial(gym.wrappers.TimeLimit, max_episode_steps=3)),
    "frozen records": (Settings(1), Frozen(2)),
}


@pytest.mark.parametrize("name", SHARED)
def test_an_argument_that_can_change_is_not_copied(name, caplog):
    options = {"autoreset_mode": "SameStep"}
    with stepwell.make_vec(COUNTER, 2, None, options, index=0, length=SHARED[name]) as envs:
        assert all(env.unwrapped.length is SHARED[name] for env in envs.envs)
    (message,) = caplog.messages
    assert "'length'" in message
    assert 'vectorization_mode="async"' in message


def test_constant_arguments_go_to_workers(caplog):
    with stepwell.make_vec(COUNTER, length=tuple(CONSTANT.values())) as envs:
        assert not runs_in_the_caller(envs)
    assert not caplog.messages


@pytest.mark.parametrize("choice", [("async", None), (None, {"on_failure": "restart"})], ids=str)
def test_a_mode_or_an_option_asks_for_workers(choice, caplog):
    with stepwell.make_vec(COUNTER, 1, *choice, length=[]) as envs:
        assert not runs_in_the_caller(envs)
    assert not caplog.messages


SCRIPT = """
import functools, gymnasium as gym, numpy as np, stepwell
from gymnasium.envs.registration import WrapperSpec
from tests.support.envs import Counter

PAY = 1.0

class Mine(Counter):
    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, PAY, *rest

class Pays(gym.RewardWrapper):
    def reward(self, reward):
        return PAY

def pay(_):
    return PAY

gym.register("Class-v0", Mine)
gym.register("Name-v0", "__main__:Mine")
gym.register("Kwargs-v0", Counter, kwargs={"pay": pay})
gym.register("Wrapped-v0", Counter, additional_wrappers=(WrapperSpec("Pays", "__main__:Pays", {}),))
gym.register("Plain-v0", Counter)
transform = functools.partial(gym.wrappers.TransformReward, func=pay)
cases = [(f"{name}-v0", {}) for name in ("Class", "Name", "Kwargs", "Wrapped")]
cases += [("Plain-v0", {"wrappers": [it]}) for it in (Pays, transform)]
cases += [("Plain-v0", {"pay": pay})]
for name, arguments in cases:
    PAY = 1.0
    with stepwell.make_vec(name, 2, **arguments) as envs:
        envs.reset()
        PAY = 7.0
        print(envs.step(np.zeros(2, int))[1].tolist())
"""


def test_code_of_the_script_sees_its_globals_change(tmp_path):
    assert run_python("-c", SCRIPT, cwd=tmp_path) == ["[7.0, 7.0]"] * 7


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((Counter,), "EnvSpec"),
        (("CartPole-v9",), "v9"),
        (("no_such_module:Maze-v0",), "no_such_module"),
        ((COUNTER, 0, "sync"), "at least one"),
        ((COUNTER, 2, "vector_entry_point"), "vector entry point"),
        ((EnvSpec("OnlyNative-v0", vector_entry_point=NATIVE), 2, "async"), "vector_entry_point"),
    ],
    ids=["a class", "version", "module", "no environments", "no native one", "only a native one"],
)
def test_a_mistake_is_caught_as_in_gymnasium(arguments, words):
    assert_caught_alike(lambda make: make(*arguments), stepwell.make_vec, gym.make_vec, words)


@pytest.mark.parametrize(
    ("name", "keyword"), [("async", {"on_failure": "replay"}), ("sync", {"shared_memory": False})]
)
def test_an_option_given_as_a_keyword_is_pointed_to_vector_kwargs(name, keyword):
    with pytest.raises(TypeError) as caught:
        stepwell.make_vec("Pendulum-v1", 1, name, **keyword)
    assert f"vector_kwargs={keyword}" in str(caught.value)


def test_an_environment_keeps_a_keyword_that_is_named_like_an_option():
    spec = EnvSpec("Own-v0", entry_point=lambda workers: Counter(workers))
    with stepwell.make_vec(spec, 2, "sync", workers=7) as envs:
        assert [env.unwrapped.index for env in envs.envs] == [7, 7]


def test_an_environment_cannot_change_the_arguments_of_its_spec():
    spec = EnvSpec("Own-v0", lambda maps: Counter(maps.pop()), kwargs={"maps": [1, 2]})
    for make_vec in (gym.make_vec, stepwell.make_vec):
        with closing(make_vec(spec, 2, "sync")) as envs:
            assert (envs.get_attr("index"), spec.kwargs) == ((2, 1), {"maps": [1, 2]})


def test_sync_mode_can_be_copied_and_reset_by_name():
    def use(envs):
        with closing(envs):
            first = envs.call("reset", seed=1)
            with closing(copy.deepcopy(envs)) as twin:
                return first, [twin.step(np.ones(2, int)) for _ in range(30)]

    # Not from Gymnasium's make_vec, whose result holds a generator in 1.2 and can't be copied.
    peer = gym.vector.SyncVectorEnv([partial(gym.make, "CartPole-v1")] * 2)
    assert_identical(use(stepwell.make_vec("CartPole-v1", 2, "sync")), use(peer))
