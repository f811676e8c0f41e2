"""Deadline, restart and closing decisions, on a clock that the tests turn."""

import pytest

from stepwell._supervisor.closing import GRACE, SHORT_GRACE, Order, Usher
from stepwell._supervisor.deadlines import Deadlines, Stage, Stopwatch
from stepwell._supervisor.restarts import RestartPolicy, Verdict

NEVER = float("inf")


def test_a_block_of_slow_calls_never_adds_up_to_a_hang():
    stopwatch = Stopwatch()
    readings = [stopwatch.look(("env", tick // 9), now=tick / 10) for tick in range(1000)]
    assert max(readings) == pytest.approx(0.8)


def test_a_call_is_timed_from_when_it_was_first_seen():
    stopwatch = Stopwatch()
    assert [stopwatch.look("stuck", now) for now in (50, 51, 60)] == [0, 1, 10]
    assert [stopwatch.look(None, now) for now in (61, 99)] == [0, 0]


@pytest.mark.parametrize("stage", Stage)
def test_each_stage_has_its_own_deadline(stage):
    limit = 1 if stage in (Stage.STEP, Stage.CALL, Stage.RENDER) else 10
    deadlines = Deadlines(step_timeout=1, reset_timeout=10)
    assert not deadlines.passed(stage, limit)
    assert deadlines.passed(stage, limit + 0.01)
    assert not deadlines.backstop().passed(stage, limit + 10)
    assert deadlines.backstop().passed(stage, limit + 60)
    assert not Deadlines().backstop().passed(stage, 1e9)


def test_a_worker_between_calls_has_time_to_start_but_not_for_ever():
    assert not Deadlines(step_timeout=0.1).passed(None, 20)
    assert Deadlines(step_timeout=0.1).passed(None, 60)
    assert not Deadlines().passed(None, 1e9)


def test_restarts_stop_after_the_number_allowed():
    policy = RestartPolicy("restart", max_restarts=2)
    verdicts = [policy.decide(streak) for streak in (1, 2, 3)]
    assert verdicts == [Verdict.RESTART, Verdict.RESTART, Verdict.RAISE]
    assert RestartPolicy("raise").decide(1) is Verdict.RAISE


def test_a_replay_is_tried_once_for_each_failure():
    policy = RestartPolicy("replay", max_restarts=2)
    verdicts = [policy.decide(1), policy.decide(2, retried=True), policy.decide(3)]
    assert verdicts == [Verdict.REPLAY, Verdict.RESTART, Verdict.RAISE]


def test_a_blocked_close_is_interrupted_and_then_killed():
    usher = Usher(Deadlines(), NEVER)
    times = [0, GRACE, GRACE + 0.1, GRACE + 0.2, GRACE + SHORT_GRACE + 0.2]
    orders = [usher.decide("env 3", Stage.CLOSE, now) for now in times]
    assert orders == [Order.WAIT, Order.WAIT, Order.INTERRUPT, Order.WAIT, Order.KILL]


def test_closing_may_take_long_while_it_makes_progress():
    usher = Usher(Deadlines(), NEVER)
    assert {usher.decide(now // 2, Stage.CLOSE, now) for now in range(100)} == {Order.WAIT}


def test_a_timeout_stops_work_but_not_closing():
    assert Usher(Deadlines(), 5).decide("a", Stage.STEP, 5) is Order.INTERRUPT
    assert Usher(Deadlines(), 5).decide("a", Stage.CLOSE, 5) is Order.WAIT
