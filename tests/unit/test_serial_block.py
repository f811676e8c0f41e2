"""The stepping loop writes into whichever buffers it is given, and nowhere else."""

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

from stepwell._backends.inline import InlineWorker
from stepwell._buffers.buffers import Buffers
from stepwell._buffers.table import Schema
from stepwell._protocol.commands import Attach, Build, Reset, Step
from stepwell._protocol.config import WorkerConfig, WorkerSpec
from stepwell._protocol.deadlines import Deadlines
from stepwell._protocol.failures import FailurePolicy
from stepwell._protocol.payloads import ByReference
from stepwell._worker.blocks.writer import BufferWriter
from tests.support.envs import Counter, T, break_down, staggered, when

ROWS = 3


class Rollout:
    """A block, and arrays of shape `[steps, rows]` with a writer for each step."""

    def __init__(self, mode=AutoresetMode.NEXT_STEP, **hooks):
        config = WorkerConfig(mode, FailurePolicy("restart"), Deadlines())
        factories = list(map(ByReference, staggered(ROWS, **hooks)))
        worker = InlineWorker(WorkerSpec(range(ROWS), factories, config), None).worker
        spaces = Counter().observation_space, Counter().action_space
        schema = Schema(ROWS, *spaces, None, with_finals=mode is AutoresetMode.SAME_STEP)
        worker.handle(Build())
        worker.handle(Attach(schema, bytearray(schema.nbytes)))
        self.block, self.table = worker.attachment.serial, worker.attachment.out.buffers

        row_types = schema.row_types().items()
        self.arrays = {name: np.zeros((6, ROWS, *it[0]), it[1]) for name, it in row_types}
        self.obs = self.arrays["observation 0"]
        buffers = [
            Buffers(spaces[0], None, {name: array[t] for name, array in self.arrays.items()})
            for t in range(6)
        ]
        self.out = list(map(BufferWriter, buffers))
        self.block.reset(Reset(None, [0] * ROWS, [0] * ROWS, [None] * ROWS), self.out[0], None)

    def step(self, t, rows=None, probe=None):
        self.block.step(Step(rows, [0] * len(rows or range(ROWS))), self.out[t], probe)
        return self.out[t].overflow(rows)


def test_each_step_fills_its_own_buffers_and_leaves_the_table_alone():
    rollout = Rollout()
    overflows = [rollout.step(t) for t in range(1, 6)]
    assert rollout.obs[:, :, T].T.tolist() == [
        [0, 1, 2, 0, 1, 2],
        [0, 1, 2, 3, 0, 1],
        [0, 1, 2, 3, 4, 0],
    ]
    assert np.argwhere(rollout.arrays["terminated"]).tolist() == [[2, 0], [3, 1], [4, 2], [5, 0]]
    assert overflows == [None] * 5
    assert np.argwhere(rollout.arrays["invalid"][1:]).tolist() == [[2, 0], [3, 1], [4, 2]]
    assert np.argwhere(rollout.arrays["reward"][1:] != 1).tolist() == [[2, 0], [3, 1], [4, 2]]
    assert not rollout.table.observation_arrays[0].any()
    assert not rollout.table.rewards.array.any()


def test_same_step_autoreset_leaves_final_observations_in_the_steps_buffers():
    rollout = Rollout(AutoresetMode.SAME_STEP)
    for t in range(1, 4):
        assert rollout.step(t) is None
    assert np.argwhere(rollout.arrays["has_final"]).tolist() == [[2, 0], [3, 1]]
    assert rollout.arrays["final"][2, 0].tolist() == [0, 0, 2]
    assert rollout.obs[2, 0].tolist() == [0, 1, 0]


def test_a_subset_writes_only_its_rows():
    rollout = Rollout()
    rollout.obs[1] = -1
    for _ in range(3):
        rollout.step(1, [2, 0])
    assert rollout.obs[1].tolist() == [[0, 1, 0], [-1, -1, -1], [2, 0, 3]]
    assert rollout.arrays["invalid"][1].tolist() == [True, False, False]


def test_buffers_that_are_used_again_lose_the_old_flags_of_the_stepped_rows_only():
    rollout = Rollout()
    for _ in range(2):
        rollout.step(1)
    rollout.step(1, [1])
    assert rollout.arrays["terminated"][1].tolist() == [True, True, False]
    rollout.step(1, [0])
    assert rollout.arrays["terminated"][1].tolist() == [False, True, False]


def test_a_failed_row_keeps_the_observation_in_its_buffers():
    rollout = Rollout(on_step=when(break_down, index=2, t=2))
    rollout.step(1)
    rollout.step(1)
    assert rollout.arrays["invalid"][1].tolist() == [False, False, True]
    assert rollout.obs[1].tolist() == [[0, 0, 2], [1, 0, 2], [2, 0, 1]]
    assert rollout.arrays["truncated"][1].tolist() == [False, False, True]
    assert rollout.arrays["reward"][1].tolist() == [1, 1, 0]


@pytest.mark.parametrize("rows", [None, [2, 0]], ids=str)
def test_a_probe_makes_each_call_in_order(rows):
    rollout, seen = Rollout(), []
    rollout.step(1, rows, lambda row, step, action: seen.append(row) or step(action))
    assert seen == (rows or [0, 1, 2])
    assert set(rollout.obs[1, seen, T]) == {1}
