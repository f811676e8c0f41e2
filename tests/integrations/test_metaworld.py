"""`evaluate` on a real robot suite."""

from functools import partial

import pytest

from stepwell import evaluate
from tests.support.compare import assert_identical
from tests.support.robots import plain_loop

pytestmark = [pytest.mark.needs(package="metaworld"), pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize(("steps", "policy_in"), [(None, "workers"), (8, "caller")])
def test_results_are_a_plain_loops(steps, policy_in):
    from tests.support.metaworld_tasks import Tasks, episodes_of, scripted

    policy, episodes = partial(scripted, steps=steps), episodes_of(12)
    result = evaluate(policy, Tasks, episodes, num_envs=4, chunked=bool(steps), policy_in=policy_in)
    expected = plain_loop(policy, Tasks, episodes, lambda info: info["success"])
    assert_identical((result.returns, result.lengths, result.success, result.final_infos), expected)
    assert result.success.any()
    assert len(set(result.lengths)) > 3
