"""The loop in C gives what its twin gives, for any value that an environment returns."""

import array
import ctypes
import gc
import itertools
import signal
import sys
from collections import OrderedDict, namedtuple
from contextlib import suppress
from decimal import Decimal
from functools import partial
from unittest import mock

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from hypothesis import given, settings
from hypothesis import strategies as st

from stepwell._backends.inline import InlineWorker
from stepwell._buffers.row_writers import RowWriter
from stepwell._buffers.table import Schema
from stepwell._native import _extension
from stepwell._protocol.commands import Attach, Build, Recover, Reset, Step
from stepwell._protocol.config import WorkerConfig, WorkerSpec
from stepwell._protocol.deadlines import Deadlines
from stepwell._protocol.failures import FailureAction, FailurePolicy, FailureState
from stepwell._protocol.payloads import ByReference
from stepwell._protocol.replies import Failure
from stepwell._protocol.status import ACTIVITY
from stepwell._worker.blocks import row_loop, serial

ROWS = 3
FLOATS, INTS = spaces.Box(-9, 9, (2,)), spaces.Box(-9, 9, (2,), np.int64)
SPACES = {
    "floats": FLOATS,
    "ints": INTS,
    "bools": spaces.Box(0, 1, (2,), np.bool_),
    "halves": spaces.Box(-9, 9, (2,), np.float16),
    "image": spaces.Box(0, 255, (1, 2), np.uint8),
    "discrete": spaces.Discrete(9),
    "matrix": spaces.Box(-9, 9, (2, 2)),
    "scalar": spaces.Box(-9, 9, ()),
    "small discrete": spaces.Discrete(9, dtype=np.int8),
    "dict": spaces.Dict(a=FLOATS),
    "mixed dict": spaces.Dict(a=spaces.Box(-9, 9, (2, 2)), b=spaces.Discrete(9), c=spaces.Text(3)),
}


class ArraySubclass(np.ndarray):
    pass


class FloatSubclass(float):
    def __float__(self):
        return 7.0


class Key(str):
    pass


class Undecided:
    def __bool__(self):
        raise ValueError("neither true nor false")

    def __repr__(self):
        return "Undecided()"


class Interrupts:
    """Its conversion raises what is no `Exception`."""

    def __float__(self):
        raise KeyboardInterrupt

    def __repr__(self):
        return "Interrupts()"


PAIR = np.array([1.5, -2], np.float32)
MATRIX = np.array([[1, 2], [3, 4]], np.float32)
ARRAYS = [
    PAIR,
    *[np.array([1, 0]).astype(code) for code in "?bBhHiIlLqQefdgFO"],
    np.array([np.nan, -0.0], np.float32),
    PAIR.astype(">f4"),
    PAIR[::-1],
    np.arange(4, dtype=np.float32)[::2],
    np.broadcast_to(np.float32(3), (2,)),
    np.frombuffer(b"\0" + PAIR.tobytes(), np.float32, offset=1),
    np.frombuffer(PAIR.tobytes(), np.float32),
    PAIR.view(ArraySubclass),
    np.ma.array(PAIR, mask=[0, 1]),
    PAIR.reshape(1, 2),
    PAIR[:1],
    PAIR[:0],
    np.zeros(3, np.float32),
    np.array(4),
    np.array([1, 2], "M8[s]"),
    np.array(["a", "b"]),
    *[MATRIX, MATRIX.T, MATRIX.ravel(), MATRIX[None], MATRIX.view(ArraySubclass)],
    *[MATRIX.astype(code) for code in (">f4", "i4", "f8")],
    *[np.array([[7, 8]], np.uint8), np.array([[7], [8]], np.uint8), np.array(2.5, np.float32)],
    *[True, -4, 300, 2**63, np.int64(-5), np.int32(6), np.uint64(2**63), 2.0, 2.5],
    {"a": MATRIX, "b": 2, "c": "abc"},
    {"a": MATRIX.T, "b": np.int64(3), "c": ["d"]},
    {"a": MATRIX * 2, "b": 2**70, "c": "e"},
    {"a": MATRIX * 3, "c": "f"},
    OrderedDict(c="g", b=4, a=MATRIX * 4, extra=None),
    array.array("f", [5, 6]),
    [1, 0],
    (2.5, 3),
    b"ab",
    {"a": PAIR},
    {"a": PAIR[::-1]},
    {},
    3,
    None,
]
NUMBERS = [0.5, -0.0, float("nan"), 3, 2**70, -(2**63), True, None, "1", FloatSubclass(2)]
NUMBERS += [np.dtype(code).type(1) for code in "?bBhilqQefd"]
NUMBERS += [np.array([2.5]), np.array(1.5), Decimal("0.25"), 1j]
FLAGS = [False, False, np.False_, 0, None, True, np.True_, 2, np.array([True]), PAIR, Undecided()]
ERRORS = [ValueError("broken"), StopIteration(), SystemExit(3), KeyboardInterrupt()]
Named = namedtuple("Named", "observation reward terminated truncated info")
FORMS = [tuple] * 6 + [list, iter, Named._make, lambda it: it[:4], lambda it: (*it, 0), len]

keys = st.sampled_from(["a", "b", "".join(["lo", "ng"]), "long", "é", "", 7, Key("a")])
plain_numbers = st.sampled_from([0.5, 2.0, 3, True, np.float32(2), np.int32(-4), np.uint8(9)])
dicts = st.dictionaries(keys, plain_numbers | st.sampled_from(NUMBERS), max_size=3)
infos = dicts | dicts.map(OrderedDict) | st.sampled_from([{}, None, PAIR, [1]])
transitions = st.tuples(
    st.just(PAIR) | st.sampled_from(ARRAYS),
    st.just(0.5) | st.sampled_from([*NUMBERS, *ARRAYS, Interrupts()]),
    st.just(False) | st.sampled_from(FLAGS),
    st.just(False) | st.sampled_from(FLAGS),
    infos,
)
results = st.tuples(st.sampled_from(FORMS), transitions)


class Scripted(gymnasium.Env):
    action_space, reward_space = spaces.Discrete(2), FLOATS

    def __init__(self, space, script):
        self.observation_space, self.script = space, script

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(0)
        return self.observation_space.sample(), {}

    def step(self, action):
        result = next(self.script)
        if isinstance(result, BaseException):
            raise type(result)(*result.args)
        form, transition = result
        return form(transition)


class Run:
    """A block whose environments return the entries of `script` in turn, again and again."""

    def __init__(self, loop, script, space=FLOATS, mode="SameStep", policy="raise", vectors=False):
        self.loop, mode = loop, AutoresetMode(mode)
        self.action = FailureAction[policy.upper()]
        failures = FailurePolicy(policy, max_restarts=10**9, restart_delay=0)
        config = WorkerConfig(mode, failures, Deadlines(), vector_rewards=vectors)
        make = ByReference(partial(Scripted, space, itertools.cycle(script)))
        inline = InlineWorker(WorkerSpec(range(ROWS), [make] * ROWS, config), None)
        self.worker, self.words = inline.worker, inline.status.words
        all_spaces = space, Scripted.action_space, FLOATS if vectors else None
        schema = Schema(ROWS, *all_spaces, with_finals=mode is AutoresetMode.SAME_STEP)
        self.worker.handle(Build())
        self.worker.handle(Attach(schema, bytearray(schema.nbytes)))
        self.worker.handle(Reset(None, [0] * ROWS, [0] * ROWS, [None] * ROWS))

    def step(self, rows=None):
        """Returns all that the step has left behind, in a form that can be compared."""
        attachment, raised, failures = self.worker.attachment, None, []
        with mock.patch.object(serial, "_step_rows", self.loop):
            try:
                attachment.block.run(Step(rows, [0] * len(rows or range(ROWS))))
                recovering, recovery = attachment.block.recover(), None
                with suppress(StopIteration):
                    while True:
                        failures.append(recovering.send(recovery).failure)
                        recovery = Recover(self.action, FailureState())
            except BaseException as error:
                raised = repr(error), self.words[ACTIVITY] % 2**32
        events = [
            (it.env_id, it.stage, repr(it.error)) if type(it) is Failure else it
            for it in failures + self.worker._events
        ]
        self.worker._events.clear()
        columns = {name: it.tobytes() for name, it in attachment.table.columns.items()}
        notes = self.out.infos, self.out.finals, self.out.invalid, self.out.has_record
        notes += (self.out.buffers.observations.read_variable(range(ROWS)),)
        return raised, events, repr(notes), {k: v for k, v in columns.items() if "seconds" not in k}

    @property
    def out(self):
        return self.worker.attachment.out


def assert_same(script, steps=(None,) * 4, **settings):
    native, twin = (Run(it.step_rows, script, **settings) for it in (_extension, row_loop))
    for rows in steps:
        assert native.step(rows) == twin.step(rows)


pytestmark = pytest.mark.filterwarnings("ignore")  # NumPy's, about casts.


@pytest.mark.parametrize("space", SPACES)
@pytest.mark.parametrize("ends", [False, True])
def test_every_form_of_array_as_observation_and_as_reward(space, ends):
    script = [(tuple, (value, value, ends, False, {})) for value in ARRAYS]
    assert_same(script, [[0]] * len(script), space=SPACES[space], vectors=True)


def test_every_form_of_number_as_reward_and_in_an_info():
    for number in NUMBERS:
        assert_same([(tuple, (PAIR, number, False, False, {"x": 1.0, "y": number}))])


def test_numbers_of_one_type_that_do_and_do_not_fit_a_record():
    numbers = [1, 2**63 - 1, 2**63, -(2**63), -(2**63) - 1]
    assert_same([(tuple, (PAIR, 0.0, False, False, {"x": number})) for number in numbers])


@pytest.mark.parametrize("kind", [np.float64, np.float32, np.int64, np.int32, np.uint8])
def test_the_extremes_of_each_type_that_a_record_holds(kind):
    limits = (np.finfo if issubclass(kind, np.floating) else np.iinfo)(kind)
    numbers = [kind(1), kind(limits.min), kind(limits.max)]
    assert_same([(tuple, (PAIR, 0.0, False, False, {"x": it, "y": it})) for it in numbers])


@settings(max_examples=300)
@given(
    script=st.lists(results | results | results | st.sampled_from(ERRORS), min_size=1, max_size=7),
    steps=st.lists(st.sampled_from([None, None, [2, 0], [1]]), min_size=5, max_size=5),
    mode=st.sampled_from([mode.value for mode in AutoresetMode]),
    policy=st.sampled_from(["raise", "restart"]),
    vectors=st.booleans(),
)
def test_any_mixture_of_values_and_errors(script, steps, mode, policy, vectors):
    assert_same(script, steps, mode=mode, policy=policy, vectors=vectors)


def test_infos_of_a_known_kind_need_no_python():
    infos = [{"a": 1.0, "b": np.int64(2)}, {"b": np.int64(3)}]
    run = Run(_extension.step_rows, [(tuple, (PAIR, 0.5, False, False, it)) for it in infos])
    run.step()
    run.worker.attachment.serial.records.write = None
    assert run.step()[0] is None
    assert run.out.has_record == [True] * ROWS


def test_images_and_indices_in_a_dict_need_no_python():
    script = [(tuple, ({"a": MATRIX, "b": it}, 0.5, False, False, {})) for it in (1, np.int64(2))]
    space = spaces.Dict(a=SPACES["matrix"], b=SPACES["discrete"])
    run = Run(_extension.step_rows, script, space)
    with mock.patch.object(RowWriter, "__setitem__") as in_python:
        run.step()

    in_python.assert_not_called()
    written = run.out.buffers.observations.read(slice(None), True)
    assert written["a"].tolist() == [MATRIX.tolist()] * ROWS
    assert written["b"].tolist() == [1, 2, 1]


def test_writing_dicts_neither_gains_nor_loses_a_reference():
    observations = [it for it in ARRAYS if isinstance(it, dict)]
    script = [(tuple, (it, 0.5, False, False, {})) for it in observations]
    run = Run(_extension.step_rows, script, SPACES["mixed dict"])
    watched = [*observations, MATRIX, PAIR, *[it for _, it in run.out.observations[0].writers]]

    def counts(rounds):
        for _ in range(rounds * len(script)):
            run.step([0])
        gc.collect()
        return list(map(sys.getrefcount, watched))

    assert counts(1) == counts(10)


@pytest.mark.parametrize("policy", ["raise", "restart"])
def test_no_reference_is_gained_or_lost(policy):
    observation, reward, info = PAIR.copy(), np.float64(0.125), {"x": np.float64(2)}
    odd_info, flag = {"text": "words"}, Undecided()
    usual = observation, reward, False, False, info
    script = [(form, usual) for form in FORMS]
    script += [(tuple, (observation[::-1], [reward], True, False, odd_info))]
    script += [(tuple, (None, None, False, True, info)), (tuple, (observation, 0, flag, 0, {}))]
    script += [*ERRORS, (tuple, (observation, Interrupts(), False, False, {}))]
    run = Run(_extension.step_rows, script, policy=policy)
    block, out = run.worker.attachment.serial, run.out
    watched = [observation, reward, info, info["x"], odd_info, flag, usual, block, out, run.words]
    watched += [out.rewards, out.has_record, out.observations, *out.observations, *out.records]
    watched += [block.records, block.records.plans, block.steps]

    def counts(rounds):
        for _ in range(rounds * len(script)):
            run.step([0])
            run.worker.handle(Reset(None, [0] * ROWS, [0] * ROWS, [None] * ROWS))
        gc.collect()
        return list(map(sys.getrefcount, watched)), len(gc.get_objects())

    (before, objects), (after, objects_later) = counts(3), counts(30)
    assert after == before
    assert objects_later - objects < 30


def test_a_signal_is_handled_between_steps_that_run_no_python(request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell may ignore it.
    request.addfinalizer(partial(signal.signal, signal.SIGINT, before))
    run, taken = Run(_extension.step_rows, [(tuple, (PAIR, 0.5, False, False, {}))]), []
    # Unlike `signal.raise_signal`, this leaves the signal for the interpreter to notice.
    kill = partial(ctypes.PyDLL(None)["raise"], signal.SIGINT)
    results = zip(iter(kill, -1), *[itertools.repeat(it) for it in (0.0, False, False, {})])  # noqa: B905
    steps = [partial(next, results), taken.append, taken.append]
    handler = mock.Mock(step_failed=lambda row, raised: taken.append((row, type(raised))) or 1 / 0)
    handler.write_observation = {}.get  # Also written in C.
    block = run.worker.attachment.serial
    with pytest.raises(ZeroDivisionError) as caught:
        _extension.step_rows(range(3), "abc", steps, run.words, run.out, block.records, handler)
    assert taken == [(1, KeyboardInterrupt)]
    assert type(caught.value.__context__) is KeyboardInterrupt
