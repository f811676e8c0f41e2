"""A stored file with one field edited loads and works, or is refused before anything changes."""

import io
import tracemalloc
import zipfile
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import vector

import stepwell
from stepwell import Pool
from stepwell._pool.storage import archive
from tests.support.edits import assert_loads_or_is_refused, edits, vector_edits
from tests.support.envs import break_down
from tests.support.stateful import normalised, pendulum, run, saved, started

OPTIONS = {"workers": 0, "journal": True, "record_episodes": True, "on_failure": "restart"}


@pytest.fixture
def source(tmp_path):
    """Environment 0 is in its second episode with a setting, and 1 has just been restarted."""
    env_fns = [normalised, partial(normalised, tmp_path / "fail", break_down)]
    with Pool(env_fns, **OPTIONS) as pool:
        pool.set_attr("goal", 1)
        pool.set_reset_options({"level": 1})
        pool.reset(seed=0)
        run(pool, range(7))
        pool.set_attr("goal", 2)
        (tmp_path / "fail").touch()
        run(pool, [0])
        yield pool


def go_on(pool):
    before = pool.statistics().exceptions
    run(pool, range(5))
    saved(pool)
    assert pool.statistics().exceptions == before


def test_every_field_of_a_checkpoint(source):
    data = saved(source).read()
    assert_loads_or_is_refused(
        edits(data, "checkpoint"),
        load=lambda data: source.restore(io.BytesIO(data)),
        start=data,
        look=lambda: (source.observe(), source.map(id)),
        go_on=lambda: go_on(source),
    )


def test_every_field_of_a_snapshot(source):
    data = source.snapshot(0)._data
    assert_loads_or_is_refused(
        edits(data, "snapshot"),
        load=lambda data: source.load_snapshot(stepwell.Snapshot(2, data)),
        start=data,
        look=lambda: (source.observe(), source.map(id)),
        go_on=lambda: go_on(source),
    )


def test_every_field_of_the_state_of_vector_wrappers():
    with stepwell.SyncVectorEnv([pendulum] * 2, journal=True) as inner:
        envs = vector.NormalizeObservation(vector.RecordEpisodeStatistics(inner))
        vector_edits(vector.NormalizeReward(envs), inner)


@pytest.mark.parametrize(
    ("node", "size", "compression"),
    [
        ('{"rows":["|i1",[9000000,1],0]}', 9_000_000, zipfile.ZIP_DEFLATED),
        ('{"rows":["|i1",[1000000000,0],0]}', 0, zipfile.ZIP_STORED),
        ("[" + "[]," * 3_000_000 + "[]]", 0, zipfile.ZIP_DEFLATED),
        ("0", 1000, zipfile.ZIP_BZIP2),
    ],
    ids=["rows", "empty rows", "lists", "bzip2"],
)
def test_a_small_file_cannot_take_much_memory(node, size, compression, source):
    with zipfile.ZipFile(file := io.BytesIO(), "w", compression) as packed:
        header = '"format":"stepwell","version":2,"kind":"checkpoint"'
        packed.writestr("manifest.json", f'{{{header},"content":{node}}}')
        packed.writestr("data.bin", bytes(size))
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="without compression"):
            source.restore(io.BytesIO(file.getvalue()))
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()


def test_a_file_as_it_was_written_is_within_the_limit_on_memory(monkeypatch):
    monkeypatch.setattr(archive, "_MEMORY_FOR_ANY_FILE", 0)
    archive.write(file := io.BytesIO(), "checkpoint", {"rows": list(np.zeros((9999, 1), "i1"))})
    assert len(archive.read(io.BytesIO(file.getvalue()), "checkpoint")["rows"]) == 9999


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"g": 2.0}, "built with g=9, and this has g=2.0"),
        ({}, "built with g=9, and this has no g"),
        ({"g": 9, "max_episode_steps": 7}, "max_episode_steps=200, and this has .*=7"),
        ({"g": 9.0, "render_mode": "rgb_array"}, None),
    ],
)
def test_another_task_is_refused_before_its_first_step(arguments, message):
    make = partial(gym.make, "Pendulum-v1")
    with started(partial(make, g=9), 0) as pool, started(partial(make, **arguments), 0) as other:
        for load in (
            lambda: other.load_snapshot(pool.snapshot(0), [0]),
            lambda: other.restore(saved(pool)),
            lambda: stepwell.load_state_dict(other, stepwell.state_dict(pool)),
        ):
            if message:
                with pytest.raises(ValueError, match=message):
                    load()
            else:
                load()
                assert (other.observe()[0] == pool.observe()[0]).all()
