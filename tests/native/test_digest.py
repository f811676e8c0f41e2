"""Digests folded in C equal those of the twin, and the sum that stored files were given."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepwell._buffers import digest
from stepwell._native import _extension

BOTH = pytest.mark.parametrize("module", [digest, _extension], ids=["twin", "C"])


@BOTH
@given(rows=st.permutations(range(4)), count=st.integers(1, 4), begun=st.integers(0, 4))
def test_a_digest_is_the_dot_product_of_its_rows_words(module, rows, count, begun):
    rng = np.random.default_rng(count)
    rows, values = rows[:count], rng.integers(1 << 64, size=4, dtype=np.uint64)
    of_step = values.view(np.uint32).reshape(4, 2), rng.integers(256, size=(4, 1), dtype=np.uint8)
    observations = rng.integers(1 << 32, size=(4, 9), dtype=np.uint32), np.zeros((4, 0), np.uint8)
    keys, expected = rng.integers(1 << 64, size=12, dtype=np.uint64), values.tolist()
    for row in rows:
        words = [int(word) for part in of_step + observations for word in part[row]]
        first = 3 * (row in rows[:begun])
        expected[row] = sum(map(int.__mul__, words[first:], keys[first:].tolist())) % (1 << 64)
    counts, begun = np.full(4, 7), dict.fromkeys(rows[:begun])
    module.fold_rows(values, of_step, observations, keys, rows, begun, counts)
    assert counts.tolist() == [7 + (row in rows) for row in range(4)]
    assert values.tolist() == expected


@pytest.mark.parametrize(
    ("shape", "keys", "row", "counts"),
    [
        ((2, 3), 3, 2, 2),
        ((2, 3), 3, -1, 2),
        ((2, 3), 2, 0, 2),
        ((1, 3), 3, 1, 2),
        ((2, 3), 3, 1, 1),
    ],
)
def test_c_refuses_what_would_leave_the_arrays(shape, keys, row, counts):
    values, part = np.zeros(2, np.uint64), np.zeros(shape, np.uint8)
    with pytest.raises((IndexError, ValueError)):
        _extension.fold_rows(
            values, (), (part,), np.zeros(keys, np.uint64), [row], (), np.zeros(counts, np.int64)
        )
