"""When a reader sleeps instead of spinning."""

from stepwell._backends.process.backoff import Backoff


def spins(is_late, messages=20_000):
    """The messages that a reader spins for, if spinning for those that `is_late` picks fails."""
    backoff, spun = Backoff(), []
    for number in range(messages):
        if number >= backoff.spins_from:
            spun.append(number)
            if is_late(number):
                backoff.was_late(number)
    return spun


def test_a_reader_beside_a_busy_thread_seldom_spins():
    assert len(spins(lambda number: True)) < 30


def test_a_thread_that_is_busy_only_now_and_then_is_avoided_too():
    assert len(spins(lambda number: number % 10 == 0)) < 300


def test_rare_hiccups_do_not_stop_the_spinning():
    assert len(spins(lambda number: number % 500 == 499)) == 20_000


def test_spinning_resumes_once_the_core_is_free():
    assert {*range(11_100, 20_000)} <= {*spins(lambda number: number < 10_000)}
