"""A batch that the user keeps never changes, however late it is first read."""

import copy

import numpy as np
import pytest
from gymnasium import spaces

from stepwell import Pool
from tests.support.compare import assert_identical
from tests.support.envs import Words, break_down, noop, staggered, when

FIELDS = [
    "env_ids",
    "obs",
    "rewards",
    "terminated",
    "truncated",
    "ended",
    "valid",
    "infos",
    "info_list",
]
IMAGE = spaces.Box(0, 99, (2,), np.int64)


def refilled(env):
    """Return the same array each time, as simulators that own their memory do."""
    buffer = vars(env).setdefault("buffer", np.zeros(2, np.int64))
    buffer[:] = env.episode, env.t
    return buffer


def refilled_info(env):
    info = vars(env).setdefault("info", {"trail": [], "inner": {}})
    info.update(t=env.t, text=f"step {env.t}", array=refilled(env))
    info["trail"].append(env.t)
    info["inner"]["t"] = env.t
    return info


KINDS = {
    "numbers": {"inform": lambda env: {"t": env.t}},
    "refilled": {"observation_space": IMAGE, "observe": refilled, "inform": refilled_info},
    "with text": {
        "observation_space": spaces.Dict(image=IMAGE, mission=Words()),
        "observe": lambda env: {"image": refilled(env), "mission": f"go {env.episode} {env.t}"},
    },
    "failing": {"on_step": when(break_down, index=2, t=2)},
}


def by_halves(pool):
    pool.send(noop(2), [3, 0])
    pool.send(noop(2), [1, 2])
    return pool.recv()


WAYS = {
    "array": lambda pool: pool.step(noop()),
    "list": lambda pool: pool.step([0] * 4),
    "subset": lambda pool: pool.step(noop(3), [2, 0, 1]),
    "recv": by_halves,
}


def read(batch):
    return copy.deepcopy({field: getattr(batch, field) for field in FIELDS})


@pytest.mark.parametrize("kind", KINDS)
def test_batches_read_late_equal_those_read_at_once(kind, mode, transport):
    def run(keep):
        options = {
            "autoreset_mode": mode,
            "on_failure": "restart",
            "max_restarts": 99,
            "restart_delay": 0,
        }
        kept = []
        with Pool(staggered(**KINDS[kind]), **options, **transport) as pool:
            for step in WAYS.values():
                kept.append(keep(pool.reset(seed=0)))
                for _ in range(8):
                    kept.append(keep(step(pool)))
                    if mode.value == "Disabled" and pool.ended().any():
                        kept.append(keep(pool.reset(np.flatnonzero(pool.ended()))))
        return kept

    at_once = run(read)
    assert any(batch["ended"].any() for batch in at_once)
    assert_identical([read(batch) for batch in run(lambda batch: batch)], at_once)


@pytest.mark.parametrize("way", WAYS)
def test_writing_to_a_batch_changes_neither_the_pool_nor_another_batch(way, transport):
    def run(scribble):
        seen = []
        with Pool(staggered(**KINDS["numbers"]), **transport) as pool:
            pool.reset(seed=0)
            for _ in range(6):
                batch = WAYS[way](pool)
                seen.append(read(batch))
                if scribble:
                    for field in ("obs", "rewards", "terminated", "truncated", "valid"):
                        getattr(batch, field).fill(1)
                    batch.infos["t"].fill(-1)
                seen += [pool.observe(), pool.ended()]
        return seen

    assert_identical(run(scribble=True), run(scribble=False))
