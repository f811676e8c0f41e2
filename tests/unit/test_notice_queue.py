"""The queue that carries a worker's log lines and warnings."""

from collections import deque

from hypothesis import given
from hypothesis import strategies as st

from stepwell._backends.process.notice_queue import NoticeQueue

HEADER, PREFIX, ROOM = 128, 8, 50


def two_ends():
    memory = bytearray(HEADER + ROOM)
    return NoticeQueue(memoryview(memory)), NoticeQueue(memoryview(memory)), memory


@given(st.lists(st.none() | st.binary(min_size=1, max_size=ROOM), min_size=30))
def test_messages_that_fit_arrive_once_and_in_order(moves):
    (writer, reader, _), waiting = two_ends(), deque()
    for message in [*moves, None]:
        if message is None:
            assert list(reader.take()) == list(waiting)
            waiting.clear()
        else:
            fits = sum(PREFIX + len(each) for each in [*waiting, message]) <= ROOM
            assert writer.put(message) == fits
            waiting += [message] * fits


def test_a_message_may_be_split_at_any_byte_by_the_end_of_the_memory():
    writer, reader, _ = two_ends()
    for number in range(ROOM):  # An entry has 11 bytes, so each starts at another place.
        assert writer.put(bytes([number] * 3))
        assert list(reader.take()) == [bytes([number] * 3)]


def test_a_message_that_is_not_yet_whole_waits_with_those_behind_it():
    writer, reader, memory = two_ends()
    writer.put(b"first")
    writer.put(b"second")
    memory[HEADER + PREFIX] ^= 1
    assert list(reader.take()) == []
    memory[HEADER + PREFIX] ^= 1
    assert list(reader.take()) == [b"first", b"second"]


def test_a_message_whose_reader_was_interrupted_comes_again():
    writer, reader, _ = two_ends()
    writer.put(b"first")
    assert next(reader.take()) == b"first"
    assert list(reader.take()) == [b"first"]
