"""The pool's side of a host, given reports in the orders in which they can come."""

import pytest

from stepwell._backends.multiplexer import Host, HostedWorker, Multiplexer
from stepwell._protocol.exchange import KILL, PARTIAL_REPLY, REPLY, RUN, START


class QuietHost(Host):
    window = 8

    def pass_notices(self, listener):
        pass

    def death(self):
        return None


@pytest.fixture
def backend():
    return Multiplexer(repr)


@pytest.fixture
def worker(backend):
    worker = HostedWorker(backend, QuietHost(), 5, range(5, 6), None)
    for number in (0, 1, 1):
        worker.post(number, b"command")
    return worker


def answer(worker, number):
    worker.take(PARTIAL_REPLY, number, f"part of {number}")
    worker.take(REPLY, number, (f"reply {number}", None, None))


@pytest.mark.parametrize("numbers", [[0, 1], [0, 0, 1, 1], [1, 0, 1]])
def test_each_reply_is_taken_once_and_in_order(backend, worker, numbers):
    for number in numbers:
        answer(worker, number)
    assert worker.host.owed == 0
    for number in (0, 1):
        assert backend.answered == {5}
        assert worker.reply(number, False) == f"reply {number}"
        assert worker.partial_replies(number) == [f"part of {number}"]
    assert (worker.reply(2, False), backend.answered) == (None, set())


def test_a_killed_worker_keeps_its_replies_and_owes_no_more(backend, worker):
    answer(worker, 0)
    worker.kill()
    worker.terminate(0)
    assert [order[0] for order in worker.host.orders] == [START, RUN, RUN, KILL]
    assert (worker.host.workers, worker.host.owed, backend.answered) == ({}, 0, set())
    assert worker.reply(0, False) == "reply 0"
