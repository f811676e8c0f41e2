"""Info columns read in C equal those of the twin."""

import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepwell._buffers.info_records import (
    RECORD_BYTES,
    RecordReader,
    RecordWriter,
    record_columns,
)
from stepwell._native import _extension

VALUES = {
    "flag": st.booleans(),
    "count": st.integers(-(2**63), 2**63 - 1),
    "x": st.floats(),
    "y": st.floats(width=32).map(np.float32),
    "z": st.floats().map(np.float64),
    "lives": st.integers(0, 255).map(np.uint8),
    "level": st.integers(-(2**31), 2**31 - 1).map(np.int32),
}
INFOS = st.lists(st.fixed_dictionaries({}, optional=VALUES), min_size=1, max_size=6)


def written(infos, passes):
    """On a second pass the layout has stopped growing, so all records share it."""
    reader = RecordReader()
    writer = RecordWriter(reader.learn)
    rows = np.zeros((len(infos), RECORD_BYTES), np.uint8)
    for row, info in [*zip(rows, infos, strict=True)] * passes:
        assert not info or writer.write(row.data, info)
    return rows.tobytes(), reader.layouts


def exactly(columns):
    return columns and [
        (name, it.dtype, it.shape, it.tobytes(), it.flags.writeable, it.flags.c_contiguous)
        for name, it in columns.items()
    ]


@given(INFOS, st.sampled_from([1, 2]), st.integers(0, 5))
def test_both_give_the_same_columns(infos, passes, skipped):
    records, layouts = written(infos, passes)
    records = records[skipped % len(infos) * RECORD_BYTES :]

    expected = exactly(record_columns(records, layouts))
    assert exactly(_extension.record_columns(records, layouts)) == expected


@pytest.mark.parametrize("read", [record_columns, _extension.record_columns])
def test_a_layout_that_was_not_announced_is_an_error(read):
    records, _ = written([{"x": 1.0}], 1)

    with pytest.raises(KeyError):
        read(records, {})


def test_a_key_named_like_the_mask_of_another_is_no_record():
    writer = RecordWriter(lambda fields: None)

    assert not writer.write(memoryview(bytearray(RECORD_BYTES)), {"x": 1.0, "_x": 2.0})


def test_reference_counts_stay_flat():
    records, layouts = written([{"x": 1.0, "lives": np.uint8(3)}, {"x": 2.0}], 2)
    (layout,) = layouts.values()
    watched = [records, layout, np.dtype(bool), *[it for row in layout.columns for it in row[:3]]]
    before, blocks = list(map(sys.getrefcount, watched)), sys.getallocatedblocks()

    for _ in range(5000):
        _extension.record_columns(records, layouts)

    assert list(map(sys.getrefcount, watched)) == before
    assert sys.getallocatedblocks() - blocks < 500
