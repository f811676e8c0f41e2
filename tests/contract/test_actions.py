"""Environments get the caller's actions unchanged, in memory that they may keep."""

import numpy as np
import pytest
from gymnasium import spaces

from stepwell import AsyncVectorEnv, Pool
from tests.support.compare import assert_identical
from tests.support.envs import counters

BOX = spaces.Box(-9, 9, (2,))
ROWS = np.arange(8).reshape(4, 2) / 3


@pytest.mark.parametrize(
    ("space", "batches"),
    [
        (BOX, [ROWS.astype(dtype) for dtype in ("float64", "float32", "float16", "int64")]),
        (BOX, [np.asfortranarray(ROWS), ROWS[::-1], ROWS[:, ::-1]]),
        (BOX, [ROWS.tolist(), list(ROWS), [ROWS[0], ROWS[1].astype("float32"), [1, 2], (3, 0.5)]]),
        (
            spaces.Discrete(5),
            [np.arange(4, dtype=dtype) for dtype in ("int64", "uint8", "float32")],
        ),
        (spaces.Discrete(5), [[0, 1, 2, 3], (3, 2, 1, 0), [True, 1, np.int8(2), 3.0]]),
    ],
    ids=["box dtypes", "box layouts", "box lists", "discrete dtypes", "discrete lists"],
)
def test_actions_arrive_as_the_caller_gave_them(space, batches, transport):
    with Pool(counters(length=9, action_space=space), **transport) as pool:
        pool.reset()
        for actions in batches:
            pool.step(actions)
        received = pool.get_attr("actions")
    assert_identical(received, tuple([actions[i] for actions in batches] for i in range(4)))


def test_actions_outside_the_space_are_left_to_the_environment(transport):
    with Pool(counters(), **transport) as pool:
        pool.reset()
        pool.step(np.array([-1, 5, 2**40, 0]))
        assert pool.get_attr("actions") == ([-1], [5], [2**40], [0])


@pytest.mark.parametrize("as_list", [False, True], ids=["array", "list of rows"])
def test_the_caller_may_overwrite_actions_as_soon_as_they_are_sent(as_list, transport):
    actions = ROWS.copy()
    with AsyncVectorEnv(counters(action_space=BOX), **transport) as envs:
        envs.reset()
        envs.step_async(list(actions) if as_list else actions)
        actions[:] = -1
        envs.step_wait()
        assert_identical(envs.get_attr("actions"), tuple([row] for row in ROWS))


def test_an_environment_may_overwrite_its_action(transport):
    actions = ROWS.copy()
    env_fns = counters(action_space=BOX, on_step=lambda env: env.actions[-1].fill(env.index))
    with Pool(env_fns, **transport) as pool:
        pool.reset()
        pool.step(actions)
        assert [kept[0].tolist() for kept in pool.get_attr("actions")] == [[i, i] for i in range(4)]
    assert_identical(actions, ROWS)
