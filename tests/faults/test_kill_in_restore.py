"""A process that is killed while a saved episode is run again costs only time."""

from functools import partial

import pytest

from stepwell import Pool, ReplayError
from tests.support.compare import assert_identical
from tests.support.faults import kill
from tests.support.stateful import pendulum, run, saved, started

OWN_PROCESSES = [{"recycle_after": 9, "seeding": "episode"}, {"prefetch": 1}]


@pytest.mark.parametrize("at", ["reset", "step"])
@pytest.mark.parametrize("on_failure", ["restart", "replay"])
@pytest.mark.parametrize("options", OWN_PROCESSES, ids=str)
def test_one_kill_is_survived(options, on_failure, at, tmp_path):
    marker = tmp_path / "fail"
    env_fns = [pendulum, pendulum, partial(pendulum, marker, kill, at)]
    with (
        started(pendulum, 3, seeding="episode") as source,
        Pool(env_fns, workers=3, journal=True, on_failure=on_failure, **options) as pool,
    ):
        marker.touch()
        pool.restore(saved(source))
        assert pool.statistics().worker_deaths == 1
        assert_identical(run(pool, range(2)), run(source, range(2)))
        marker.touch()
        pool.load_snapshot(source.snapshot(2), [2])
        assert_identical(pool.observe(), source.observe())


def always_killed():
    env = pendulum()
    env.step = kill
    return env


def test_kills_without_end_are_an_error():
    with (
        started(pendulum, 3, seeding="episode") as source,
        Pool([pendulum, pendulum, always_killed], on_failure="replay", prefetch=1) as pool,
        pytest.raises(ReplayError, match=r"environment 2 .* SIGKILL"),
    ):
        pool.restore(saved(source))
