"""What the stepping loop writes into the rows of its table, and what it leaves alone."""

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

from stepwell._backends.inline import InlineWorker
from stepwell._buffers.table import Schema
from stepwell._protocol.commands import Attach, Build, Recover, Reset, Step
from stepwell._protocol.config import WorkerConfig, WorkerSpec
from stepwell._protocol.deadlines import Deadlines
from stepwell._protocol.failures import FailureAction, FailurePolicy, FailureState
from stepwell._protocol.payloads import ByReference
from tests.support.envs import Counter, T, break_down, staggered, when

ROWS = 3


class Stepper:
    """A worker whose environments have been reset, and the columns of its table."""

    def __init__(self, mode=AutoresetMode.NEXT_STEP, **hooks):
        config = WorkerConfig(mode, FailurePolicy("restart"), Deadlines())
        factories = list(map(ByReference, staggered(ROWS, **hooks)))
        self.worker = InlineWorker(WorkerSpec(range(ROWS), factories, config), None).worker
        spaces = Counter().observation_space, Counter().action_space
        schema = Schema(ROWS, *spaces, None, with_finals=mode is AutoresetMode.SAME_STEP)
        self.worker.handle(Build())
        self.worker.handle(Attach(schema, bytearray(schema.nbytes)))
        self.worker.handle(Reset(None, [0] * ROWS, [0] * ROWS, [None] * ROWS))
        self.columns = self.worker.attachment.table.columns
        self.obs = self.columns["observation 0"]

    def step(self, rows=None):
        return self.worker.handle(step_of(rows))

    def frames(self, steps):
        """Takes steps that need no reply, and returns the table before and after each."""
        frames = [{name: it.copy() for name, it in self.columns.items()}]
        for _ in range(steps):
            assert self.step() is None
            frames.append({name: it.copy() for name, it in self.columns.items()})
        return {name: np.stack([frame[name] for frame in frames]) for name in self.columns}


def step_of(rows):
    return Step(rows, [0] * len(rows or range(ROWS)))


def test_each_step_fills_its_rows():
    frames = Stepper().frames(5)
    assert frames["observation 0"][:, :, T].T.tolist() == [
        [0, 1, 2, 0, 1, 2],
        [0, 1, 2, 3, 0, 1],
        [0, 1, 2, 3, 4, 0],
    ]
    assert np.argwhere(frames["terminated"]).tolist() == [[2, 0], [3, 1], [4, 2], [5, 0]]
    assert np.argwhere(frames["invalid"][1:]).tolist() == [[2, 0], [3, 1], [4, 2]]
    assert np.argwhere(frames["reward"][1:] != 1).tolist() == [[2, 0], [3, 1], [4, 2]]


def test_same_step_autoreset_leaves_final_observations_in_the_table():
    frames = Stepper(AutoresetMode.SAME_STEP).frames(3)
    assert np.argwhere(frames["has_final"]).tolist() == [[2, 0], [3, 1]]
    assert frames["final"][2, 0].tolist() == [0, 0, 2]
    assert frames["observation 0"][2, 0].tolist() == [0, 1, 0]


def test_a_subset_writes_only_its_rows():
    stepper = Stepper()
    stepper.obs[:], stepper.columns["invalid"][:] = -1, False
    for _ in range(3):
        stepper.step([2, 0])
    assert stepper.obs.tolist() == [[0, 1, 0], [-1, -1, -1], [2, 0, 3]]
    assert stepper.columns["invalid"].tolist() == [True, False, False]


def test_a_step_clears_the_old_flags_of_its_own_rows_only():
    stepper = Stepper()
    for _ in range(2):
        stepper.step()
    stepper.step([1])
    assert stepper.columns["terminated"].tolist() == [True, True, False]
    stepper.step([0])
    assert stepper.columns["terminated"].tolist() == [False, True, False]


def test_a_failed_row_waits_for_a_decision_and_keeps_its_observation():
    stepper = Stepper(on_step=when(break_down, index=1, t=2))
    stepper.step()
    paused = stepper.step()
    assert (paused.is_paused, paused.result.failure.env_id) == (True, 1)
    assert stepper.obs.tolist() == [[0, 0, 2], [1, 0, 1], [2, 0, 2]]

    refused = stepper.step([2])
    assert (refused.is_paused, refused.result) == (True, None)
    assert stepper.worker.handle(Recover(FailureAction.RESTART, FailureState(1))) is None
    assert not stepper.step().is_paused
    assert stepper.obs.tolist() == [[0, 0, 2], [1, 0, 1], [2, 0, 2]]
    assert stepper.columns["invalid"].tolist() == [False, True, False]
    assert stepper.columns["truncated"].tolist() == [False, True, False]
    assert stepper.columns["reward"].tolist() == [1, 0, 1]


@pytest.mark.parametrize("rows", [None, [2, 0]], ids=str)
def test_a_probe_makes_each_call_in_order(rows):
    stepper, seen = Stepper(), []
    block = stepper.worker.attachment.block
    block.run(step_of(rows), lambda row, step, action: seen.append(row) or step(action))
    assert seen == (rows or [0, 1, 2])
    assert set(stepper.obs[seen, T]) == {1}
