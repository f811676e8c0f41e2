"""Frames copied in C equal those of the twin."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepwell._buffers import frames
from stepwell._native import _extension
from tests.support.compare import assert_identical


def some_rows(data, length, count):
    start = data.draw(st.integers(0, length - count))
    scattered = data.draw(st.permutations(range(length)))[:count]
    return data.draw(st.sampled_from([slice(start, start + count), scattered]))


@given(data=st.data(), count=st.integers(1, 4), frame=st.integers(0, 9))
def test_both_copy_the_same_rows_and_no_others(data, count, frame):
    rng = np.random.default_rng(frame)
    rows, positions = some_rows(data, 5, count), some_rows(data, 7, count)
    gates = None, rng.integers(2, size=5).astype(bool), (rng.integers(2, size=(5, 3)) << 56)[:, 1]
    kinds = [((), "?", 1), ((3,), "f", 2), ((2, 3), "B", 4), ((0,), "d", 3), ((2,), ">u2", 2)]
    sources = [
        (rng.integers(1, 9, (5, *shape)).astype(code), depth) for shape, code, depth in kinds
    ]
    results = []
    for module in frames, _extension:
        columns = [
            (column, np.zeros((depth, 7, *column.shape[1:]), column.dtype), gate)
            for column, depth in sources
            for gate in gates
        ]
        module.copy_frame(tuple(columns), rows, positions, frame)
        results.append([target for _, target, _ in columns])
    assert_identical(*results)
    assert_identical(results[0][3][frame % 2, positions], sources[1][0][rows])
    assert np.count_nonzero(results[0][3]) == 3 * count


COLUMN, FRAMES = np.zeros((2, 3)), np.zeros((4, 2, 3))


@pytest.mark.parametrize(
    ("columns", "rows", "positions"),
    [
        ([(COLUMN, FRAMES, None)], [2], [0]),
        ([(COLUMN, FRAMES, None)], [0], [-1]),
        ([(COLUMN, FRAMES, None)], [0, 1], [0]),
        ([(COLUMN, FRAMES, None)], slice(None, None, -1), slice(None)),
        ([(COLUMN, FRAMES[:, :, :2].copy(), None)], [0], [0]),
        ([(COLUMN, FRAMES[:0], None)], [0], [0]),
        ([(COLUMN, FRAMES, np.zeros(1))], [1], [1]),
        ([(COLUMN, FRAMES, None), (COLUMN[:1], FRAMES, None)], [1], [1]),
        ([(COLUMN.astype(object), FRAMES, None)], [0], [0]),
    ],
)
def test_c_refuses_what_would_leave_the_arrays(columns, rows, positions):
    with pytest.raises((IndexError, ValueError)):
        _extension.copy_frame(tuple(columns), rows, positions, 0)
