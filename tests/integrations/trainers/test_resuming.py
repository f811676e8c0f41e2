"""The resumable examples end with the weights of a run that nothing disturbed."""

import pytest

from tests.support.compare import assert_identical
from tests.support.jobs import episodes_in, train, weights_in
from tests.support.skipping import needing


@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    "example", [needing("torch", "collect_ppo"), needing("stable_baselines3", "sb3_resume")]
)
def test_kills_and_three_sigterms_change_no_weight(example, tmp_path):
    calm, stormy = tmp_path / "calm", tmp_path / "stormy"
    log, starts = train(example, calm, 12)
    assert (starts, "environment" in log) == (1, False)
    log, starts = train(example, stormy, 12, terminate_at={1, 5, 8}, kill_at={0, 3, 4, 7, 10})
    assert starts == 4
    assert log.count("Replaying") >= 3
    assert "Restarting" not in log
    assert_identical(weights_in(stormy), weights_in(calm))
    assert episodes_in(stormy) == episodes_in(calm)
    assert [len(rows) for rows in episodes_in(calm)] == [3] * 8 * (example == "sb3_resume")
