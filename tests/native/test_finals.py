"""Final observations read in C equal those of the twin."""

import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepwell._buffers import finals
from stepwell._native import _extension
from tests.support.compare import assert_identical

BOTH = pytest.mark.parametrize("module", [finals, _extension], ids=["twin", "C"])
OBSERVATIONS = [np.ones(2), np.ones((1, 1)), [1, 2], (), {"a": 1}, "text", 3, None]


@given(
    present=st.lists(st.booleans(), min_size=1, max_size=9).map(np.array),
    shape=st.sampled_from([(), (1,), (3,), (2, 3), (0,)]),
    code=st.sampled_from([*"?bBhHiIlLqQefd", ">f4"]),
)
def test_both_read_the_same_endings_into_memory_of_their_own(present, shape, code):
    array = np.random.default_rng(0).integers(0, 3, (len(present), *shape)).astype(code)
    expected = finals.read_endings(array, present)
    endings = _extension.read_endings(array, present)
    array[...] = 0

    assert [position for position, _ in endings] == np.flatnonzero(present).tolist()
    assert_identical(endings, expected)


@given(st.lists(st.tuples(st.integers(0, 3), st.sampled_from(OBSERVATIONS)), max_size=5))
def test_both_add_the_same_columns(endings):
    columns, infos, expected = {"x": np.ones(4)}, {"final_info": 0}, {"final_info": 0}
    finals.add_final_columns(expected, endings, columns, 4)
    _extension.add_final_columns(infos, endings, columns, 4)

    assert list(infos) == list(expected)
    assert infos["final_info"] is columns
    assert list(map(id, infos["final_obs"])) == list(map(id, expected["final_obs"]))
    assert_identical(infos["_final_obs"], expected["_final_obs"])
    assert_identical(infos["_final_info"], expected["_final_info"])
    assert not np.shares_memory(infos["_final_obs"], infos["_final_info"])


@BOTH
def test_a_position_beyond_the_batch_is_an_error_that_adds_nothing(module):
    infos = {}
    with pytest.raises(IndexError):
        module.add_final_columns(infos, [(0, "a"), (2, "b")], {}, 2)
    assert infos == {}


def test_no_reference_is_gained_or_lost():
    array, present, columns = np.ones((3, 2), np.float32), np.array([True, False, True]), {}
    observation = np.ones(2)
    watched = array, array.dtype, present, present.dtype, np.dtype(object), columns, observation
    before = list(map(sys.getrefcount, watched))

    for _ in range(100):
        endings = [*_extension.read_endings(array, present), (2, observation), (2, observation)]
        _extension.add_final_columns({}, endings, columns, 3)
    (_, first), *_ = endings
    del endings, _

    assert sys.getrefcount(first) == 2
    del first
    assert list(map(sys.getrefcount, watched)) == before
