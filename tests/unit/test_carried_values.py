"""A value is copied as plain data, survives a file, and is filled into another."""

import copy
import random
import threading
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium.wrappers.utils import RunningMeanStd
from hypothesis import given, settings
from hypothesis import strategies as st

from stepwell._pool.storage.plain_data import Decoder, Encoder
from stepwell._protocol.carried import Log
from stepwell._worker.envs.carry.values import CannotCarryError, check, fill, flatten
from tests.support.compare import assert_identical

Point = namedtuple("Point", "x y")


@dataclass(frozen=True, slots=True)
class Stage:
    level: int


def first():
    return Stage(0)


def stored(value):
    encoder = Encoder()
    encoded = encoder.encode(flatten(value))
    flat = Decoder(bytes(encoder.data), lambda nbytes: None).decode(encoded)
    check(flat)
    return flat


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(
    ("new", "used"),
    [
        (None, 3),
        (0, np.float32(2)),
        ([], [1, ("a", b"b"), {(1, 2): [None]}]),
        (set(), {1, 2}),
        (frozenset(), frozenset("ab")),
        (deque(maxlen=2), deque([1, 2], 2)),
        (Counter(), Counter("aab")),
        (OrderedDict(b=1), OrderedDict(a=2)),
        (Point(0, 0), Point(1, [2])),
        (Stage(0), Stage(4)),
        ([Stage(0)], [Stage(1)]),
        (defaultdict(first), defaultdict(first, maze=Stage(2))),
        (None, Counter("ab")),
        (None, defaultdict(list, a=[1])),
        (SimpleNamespace(), SimpleNamespace(wins=[1])),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_arrives_whole(new, used, in_place):
    filled = fill(copy.deepcopy(new), stored(used), in_place)
    assert filled == used
    assert type(filled) is type(used)


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_a_generator_goes_on(make):
    used, new = make(1), make(2)
    used.random()
    assert fill(new, stored(used), True) is new
    assert new.random() == used.random()


def test_objects_and_arrays_are_filled_in_place():
    used, new = RunningMeanStd(shape=(2,)), RunningMeanStd(shape=(2,))
    used.update(np.arange(6.0).reshape(3, 2))
    mean = new.mean
    assert fill(new, stored(used), True) is new
    assert new.mean is mean
    assert_identical(vars(new), vars(used))


def test_a_copy_shares_nothing_with_either_value():
    used = {"counts": np.zeros(2), "wins": []}
    flat = flatten(used)
    for value in used, fill(None, flat, True):
        value["counts"] += 1
        value["wins"].append(1)
    assert_identical(flat, {"counts": np.zeros(2), "wins": []})


@pytest.mark.parametrize(
    "value",
    [threading.Lock(), len, int, np.array([None]), {Stage(0): 1}],
    ids=lambda value: type(value).__name__,
)
def test_what_would_lose_something_is_refused(value):
    with pytest.raises(CannotCarryError, match="holds a"):
        flatten([value])


def test_a_cycle_is_refused():
    value = SimpleNamespace()
    value.owner = value
    with pytest.raises(CannotCarryError, match="refers to itself"):
        flatten(value)


def test_an_object_needs_a_counterpart():
    with pytest.raises(CannotCarryError, match="none to fill"):
        fill([], flatten([Stage(1)]), True)


@pytest.mark.parametrize("flat", [("eval", []), ("object", {"__class__": 1}), [("set", {})]])
def test_what_no_copy_holds_is_refused(flat):
    with pytest.raises(ValueError, match="no carried"):
        check(flat)


@settings(max_examples=200)
@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 4))), st.sampled_from([None, 3]))
def test_every_version_of_a_log_keeps_its_entries(additions, limit):
    versions = [(Log(0, 0, [], limit), [])]
    for number, (choice, count) in enumerate(additions):
        log, entries = versions[-1 - choice % 3 % len(versions)]
        added = [(number, index) for index in range(count)]
        later = log.followed_by(Log(log.stop, log.stop + count, list(added), limit))
        versions.append((later, entries + added))
    for log, entries in versions:
        assert (log.stop, log.entries) == (len(entries), entries[log.first :])
        assert len(log.entries) >= min(len(entries), limit or len(entries))
