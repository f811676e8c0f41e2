"""The decisions that follow a failure."""

import pytest

from stepwell._protocol.failures import FailureAction, FailurePolicy, FailureState

RAISE, RESTART, REPLAY = FailureAction.RAISE, FailureAction.RESTART, FailureAction.REPLAY


def actions_for(failures, policy, then=lambda state: state, can_replay=True):
    """Return the action for each failure in a row. `then` says what happens between two."""
    state, actions = FailureState(), []
    for _ in range(failures):
        decision = policy.after_failure(state, can_replay)
        actions.append(decision.action)
        state = then(decision.next_state)
    return actions


def test_restarts_stop_after_the_number_allowed_and_then_count_anew():
    assert actions_for(6, FailurePolicy("restart", max_restarts=2)) == [RESTART, RESTART, RAISE] * 2


@pytest.mark.parametrize("policy", [FailurePolicy("raise"), FailurePolicy("replay", 0)], ids=str)
def test_without_restarts_every_failure_is_raised(policy):
    assert actions_for(2, policy) == [RAISE, RAISE]


def test_a_replay_is_tried_once_for_each_failure():
    assert actions_for(3, FailurePolicy("replay", max_restarts=2)) == [REPLAY, RESTART, RAISE]


def test_an_episode_that_cannot_be_replayed_is_restarted():
    assert actions_for(2, FailurePolicy("replay"), can_replay=False) == [RESTART, RESTART]


def test_a_failure_that_a_replay_gets_past_does_not_count():
    policy = FailurePolicy("replay", max_restarts=1)
    assert actions_for(9, policy, FailureState.after_recovery) == [REPLAY] * 9
    assert FailureState().after_recovery() == FailureState()


def test_a_replay_that_goes_wrong_counts_once_and_the_next_failure_gets_its_own():
    policy = FailurePolicy("replay", max_restarts=2)
    assert actions_for(3, policy, FailureState.after_failed_replay) == [REPLAY, REPLAY, RAISE]


def test_the_decision_counts_the_failure_that_it_is_about():
    assert FailurePolicy("restart", 2).after_failure(FailureState(2))[:2] == (RAISE, 3)
