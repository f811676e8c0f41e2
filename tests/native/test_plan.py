"""The plan in C sends what the general way would, refuses what does not fit, and leaks nothing."""

import os
import socket
import sys
from unittest import mock

import numpy as np
import pytest

from stepwell._backends import wire
from stepwell._backends.process.channel import RING_BYTES
from stepwell._native import _extension
from stepwell._protocol.commands import Step

ACTIONS = np.arange(6.0).reshape(3, 2)


class Link:
    """Both ends of a link, in this process."""

    def __init__(self):
        rings = [memoryview(np.zeros(RING_BYTES // 8)).cast("B") for _ in range(2)]
        self.near = _extension.Channel(*rings, mock.Mock())
        self.far = _extension.Channel(*rings[::-1], mock.Mock())
        self.doorbell, self.sockets = os.eventfd(0), socket.socketpair()

    def plan(self, start=1, stop=3, readers=(list,), most_kept=0):
        link = self.near, self.doorbell, self.sockets[0].fileno(), start, stop
        return _extension.Plan((link,), ACTIONS.shape, readers, 0, most_kept)


@pytest.fixture
def link():
    link = Link()
    with link.sockets[0], link.sockets[1]:
        yield link
    os.close(link.doorbell)


def test_a_step_is_the_general_ways_message_under_the_next_number(link):
    plan, message = link.plan(), wire.encode_command(Step(None, ("d", ACTIONS[1:].tobytes())))
    assert plan.step(ACTIONS) is None
    plan.begin([40])
    link.far.write(40, b"")
    assert plan.step(ACTIONS) == ([],)
    assert link.far.read(40, False) == message
    link.far.write(41, b"an event")
    assert plan.step(ACTIONS) is False
    assert plan.step(ACTIONS) is None
    assert plan.end() == (1, [[]], [message])
    assert plan.end() == (0, [[]], [])


@pytest.mark.parametrize(("answered", "last"), [(2, False), (3, None)])
def test_the_actions_of_finished_steps_are_kept_up_to_a_limit(link, answered, last):
    plan = link.plan(most_kept=3)
    for first in 0, 8:
        plan.begin([first])
        for step in range(answered):
            link.far.write(first + step, b"")
            assert plan.step(ACTIONS + first + step)
        assert plan.step(ACTIONS) is last
        kept = [("d", (ACTIONS[1:] + first + step).tobytes()) for step in range(answered)]
        assert plan.end()[:2] == (answered, [kept])


def test_a_worker_that_is_asleep_is_woken_and_one_that_is_slow_is_left_to_the_pool(link):
    plan = link.plan()
    plan.begin([0])
    link.far.park(0, 1)
    assert plan.step(ACTIONS) is False
    assert os.eventfd_read(link.doorbell) == 1


@pytest.mark.parametrize(
    "actions",
    [
        ACTIONS.tolist(),
        ACTIONS[:2],
        ACTIONS.T.copy(),
        ACTIONS.astype(">f8"),
        ACTIONS.astype(object),
    ],
)
def test_other_actions_are_not_sent(link, actions):
    plan = link.plan()
    plan.begin([0])
    assert plan.step(actions) is None
    assert link.far.read(0, False) is None


def test_rows_beyond_the_actions_and_a_closed_channel_send_nothing(link):
    beyond, plan = link.plan(stop=4), link.plan()
    for each in beyond, plan:
        each.begin([0])
    assert beyond.step(ACTIONS) is None
    link.near.close()
    assert plan.step(ACTIONS) is None
    with pytest.raises(ValueError, match="closed"):
        link.plan()


def test_no_reference_is_kept(link):
    result = object()
    counts = [sys.getrefcount(it) for it in (result, link.near, ACTIONS)]
    plan = link.plan(readers=(lambda result=result: result,), most_kept=40)
    plan.begin([0])
    for number in range(40):
        link.far.write(number, b"")
        assert plan.step(ACTIONS) == (result,)
    del plan
    assert [sys.getrefcount(it) for it in (result, link.near, ACTIONS)] == counts
