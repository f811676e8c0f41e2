"""Deadline and closing decisions, on a clock that the tests turn."""

import pytest

from stepwell._protocol.deadlines import Deadlines, Stage, Stopwatch
from stepwell._protocol.shutdown import GRACE, SHORT_GRACE, ShutdownAction, ShutdownPolicy

NEVER = float("inf")


def test_a_block_of_slow_calls_never_adds_up_to_a_hang():
    stopwatch = Stopwatch()
    readings = [stopwatch.look(("env", tick // 9), now=tick / 10) for tick in range(1000)]
    assert max(readings) == pytest.approx(0.8)


def test_a_call_is_timed_from_when_it_was_first_seen():
    stopwatch = Stopwatch()
    assert [stopwatch.look("stuck", now) for now in (50, 51, 60)] == [0, 1, 10]
    assert [stopwatch.look(None, now) for now in (61, 99)] == [0, 0]


def test_a_rollouts_policy_has_no_deadline():
    assert not Deadlines(step_timeout=1, reset_timeout=10).passed(Stage.POLICY, 1e9)


@pytest.mark.parametrize("stage", [stage for stage in Stage if not stage.runs_no_environment])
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


@pytest.mark.parametrize("stage", [Stage.CLOSE, Stage.EXIT])
@pytest.mark.parametrize("deadlines", [Deadlines(close_timeout=9), Deadlines(reset_timeout=9)])
def test_a_blocked_close_is_interrupted_and_then_killed(deadlines, stage):
    policy = ShutdownPolicy(deadlines, NEVER)
    orders = [policy.decide("env 3", stage, now) for now in [0, 9, 9.1, 9.2, 9.2 + SHORT_GRACE]]
    assert orders == [
        ShutdownAction.WAIT,
        ShutdownAction.WAIT,
        ShutdownAction.INTERRUPT,
        ShutdownAction.WAIT,
        ShutdownAction.KILL,
    ]


def test_closing_may_have_no_limit():
    policy = ShutdownPolicy(Deadlines(close_timeout=None), NEVER)
    assert {policy.decide("env 3", Stage.CLOSE, now) for now in (0, 1e9)} == {ShutdownAction.WAIT}


def test_after_close_timeout_quick_environments_still_close_for_a_short_time():
    policy = ShutdownPolicy(Deadlines(close_timeout=9), NEVER)
    orders = [policy.decide(now, Stage.CLOSE, now) for now in (9.1, 9 + GRACE, 9.1 + GRACE)]
    assert orders == [ShutdownAction.WAIT, ShutdownAction.WAIT, ShutdownAction.KILL]


def test_a_stuck_step_gets_a_short_time_and_leaves_closing_its_own():
    policy = ShutdownPolicy(Deadlines(), NEVER)
    assert [policy.decide("a", Stage.STEP, now) for now in (0, GRACE + 0.1)][
        1
    ] is ShutdownAction.INTERRUPT
    assert {policy.decide("b", Stage.CLOSE, now) for now in (4, 59)} == {ShutdownAction.WAIT}


def test_time_in_which_nobody_looked_does_not_count():
    stopwatch = Stopwatch(longest_gap=0.5)
    assert [stopwatch.look("stuck", now) for now in (0, 0.25, 3600, 3600.25)] == [0, 0.25, 0.75, 1]


def test_a_timeout_stops_work_but_not_closing():
    assert ShutdownPolicy(Deadlines(), 5).decide("a", Stage.STEP, 5) is ShutdownAction.INTERRUPT
    assert ShutdownPolicy(Deadlines(), 5).decide("a", Stage.CLOSE, 5) is ShutdownAction.WAIT
