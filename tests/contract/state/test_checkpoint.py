"""`save` and `restore`."""

import json
import os
import threading
import zipfile
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.error import ResetNeeded
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from stepwell import Pool, ReplayError
from stepwell._pool.storage import archive
from tests.support.compare import assert_identical
from tests.support.envs import Counter, Words, break_down, counters, noop, staggered, when
from tests.support.faults import once
from tests.support.runs import SENSITIVE, play
from tests.support.scripts import ROOT

DATA = ROOT / "tests/support/data"


class Tunable(Counter):
    def aim(self, goal):
        self.goal = goal


def curriculum(pool):
    play(pool, 3, seed=1)
    pool.set_attr("goal", [1, 2, np.float32(3), 4])
    pool.set_reset_options({"level": 2})
    play(pool, 1)
    pool.reset([2], options={"level": 5})
    pool.broadcast("aim", (6,), env_ids=[1, 2])
    play(pool, 2)


TUNABLES = [partial(Tunable, index, 2 + index, **SENSITIVE) for index in range(4)]


@pytest.mark.parametrize("seeding", [{}, {"seeding": "episode"}, {"prefetch": 1}], ids=str)
def test_a_run_goes_on_as_it_would_have(seeding, mode, transport, tmp_path):
    options = {"journal": True, "record_episodes": True, "discount": 0.9, "autoreset_mode": mode}
    with Pool(TUNABLES, **options, **seeding, workers=3) as first:
        curriculum(first)
        first.save(tmp_path / "new folder" / "run")
        there, expected = first.observe(), play(first, 15)
    with Pool(TUNABLES, **options, **seeding, **transport) as second:
        for _ in range(2):  # The second time, over a pool that has been used.
            batch = second.restore(tmp_path / "new folder" / "run")
            assert_identical(batch.obs, there)
            assert not batch.valid.any()
            second.save(tmp_path / "again")
            assert_identical(play(second, 15), expected)
            second.set_attr("goal", 99)
        second.restore(tmp_path / "again")
        assert_identical(play(second, 15), expected)


@pytest.mark.needs(package="pettingzoo")
def test_variable_size_observations_and_several_agents(tmp_path):
    from tests.support.relay import relays

    wordy = staggered(observation_space=Words(), observe=lambda env: str(env.np_random.random()))
    for env_fns in (wordy, relays()):
        with Pool(env_fns, journal=True, workers=0) as first:
            play(first, 12, seed=0)
            first.save(tmp_path / "run")
            with Pool(env_fns, journal=True) as second:
                assert_identical(second.restore(tmp_path / "run").obs, first.observe())
                assert_identical(play(second, 9), play(first, 9))


def test_a_version_1_checkpoint_opens():
    with Pool(TUNABLES, journal=True, record_episodes=True, discount=0.5, workers=0) as pool:
        curriculum(pool)
        expected = play(pool, 9)
        pool.restore(DATA / "checkpoint-v1.stepwell")
        assert_identical(play(pool, 9), expected)


def test_an_environment_that_does_not_repeat_is_named_and_the_others_go_on(tmp_path):
    env_fns = [Counter, partial(Counter, pay=lambda env: os.urandom(4)[0] + np.random.random())]
    with Pool(env_fns, journal=True, workers=0) as pool:
        play(pool, 2, seed=0)
        pool.save(tmp_path / "run")
        with pytest.raises(ReplayError, match=r"environment 1 of .* other observations") as caught:
            pool.restore(tmp_path / "run")
        assert list(caught.value.reasons) == [1]
        with pytest.raises(ResetNeeded, match="environment 1 must"):
            pool.step(noop(2))
        pool.reset([1])
        assert pool.step(noop(2)).terminated.tolist() == [True, False]


def test_a_pool_that_was_never_reset_keeps_its_settings(tmp_path):
    with Pool(counters(), journal=True, workers=0) as pool:
        pool.set_attr("goal", 4)
        pool.save(tmp_path / "run")
    with Pool(counters(), journal=True, workers=0) as pool:
        pool.restore(tmp_path / "run")
        assert pool.get_attr("goal") == (4,) * 4


@pytest.fixture
def pool(tmp_path):
    """A pool that has been saved as `run`, and that must stay as it is."""
    with (
        Pool(staggered(**SENSITIVE), journal=True, workers=0) as pool,
        Pool(staggered(**SENSITIVE), workers=0) as twin,
    ):
        play(pool, 4, seed=0)
        pool.save(tmp_path / "run")
        play(pool, 2)
        yield pool
        play(twin, 4, seed=0)
        play(twin, 2)
        assert_identical(play(pool, 5), play(twin, 5))


def rewrite(path, change, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as old:
        manifest, data = old.read("manifest.json").decode(), old.read("data.bin")
    with zipfile.ZipFile(path, "w", compression) as new:
        new.writestr("manifest.json", change(manifest))
        new.writestr("data.bin", data)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version":3', '"version":4', "format version 4.*upgrade"),
        ('"stepwell"', '"other"', "no Stepwell file"),
        ('"checkpoint"', '"failure"', "for stepwell replay"),
        ('"num_envs",4', '"num_envs",5', "num_envs 5, not 4"),
        ("NextStep", "SameStep", "autoreset_mode SameStep, not NextStep"),
        ("float32[3]", "float32[4]", "observations"),
        ('"<i8"', '"|O"', "damaged"),
        ('"<i8",[', '"<i8",[99999999999,', "damaged"),
        ('"digest"', '"digits"', "damaged"),
        ('"settings",[]', '"settings",[["call","__init__",{"tuple":[[],null]}]]', "damaged"),
        ('"settings",[]', '"settings",' + "[" * 10**5 + "]" * 10**5, "damaged"),
    ],
    ids=range(11),
)
def test_a_file_that_does_not_fit_changes_nothing(old, new, message, pool, tmp_path):
    rewrite(tmp_path / "run", lambda manifest: manifest.replace(old, new))
    with pytest.raises(ValueError, match=message):
        pool.restore(tmp_path / "run")


def test_a_cut_foreign_or_oversized_file_changes_nothing(pool, tmp_path):
    whole, path = (tmp_path / "run").read_bytes(), tmp_path / "bad"
    flipped = whole[:200] + bytes([whole[200] ^ 1]) + whole[201:]
    for content in [whole[:size] for size in range(0, len(whole), 97)] + [flipped, b"\x80\x04N."]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match="no Stepwell file, or is cut short or damaged"):
            pool.restore(path)
    os.truncate(path, archive.MAX_BYTES + 1)
    with pytest.raises(ValueError, match="larger than the limit"):
        pool.restore(path)
    with pytest.raises(FileNotFoundError):
        pool.restore(tmp_path / "absent")


def test_a_file_that_was_unpacked_and_packed_again_opens(pool, tmp_path):
    def as_an_editor_saves(manifest):
        return "\ufeff" + json.dumps(json.loads(manifest), indent=2).replace("\n", "\r\n")

    rewrite(tmp_path / "run", as_an_editor_saves, zipfile.ZIP_DEFLATED)
    pool.restore(tmp_path / "run")
    play(pool, 2)


def test_a_save_that_fails_leaves_the_old_file(pool, tmp_path, monkeypatch):
    def fill_the_disk(descriptor):
        raise OSError("No space left on device")

    before = (tmp_path / "run").read_bytes()
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):  # noqa: PT012
        patch.setattr(os, "fsync", fill_the_disk)
        pool.save(tmp_path / "run")
    pool.set_attr("lock", {"inner": threading.Event()}, env_ids=[2])
    with pytest.raises(TypeError, match=r"environment 2 .* setting 'lock' holds a Event"):
        pool.save(tmp_path / "run")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_saving_needs_the_journal_and_holds_what_is_in_flight(tmp_path):
    env_fns = [partial(gym.make, "CartPole-v1")]
    with Pool(env_fns, workers=0) as pool, pytest.raises(ValueError, match="journal=True"):
        pool.save(tmp_path / "run")
    with Pool(env_fns, workers=0, journal=True) as pool:
        pool.send_reset()
        pool.save(tmp_path / "run")
        first = pool.recv().obs
        assert_identical(pool.restore(tmp_path / "run").obs, first)


dtypes = arrays.integer_dtypes() | arrays.floating_dtypes() | arrays.boolean_dtypes()
shapes = arrays.array_shapes(min_dims=0, min_side=0, max_side=2)
plain = st.recursive(
    st.one_of(
        *(st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False), st.text()),
        *(st.binary(), arrays.arrays(dtypes, shapes), arrays.arrays("f4", (3, 2)).map(list)),
        arrays.arrays("i8", 3).map(list),
    ),
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text() | st.integers(), inner)
    ),
)


@given(value=plain)
@example(value=np.array([1], ">i2"))
def test_plain_data_comes_back_exactly(value, tmp_path):
    archive.write(tmp_path / "file", "checkpoint", {"value": [value, value]})
    assert_identical(archive.read(tmp_path / "file", "checkpoint")["value"], [value, value])


def test_a_checkpoint_right_after_a_restart(mode, tmp_path):
    env_fns = counters(2, 9, on_step=when(once(tmp_path / "done", break_down), t=2), **SENSITIVE)
    options = {"journal": True, "on_failure": "restart", "autoreset_mode": mode, "workers": 0}
    with Pool(env_fns, **options) as first, Pool(env_fns, **options) as second:
        play(first, 2, seed=0)
        first.save(tmp_path / "run")
        assert_identical(second.restore(tmp_path / "run").obs, first.observe())
        assert_identical(play(second, 5), play(first, 5))


def test_a_handler_of_ctrl_c_can_save_without_workers(tmp_path):
    def interrupt(env):
        raise KeyboardInterrupt

    on_step = when(once(tmp_path / "done", interrupt), index=2, t=3)
    with Pool(counters(4, 9, on_step=on_step, **SENSITIVE), journal=True, workers=0) as pool:
        before = play(pool, 2, seed=0)[-1][0]
        with pytest.raises(KeyboardInterrupt):
            pool.step(noop())
        pool.save(tmp_path / "run")
        assert_identical(pool.restore(tmp_path / "run").obs, before)


def test_stepping_on_after_ctrl_c_without_workers_is_reported_when_saving(tmp_path, caplog):
    def interrupt(env):
        raise KeyboardInterrupt

    env_fns = counters(2, 9, on_step=when(once(tmp_path / "done", interrupt), index=1, t=2))
    with Pool(env_fns, workers=0, journal=True) as pool:
        pool.reset(seed=0)
        pool.step([0, 0])
        with pytest.raises(KeyboardInterrupt):
            pool.step([0, 0])
        pool.step([0, 0])
        pool.save(tmp_path / "run")
        assert "lacks the episodes of environments 0, 1: its episode went on after" in caplog.text
        caplog.clear()
        pool.reset()
        pool.step([0, 0])
        pool.save(tmp_path / "run")
    assert caplog.text == ""
