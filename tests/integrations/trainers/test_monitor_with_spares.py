"""With `prefetch`, a `Monitor` has the rows and lists that it has without."""

import csv
import json
import os
import signal
from functools import partial

import pytest
from stable_baselines3.common.monitor import Monitor

from stepwell import Pool
from tests.support.faults import pid
from tests.support.stateful import pendulum, run, saved


def monitored(folder):
    return Monitor(pendulum(length=3), str(folder / "0"))


def pool_in(folder, **options):
    return Pool([partial(monitored, folder)], seeding="episode", **options)


def records(pool, folder):
    lists = pool.call("get_episode_rewards"), pool.call("get_total_steps")
    header, *lines = (folder / "0.monitor.csv").read_text().splitlines()
    assert "t_start" in json.loads(header[1:])
    rows = list(csv.DictReader(lines))
    assert rows == sorted(rows, key=lambda row: float(row["t"]))  # As `load_results` sorts them.
    return [(row["r"], row["l"]) for row in rows], lists


@pytest.fixture
def expected(tmp_path):
    with pool_in(tmp_path / "plain", workers=0) as pool:
        pool.reset(seed=0)
        run(pool, range(41))
        found = records(pool, tmp_path / "plain")
    assert len(found[0]) == 10
    return found


@pytest.mark.parametrize("options", [{"workers": 1}, {"workers": 0, "recycle_after": 2}], ids=str)
def test_in_a_plain_run(options, expected, tmp_path):
    with pool_in(tmp_path, prefetch=2, **options) as pool:
        pool.reset(seed=0)
        run(pool, range(41))
        assert records(pool, tmp_path) == expected


def test_after_kills_within_an_episode_and_at_its_end(expected, tmp_path):
    def kill(step):
        if step in (9, 19):
            os.kill(pool.map(pid)[0], signal.SIGKILL)

    with pool_in(tmp_path, prefetch=1, on_failure="replay") as pool:
        pool.reset(seed=0)
        run(pool, range(41), kill)
        assert records(pool, tmp_path) == expected


def test_after_a_resume(expected, tmp_path):
    with pool_in(tmp_path, prefetch=1, workers=0, journal=True) as pool:
        pool.reset(seed=0)
        run(pool, range(21))
        file = saved(pool)
    with pool_in(tmp_path, prefetch=1, workers=0, journal=True) as pool:
        pool.restore(file)
        run(pool, range(21, 41))
        assert records(pool, tmp_path) == expected
