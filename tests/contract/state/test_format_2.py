"""What was stored in format 2 opens whole."""

import base64
import pickle

from gymnasium.wrappers.vector import RecordEpisodeStatistics

import stepwell
from tests.support.compare import assert_identical
from tests.support.format_2 import go_on, make, running
from tests.support.scripts import ROOT

DATA = ROOT / "tests" / "support" / "data"
OPTIONS = {"journal": True, "carry": "lifetime"}


def test_a_checkpoint_opens():
    with running() as pool, stepwell.Pool([make] * 3, workers=0, **OPTIONS) as other:
        other.restore(DATA / "checkpoint-v2.stepwell")
        assert_identical(go_on(other, [0, 1, 2]), go_on(pool, [0, 1, 2]))
        assert other.get_attr("length_queue") == pool.get_attr("length_queue")


def test_a_pickled_snapshot_opens():
    snapshot = pickle.loads((DATA / "snapshot-v2.pickle").read_bytes())
    with running() as pool:
        pool.load_snapshot(snapshot, [1])
        assert_identical(go_on(pool, [1])[:3], go_on(pool, [0])[:3])


def test_a_state_dict_opens():
    parts = {"pool": "checkpoint-v2.stepwell", "wrappers": "wrappers-v2.stepwell"}
    state = {key: base64.b64encode((DATA / parts[key]).read_bytes()).decode() for key in parts}
    envs = RecordEpisodeStatistics(stepwell.SyncVectorEnv([make] * 3, **OPTIONS), stats_key="all")
    with running() as pool:
        assert_identical(stepwell.load_state_dict(envs, state), pool.observe())
    assert (envs.episode_lengths.tolist(), list(envs.length_queue)) == ([2, 2, 2], [5] * 6)
    envs.close()
