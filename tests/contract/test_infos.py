"""Infos arrive intact, as masked columns or as a list, however irregular they are."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepwell import Pool
from tests.support import strategies
from tests.support.compare import assert_identical
from tests.support.envs import counters, noop, staggered


def reporting_pool(options):
    """A pool in which each environment reports its `goal` under the key "x"."""
    return Pool(counters(inform=lambda env: {"x": env.goal}), **options)


def report(pool, values):
    pool.set_attr("goal", list(values))
    return pool.reset()


def plain(value):
    """Python's own numbers, which unlike NumPy's compare without rounding."""
    return np.asarray(value).tolist() if isinstance(value, np.ndarray | np.generic) else value


def assert_intact(column, values):
    np.testing.assert_equal([plain(item) for item in column], [plain(item) for item in values])


def test_a_lone_info_is_masked_in_the_column_and_alone_in_the_list(transport):
    env_fns = counters(inform=lambda env: {"lives": 3} if env.index == 2 else {})
    with Pool(env_fns, **transport) as pool:
        pool.reset()
        batch = pool.step(noop())
    assert list(batch.info_list) == [{}, {}, {"lives": 3}, {}]
    mask = np.array([False, False, True, False])
    assert_identical(batch.infos, {"lives": np.array([0, 0, 3, 0]), "_lives": mask})


def test_empty_infos_are_separate_dicts(transport):
    with Pool(counters(), **transport) as pool:
        batch = pool.reset()
        batch.info_list[0]["mine"] = batch.infos["mine"] = 1
        assert batch.info_list[1] == {}
        batch = pool.step(noop())
    assert (batch.infos, list(batch.info_list)) == ({}, [{}] * 4)


@pytest.mark.parametrize(
    "values",
    [
        (0, 0.5, None, "text"),
        (np.zeros(0), np.ones(1), np.arange(2.0), np.arange(3.0)),
        (np.arange(2), np.full(2, 0.5), 7, np.ones((1, 2))),
        ({"a": 1}, 2, None, {"b": 0.5}),
        (2**53 + 1, 0.5, 2**70, True),
    ],
    ids=["mixed kinds", "ragged arrays", "arrays and a scalar", "dicts and scalars", "large ints"],
)
def test_irregular_values_arrive_intact_whichever_comes_first(values, transport):
    with reporting_pool(transport) as pool:
        for order in itertools.permutations(values):
            batch = report(pool, order)
            assert_intact(batch.infos["x"], order)
            assert batch.infos["_x"].all()
            assert_identical([info["x"] for info in batch.info_list], list(order))


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ((0, 1.0, 2.0, True), np.int64),
        ((0.5, 1, 2, 3), np.float64),
        ((np.float32(1), 0.5, 2, 0.25), np.float32),
        ((0, 0, 0, 0.5), np.float64),
        ((False, False, False, -0.0), np.float64),
        ((True, False, 2, 3), np.int64),
        ((np.float32(1), 0.5, 0.1, 0.2), np.float64),
        ((np.arange(2), np.arange(2), np.full(2, 0.5), np.ones(2)), np.float64),
        ((0, 1, "2", "3"), object),
        ((0.5, 0.5, None, None), object),
    ],
    ids=str,
)
def test_a_column_keeps_the_first_dtype_unless_that_loses_data(values, dtype, transport):
    with reporting_pool(transport) as pool:
        column = report(pool, values).infos["x"]
    assert column.dtype == dtype
    assert_intact(column, values)


def four(values):
    return st.lists(values, min_size=4, max_size=4)


@given(st.lists(four(strategies.any_number) | four(strategies.any_info_value), min_size=5))
def test_any_values_arrive_intact_in_a_column_that_packing_does_not_change(transport, rounds):
    with reporting_pool(transport) as pool, reporting_pool({"workers": 0}) as one_block:
        for values in rounds:
            batch = report(pool, values)
            assert_intact(batch.infos["x"], values)
            assert_identical(batch.infos, report(one_block, values).infos)
            assert_identical([info["x"] for info in batch.info_list], values)


def test_keys_need_not_be_strings(transport):
    with Pool(counters(inform=lambda env: {7: env.index}), **transport) as pool:
        assert_identical(pool.reset().infos, {7: np.arange(4), "_7": np.ones(4, bool)})


def test_an_info_is_read_before_the_environment_changes_it(transport):
    env_fns = counters(inform=lambda env: {"history": env.actions})
    with Pool(env_fns, **transport) as pool:
        pool.reset()
        batch = pool.step([1] * 4)
        pool.step([2] * 4)
    assert batch.infos["history"].tolist() == [[1]] * 4
    assert list(batch.info_list) == [{"history": [1]}] * 4


numbers = st.sampled_from([True, 3, 2**70, 0.5, np.float32(0.1), np.float64(2), np.uint8(7), None])


@given(script=st.lists(st.dictionaries(st.sampled_from("abc"), numbers), min_size=31, max_size=31))
def test_numbers_keep_their_types_however_keys_come_and_go(script, transport):
    def inform(env):
        return dict(script[(7 * env.index + 3 * env.episode + env.t) % 31])

    env_fns = staggered(inform=inform)
    plain = [make_env() for make_env in env_fns]
    with Pool(env_fns, autoreset_mode="SameStep", **transport) as pool:
        assert_identical(pool.reset().info_list, [env.reset()[1] for env in plain])
        for _ in range(9):
            batch, expected, finals = pool.step(noop()), [], []
            for env in plain:
                *_, terminated, _, info = env.step(0)
                finals.append(info if terminated else {})
                expected.append(env.reset()[1] if terminated else info)
            for columns, rows in (batch.infos, expected), (batch.infos.get("final_info"), finals):
                for key in "abc":
                    having = [row for row in range(4) if key in rows[row]]
                    assert np.flatnonzero((columns or {}).get(f"_{key}", [])).tolist() == having
                    assert (key in (columns or {})) == bool(having)
                    assert [columns[key][row] for row in having] == [
                        rows[row][key] for row in having
                    ]
            for info, own, final in zip(batch.info_list, expected, finals, strict=True):
                info.pop("final_obs", None)
                assert_identical((info.pop("final_info", {}), info), (final, own))
