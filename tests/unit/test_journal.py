"""The record of running episodes, fed by hand."""

import random
import tracemalloc

import numpy as np
import pytest
from gymnasium import spaces

from stepwell._buffers.actions import ActionCodec
from stepwell._buffers.table import Schema, Table
from stepwell._pool.partition import Partition
from stepwell._pool.recovery import journal
from stepwell._pool.recovery.journal import Journal
from stepwell._pool.recovery.reproducers import reproducer_of
from stepwell._protocol.payloads import ByReference
from stepwell._protocol.settings import Setting, Settings
from stepwell._protocol.starts import NO_EPISODE, Starts
from stepwell._protocol.state import FailedCall, History, Start
from tests.support.compare import assert_identical

SPACE, ROWS = spaces.Discrete(10**6), 3


class Recording:
    """A journal, with the table that a block would write."""

    def __init__(self, space=SPACE):
        schema = Schema(ROWS, SPACE, space, None, with_backup=True, with_journal=True)
        self.table, self.codec = Table.allocate(schema), ActionCodec(space)
        self.journal = Journal(self.table, self.codec, Partition(ROWS, 1))
        self.starts = Starts(self.table.columns)

    def begin(self, row, seed=0, generator=None, given=False):
        self.starts.begin(row, seed, generator, given)

    def step(self, actions, rows=None):
        count = len(rows or range(ROWS))
        self.table.back_up(rows)
        self.table.columns["steps"][rows or slice(None)] += 1
        self.journal.note_step(0, rows, *self.codec.pack(actions, count, [slice(None)]))

    def episode(self, row):
        return self.journal.episode(row, Settings())


@pytest.fixture
def recording():
    return Recording()


def test_there_is_no_episode_before_a_reset_or_after_a_failure(recording):
    assert recording.episode(0) == NO_EPISODE
    recording.begin(0)
    assert recording.episode(0).actions == []
    recording.starts.forget(0)
    assert recording.episode(0) == NO_EPISODE


@pytest.mark.parametrize("seed", [0, 7, 2**128, 2**256 - 1], ids=lambda seed: seed.bit_length())
def test_a_seed_comes_back(seed, recording):
    recording.begin(1, seed)
    assert recording.episode(1).start == Start(seed, None, None)


def test_a_generators_state_comes_back_with_its_spare_bits(recording):
    generator = np.random.default_rng(0)
    generator.integers(9, dtype=np.uint32)
    recording.begin(0, None, generator.bit_generator.state)
    assert recording.episode(0).start == Start(None, generator.bit_generator.state, None)


def test_a_start_that_does_not_fit_is_unknown_and_not_wrong(recording):
    recording.begin(0, 2**256)
    recording.begin(1, None, np.random.MT19937(0).state)
    assert recording.episode(0).start == recording.episode(1).start == Start(None, None, None)


def test_given_options_belong_to_one_episode(recording):
    options = ByReference({"level": 2})
    recording.journal.note_options([0], [options])
    recording.begin(0, given=True)
    assert recording.episode(0).start.options is options
    recording.begin(0)
    assert recording.episode(0).start.options is None


@pytest.mark.parametrize("forms", [[np.array], [list], [np.array, np.int32, list]], ids=len)
@pytest.mark.parametrize("subsets", [[None], [None, [2, 0], [1]]], ids=["all", "subsets"])
def test_each_row_has_its_own_episodes_actions_as_they_were_given(subsets, forms, recording):
    chance, expected = random.Random(0), [[] for _ in range(ROWS)]
    for row in range(ROWS):
        recording.begin(row)
    for number in range(1800):
        rows = chance.choice(subsets)
        actions = chance.choice(forms)([ROWS * number + row for row in rows or range(ROWS)])
        recording.step(actions, rows)
        for row, action in zip(rows or range(ROWS), actions, strict=True):
            expected[row].append(action)
        for row, likelihood in enumerate([0, 0.002, 0.3]):
            if chance.random() < likelihood:
                recording.begin(row)
                expected[row] = []
        if number in (3, 700, 701, 1799):
            assert_identical([recording.episode(row).actions for row in range(ROWS)], expected)


def test_an_episode_survives_the_loss_of_the_call_that_ended_it(recording):
    recording.begin(0)
    for action in range(5):
        recording.step([action], [0])
    recording.table.back_up([0])
    recording.begin(0, seed=1)
    assert recording.episode(0).actions == []
    recording.table.roll_back([0])
    assert (recording.episode(0).start.seed, recording.episode(0).actions) == (0, [0, 1, 2, 3, 4])


def test_a_setting_is_noted_with_the_steps_before_it_until_the_episode_ends(recording):
    setting = Setting("set_attr", "wind", ByReference(2))
    recording.begin(0)
    recording.step([1], [0])
    recording.journal.note_setting(0, setting, Settings())
    recording.step([2], [0])
    assert (recording.episode(0).changes, recording.episode(0).actions) == ([(1, setting)], [1, 2])
    recording.begin(0)
    assert recording.episode(0).changes == []


def test_another_journal_goes_on_with_an_episode(recording):
    recording.begin(0, seed=5)
    recording.step([1], [0])
    other = Recording()
    for name in ("start", "steps"):
        other.table.columns[name][:] = recording.table.columns[name]
    other.journal.adopt(0, recording.episode(0))
    other.step([2], [0])
    assert (other.episode(0).start.seed, other.episode(0).actions) == (5, [1, 2])


def test_an_episode_past_the_limit_is_given_up_with_one_warning(monkeypatch, caplog):
    monkeypatch.setattr(journal, "MAX_STEPS", 20)
    recording = Recording()
    recording.begin(1)
    for _ in range(1600):
        recording.step([1], [1])
    assert "limit of 20 steps" in recording.episode(1)
    assert [line.split(" can't")[0] for line in caplog.messages] == ["Environment 1"]
    recording.begin(1)
    recording.step([2], [1])
    assert recording.episode(1).actions == [2]


MIB = 1 << 20
LARGE = {
    "arrays": (spaces.Box(0, 1, (MIB // 32,)), lambda: np.zeros((1, MIB // 32))),
    "text": (spaces.Text(MIB), lambda: ["a" * (MIB // 4)]),
    "nested": (spaces.Dict(say=spaces.Text(MIB)), lambda: {"say": ["a" * (MIB // 4)]}),
}
"""Spaces, each with what makes a batch of one action of a quarter of a MiB."""


def peak_of(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", LARGE)
@pytest.mark.parametrize(("length", "most"), [(10, 8 * MIB), (120, 36 * MIB), (300, 36 * MIB)])
def test_large_actions_are_kept_for_one_episode_and_up_to_the_limit(kind, length, most, caplog):
    space, actions = LARGE[kind]
    recording = Recording(space)

    def work():
        for step in range(600):
            if step % length == 0:
                recording.begin(0)
            recording.step(actions(), [0])

    assert peak_of(work) < most
    if length == 300:
        assert "limit of 32 MiB" in recording.episode(0)
        assert len(caplog.messages) == 2
    else:
        assert (len(recording.episode(0).actions), caplog.messages) == (length, [])


def test_settings_count_towards_the_limit(recording, caplog):
    def work():
        for _ in range(100):
            setting = Setting("set_attr", "map", ByReference(bytes(MIB)))
            recording.journal.note_setting(0, setting, Settings())

    recording.begin(0)
    assert peak_of(work) < 34 * MIB
    assert "limit of 32 MiB" in recording.episode(0)
    assert len(caplog.messages) == 1
    recording.begin(0)
    assert recording.episode(0).changes == []


def test_a_reproducer_needs_the_episode_before_unless_its_reset_was_seeded(recording):
    def reproducer(actions, reset):
        found = reproducer_of(FailedCall(actions, reset), recording.episode(0), History())
        return found.episode.start.seed, found.episode.actions, found.actions, found.resets

    recording.begin(0, seed=5)
    recording.step([1], [0])
    assert reproducer([2], None) == (5, [1], [2], False)
    assert reproducer([2], Start(None, None, None)) == (5, [1], [2], True)
    assert reproducer([], Start(9, None, None)) == (9, [], [], False)
