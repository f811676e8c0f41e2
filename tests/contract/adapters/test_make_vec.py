"""`make_vec` builds what Gymnasium's does, in parallel by default."""

import copy
import os
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec, VectorizeMode

import stepwell
from tests.contract.adapters.peers import assert_caught_alike
from tests.support.compare import assert_identical
from tests.support.envs import Counter
from tests.support.reference import assert_same_run, tour

COUNTER = EnvSpec("Counter-v0", entry_point=Counter)


def runs_in_the_caller(envs):
    return envs.call("run", lambda env: os.getpid())[0] == os.getpid()


def test_the_default_is_parallel_even_for_an_id_with_a_native_vector_env():
    with (
        stepwell.make_vec("CartPole-v1", 3) as engine,
        closing(gym.make_vec("CartPole-v1", 3, "sync")) as reference,
    ):
        assert isinstance(engine, stepwell.AsyncVectorEnv)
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


def test_wrappers_keywords_and_options_all_take_effect(mode, quick_transport):
    wrappers = [
        partial(gym.wrappers.TransformReward, func=lambda reward: reward + 1),
        partial(gym.wrappers.TransformReward, func=lambda reward: reward * 3),
    ]
    keywords = {"wrappers": wrappers, "g": 1.6, "max_episode_steps": 5}
    options = {"autoreset_mode": mode}
    with (
        stepwell.make_vec("Pendulum-v1", 3, None, options | quick_transport, **keywords) as engine,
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


def test_the_other_default_is_logged_once_and_only_where_gymnasium_has_it(caplog):
    spec = EnvSpec("Both-v0", entry_point=Counter, vector_entry_point=NATIVE)
    stepwell.make_vec(spec, 1, "sync").close()
    stepwell.make_vec(spec, 1, vector_kwargs={"workers": 0}).close()
    assert caplog.messages == []
    for _ in range(2):
        stepwell.make_vec(spec).close()
    (message,) = caplog.messages
    assert "Both-v0" in message
    assert "vector_entry_point" in message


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
