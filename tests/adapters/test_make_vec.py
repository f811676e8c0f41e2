"""`make_vec` builds what Gymnasium's does, in parallel by default."""

import os
from contextlib import closing
from functools import partial

import gymnasium as gym
import pytest
from gymnasium.envs.registration import EnvSpec, VectorizeMode

import stepwell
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
        assert repr(envs) == "AsyncVectorEnv(Pendulum-v1, num_envs=3)"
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
