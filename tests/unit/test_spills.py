"""Where messages go that are too large for the ring."""

import errno
import os
import pickle
import resource

import pytest

from stepwell._backends.process import libc, spills

PAGE = 4096
START = 2 * PAGE


@pytest.fixture
def descriptor(tmp_path):
    with (tmp_path / "ring").open("w+b") as file:
        yield file.fileno()


@pytest.fixture
def area(descriptor):
    return spills.SpillArea(descriptor, START, 4 * PAGE)


def test_unread_messages_never_overlap(area, descriptor):
    messages = b"a" * (PAGE + 1), b"b", b"c" * PAGE
    offsets = [area.write(number, message) for number, message in enumerate(messages)]
    assert offsets == [START, START + 2 * PAGE, START + 3 * PAGE]
    for offset, message in zip(offsets, messages, strict=True):
        assert spills.read(descriptor, offset, len(message)) == message


def test_a_message_takes_the_lowest_free_place_that_is_large_enough(area):
    area.write(0, b"read")
    area.write(1, b"unread")
    area.free_below(1)
    assert area.write(2, bytes(PAGE + 1)) == START + 2 * PAGE
    assert area.write(3, bytes(PAGE)) == START


def test_a_named_message_stays_until_it_is_replaced(area):
    area.write("last words", b"one")
    area.free_below(99)
    assert area.write(99, b"next") == START + PAGE
    assert area.write("last words", b"two") == START


def test_a_message_without_room_names_the_limit_and_takes_no_place(area):
    with pytest.raises(OSError, match="ulimit -f") as caught:
        area.write(0, bytes(4 * PAGE + 1))
    assert caught.value.errno == errno.EFBIG
    assert area.write(1, bytes(4 * PAGE)) == START


@pytest.mark.parametrize(
    ("limit", "expected"), [(START + 11 * PAGE, 3 * PAGE), (START + PAGE, 0), (PAGE, 0)]
)
def test_the_three_areas_divide_what_the_file_size_limit_allows(limit, expected):
    earlier = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, earlier[1]))
    try:
        size = spills.area_bytes(START)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, earlier)
    assert size == expected


@pytest.mark.parametrize(("size", "is_kept"), [(PAGE, True), (2 << 20, False)])
def test_only_a_large_message_gives_its_memory_back(size, is_kept):
    descriptor = libc.memfd_create("test")
    try:
        offset = spills.SpillArea(descriptor, 0, size).write(0, b"x" * size)
        spills.release(descriptor, offset, size)
        assert (os.fstat(descriptor).st_blocks > 0) == is_kept
    finally:
        os.close(descriptor)


def test_a_stand_in_raises_its_error_where_it_is_read():
    message = spills.failing_with(OSError(errno.EFBIG, "no room"))
    with pytest.raises(OSError, match="no room"):
        pickle.loads(message)
