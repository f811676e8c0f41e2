"""Observations arrive whole, in the space's dtype, in memory that the caller may keep."""

import numpy as np
import pytest
from gymnasium import spaces

from stepwell import Pool
from tests.support.compare import assert_identical
from tests.support.envs import T, Words, counters, noop
from tests.support.reference import assert_matches_sync, tour

VECTOR = spaces.Box(0, 99, (2,))


def vector(value):
    return np.full(2, value, np.float32)


def graph(size):
    return spaces.GraphInstance(np.full((size, 2), size, np.float32), None, None)


# name: (the space, its value of a given size)
VARIABLE_SIZE = {
    "Graph": (spaces.Graph(VECTOR, None), graph),
    "Sequence": (spaces.Sequence(VECTOR), lambda size: (vector(size),) * size),
    "stacked Sequence": (spaces.Sequence(VECTOR, stack=True), lambda size: graph(size).nodes),
    "OneOf": (
        spaces.OneOf([spaces.Discrete(99), VECTOR]),
        lambda size: (1, vector(size)) if size % 2 else (0, size),
    ),
    "Text": (spaces.Text(99, min_length=0), lambda size: "x" * size),
    "custom": (Words(), lambda size: f"fetch {size} keys"),
}


@pytest.mark.parametrize("name", VARIABLE_SIZE)
def test_a_variable_size_leaf_travels_beside_a_fixed_one(name, mode, transport):
    space, of_size = VARIABLE_SIZE[name]
    env_fns = counters(
        observation_space=spaces.Dict(fixed=VECTOR, varying=space),
        observe=lambda env: {"fixed": vector(env.t), "varying": of_size(env.t + env.index)},
    )
    assert_matches_sync(env_fns, tour(4), mode, transport)


def test_messages_far_larger_than_a_pipe_arrive_whole(transport):
    env_fns = counters(
        observation_space=Words(),
        action_space=Words(),
        observe=lambda env: "".join(env.actions[-1:]),
        inform=lambda env: {"echo": env.actions[-1:]},
    )
    with Pool(env_fns, **transport) as pool:
        pool.reset()
        for size in (3_000_000, 5):
            words = tuple(letter * size for letter in "abcd")
            batch = pool.step(words)
            # Compared apart from the assertion, which would otherwise print the strings.
            intact = batch.obs == words and [i["echo"][0] for i in batch.info_list] == list(words)
            assert intact


def test_the_ending_survives_an_environment_that_reuses_its_buffers(transport):
    def allocate(env):
        env.buffer = np.zeros(3, np.float32)
        env.info = {"buffer": env.buffer, "nested": {}}

    def observe(env):
        env.buffer[T] = env.info["t"] = env.info["nested"]["t"] = env.t
        return env.buffer

    env_fns = counters(length=2, on_init=allocate, observe=observe, inform=lambda env: env.info)
    with Pool(env_fns, autoreset_mode="SameStep", **transport) as pool:
        pool.reset()
        first, ending, _ = (pool.step(noop()) for _ in range(3))

    final = ending.infos["final_info"]
    assert [obs[T] for obs in ending.infos["final_obs"]] == [2] * 4
    assert final["t"].tolist() == final["nested"]["t"].tolist() == [2] * 4
    assert final["buffer"][:, T].tolist() == [2] * 4
    assert ending.obs[:, T].tolist() == ending.infos["buffer"][:, T].tolist() == [0] * 4
    assert [info["final_info"]["buffer"][T] for info in ending.info_list] == [2] * 4
    assert first.obs[:, T].tolist() == [1] * 4


def test_kept_results_outlast_later_steps_and_the_pool(transport):
    env_fns = counters(
        length=10,
        observation_space=spaces.Dict(outer=spaces.Dict(inner=VECTOR)),
        observe=lambda env: {"outer": {"inner": vector(env.t)}},
        pay=lambda env: env.t,
        inform=lambda env: {"t": env.t},
    )
    with Pool(env_fns, **transport) as pool:
        pool.reset()
        batches = [pool.step(noop()) for _ in range(10)]
    for t, batch in enumerate(batches, start=1):
        assert batch.obs["outer"]["inner"].tolist() == [[t, t]] * 4
        assert batch.rewards.tolist() == batch.infos["t"].tolist() == [t] * 4
        assert batch.terminated.tolist() == [t == 10] * 4


def test_the_caller_may_overwrite_its_results(transport):
    with Pool(counters(length=2), **transport) as pool:
        pool.reset()
        batch = pool.step(noop())
        batch.obs[:], batch.terminated[:], batch.valid[:] = -1, True, False
        batch = pool.step(noop())
    assert batch.obs[:, T].tolist() == [2] * 4
    assert batch.valid.all()


def test_without_copying_observations_are_still_readable_after_close(transport):
    with Pool(counters(), copy=False, **transport) as pool:
        pool.reset()
        obs = pool.step(noop()).obs
    assert obs.tolist() == [[index, 0, 1] for index in range(4)]


def test_without_copying_everything_but_observations_still_belongs_to_the_caller(transport):
    env_fns = counters(length=1, inform=lambda env: {"t": env.t})
    with Pool(env_fns, copy=False, **transport) as pool:
        pool.reset()
        batch = pool.step(noop())
        pool.step(noop())
    assert batch.rewards.tolist() == batch.infos["t"].tolist() == [1] * 4
    assert batch.terminated.all()
    assert batch.valid.all()


def test_without_copying_a_view_lasts_while_other_environments_work(transport):
    with Pool(counters(), copy=False, **transport) as pool:
        pool.reset()
        obs = pool.step(noop(1), [0]).obs
        pool.step(noop(3), [1, 2, 3])
        pool.step(noop(1), [1])
        assert obs.tolist() == [[0, 0, 1]]


@pytest.mark.parametrize(
    "value",
    [np.full(3, 0.1), [0.1, 0.1, 0.1], np.full(6, 0.1, np.float32)[::2]],
    ids=["float64", "list", "strided"],
)
def test_the_batch_has_the_dtype_of_the_space(value, transport):
    with Pool(counters(observe=lambda env: value), **transport) as pool:
        assert_identical(pool.reset().obs, np.full((4, 3), 0.1, np.float32))
        assert_identical(pool.step(noop()).obs, np.full((4, 3), 0.1, np.float32))


@pytest.mark.parametrize("shape", [(), (1,), (4,), (2, 3)], ids=str)
@pytest.mark.parametrize("t", [0, 1], ids=["reset", "step"])
def test_an_observation_of_the_wrong_shape_names_its_environment(shape, t, transport):
    def observe(env):
        return np.zeros(shape if (env.index, env.t) == (2, t) else 3, np.float32)

    with Pool(counters(observe=observe), **transport) as pool:
        if t == 1:
            pool.reset()
        with pytest.raises(ValueError, match="environment 2"):
            pool.step(noop()) if t == 1 else pool.reset()


def test_a_wrong_shape_is_not_broadcast_even_if_every_environment_agrees(transport):
    env_fns = counters(
        observation_space=spaces.Dict(position=VECTOR),
        observe=lambda env: {"position": np.zeros(1, np.float32)},
    )
    with (
        Pool(env_fns, **transport) as pool,
        pytest.raises(ValueError, match=r"environment \d: its observation"),
    ):
        pool.reset()
