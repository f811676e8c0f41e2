"""Dividing environments, and lists of their ids, between workers."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepwell._pool.partition import Partition


def test_blocks_are_contiguous_and_differ_in_size_by_one_at_most():
    for num_envs in range(1, 20):
        for workers in range(1, num_envs + 1):
            partition = Partition(num_envs, workers)
            sizes = [len(block) for block in partition.blocks]
            assert len(sizes) == workers
            assert max(sizes) - min(sizes) <= 1
            assert [it for block in partition.blocks for it in block] == list(range(num_envs))
            assert partition.worker_of == np.repeat(range(workers), sizes).tolist()


@given(order=st.permutations(range(7)), count=st.integers(1, 7), workers=st.integers(1, 7))
def test_ids_rows_and_positions_name_the_same_environments(order, count, workers):
    ids, partition = order[:count], Partition(7, workers)
    subset = partition.select(ids)
    assert subset.env_ids == subset.array.tolist() == np.arange(7)[subset.where].tolist() == ids
    assert sorted(it for part in subset.parts for it in part.env_ids) == sorted(ids)
    for part, where, values in zip(subset.parts, subset.positions, subset.split(ids), strict=True):
        block = partition.blocks[part.worker]
        assert part.env_ids == [block[row] for row in part.rows or range(len(block))]
        assert part.env_ids == [ids[position] for position in part.positions]
        assert part.env_ids == values == subset.array[where].tolist()


def test_only_a_whole_block_in_order_has_no_list_of_rows():
    subset = Partition(6, 3).select([0, 1, 3, 2, 5])
    assert [part.rows for part in subset.parts] == [None, [1, 0], [1]]


def test_a_run_of_ids_is_a_slice_so_that_it_can_be_read_without_a_copy():
    assert Partition(6, 2).select([2, 3, 4]).where == slice(2, 5)


@pytest.mark.parametrize("form", [list, tuple, iter, np.array, dict.fromkeys])
def test_any_iterable_of_integers_selects(form):
    assert Partition(4, 2).select(form([3, np.int8(0)])).env_ids == [3, 0]


def test_a_subset_outlives_changes_to_the_callers_list_and_cannot_be_changed():
    partition, ids = Partition(4, 2), [3, 0]
    subset = partition.select(ids)
    ids[0] = 1
    assert (subset.env_ids, partition.select(ids).env_ids) == ([3, 0], [1, 0])
    assert not subset.array.flags.writeable


def test_subsets_are_remembered_but_not_without_limit():
    partition = Partition(2000, 2)
    first = partition.select([0])
    assert partition.select(np.array([0])) is first
    for env_id in range(1, 2000):
        partition.select([env_id])
    assert partition.select([0]) is first
    for start in range(300):
        partition.select(range(start, 2000))
    assert partition.select([0]) is not first


@pytest.mark.parametrize(
    ("ids", "words"),
    [
        ([], "empty"),
        ([4], "no environment 4"),
        ([-1], "no environment -1"),
        ([1, 1], "1 twice"),
        ([True, False], "flatnonzero"),
        (np.array([True, False]), "flatnonzero"),
        ([1.0, 0.0], "integers"),
        (1, "integers"),
        (np.array([[1, 0]]), "integers"),
    ],
    ids=repr,
)
def test_bad_ids_are_refused_even_if_equal_to_good_ones(ids, words):
    partition = Partition(4, 2)
    partition.select([1, 0])
    with pytest.raises(ValueError, match=words):
        partition.select(ids)
