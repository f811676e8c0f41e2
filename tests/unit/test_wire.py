"""Commands and replies, as bytes and back."""

import pickle
import threading
from collections import OrderedDict

import numpy as np
import pytest
from gymnasium import spaces

from stepwell._backends import wire
from stepwell._buffers.actions import ActionCodec
from stepwell._protocol.commands import Build, Close, InstanceCall, Rebuild, Reset, Step
from stepwell._protocol.replies import Overflow, Replayed, Reply
from tests.support.compare import assert_identical

BOX = spaces.Box(0, 1, (2,))


def sent(command):
    return wire.decode_command(wire.encode_command(command))


def answered(reply):
    return wire.decode_reply(wire.encode_reply(reply))


ACTIONS = {
    **{code: (BOX, np.eye(2, dtype=code)) for code in "?bBhHiIqQefd"},
    "big-endian": (BOX, np.eye(2, dtype=">f4")),
    "discrete": (spaces.Discrete(5), np.array([4, 0])),
    "list": (spaces.Discrete(5), [4, np.int8(0)]),
    "text": (spaces.Text(5), ["f", "d"]),  # These could be taken for a dtype's letter.
}


@pytest.mark.parametrize("rows", [None, [3, 1]], ids=str)
@pytest.mark.parametrize("name", ACTIONS)
def test_a_step_arrives_with_its_rows_and_uncast_actions(name, rows):
    space, actions = ACTIONS[name]
    codec = ActionCodec(space)
    command = sent(Step(rows, *codec.pack(actions, 2, [slice(0, 2)])))
    assert command.rows == rows
    assert_identical(list(codec.unpack(command.actions)), list(actions))


def test_a_step_of_nested_actions_arrives():
    codec = ActionCodec(spaces.Dict(a=spaces.Discrete(5), b=spaces.Text(5)))
    packed = codec.pack({"a": np.array([1, 2]), "b": ["x", "y"]}, 2, [slice(0, 2)])
    actions = codec.unpack(sent(Step(None, *packed)).actions)
    assert list(actions) == [{"a": 1, "b": "x"}, {"a": 2, "b": "y"}]


def test_the_usual_step_costs_one_byte_more_than_its_actions():
    actions = np.arange(8)
    packed = ActionCodec(spaces.Discrete(9)).pack(actions, 8, [slice(0, 8)])
    assert len(wire.encode_command(Step(None, *packed))) == 1 + actions.nbytes


@pytest.mark.parametrize(
    "command",
    [
        Build(),
        Close(),
        Rebuild([2, 0]),
        Reset(None, [1, 2], [None, 2**70], [None, None]),
        InstanceCall("step", (3,), {0, 1}),
    ],
    ids=lambda command: type(command).__name__,
)
def test_other_commands_arrive_equal(command):
    assert sent(command) == command


VALUES = [
    *[np.dtype(code).type(1) for code in "?bBhHiIlLqQefdgFD"],
    *[np.arange(6).reshape(2, 3).astype(code) for code in ("?", "q", "e", "g", "F", ">f4", "O")],
    *[np.arange(6).reshape(2, 3).T, np.arange(6)[::-2], np.zeros((0, 2)), np.array(2.5)],
    *[np.str_("a"), np.ma.array([1, 2], mask=[0, 1]), 3, None, {}, [np.ones(2)], (np.ones(2),)],
    {"b": np.ones(2), 7: {"inner": np.float32(2)}},
    {"a": np.ones(2), "text": "x"},
    {"a": np.ones(2), "empty": {}},
    OrderedDict(a=np.ones(2)),
]


@pytest.mark.parametrize("value", VALUES, ids=repr)
def test_an_instance_gets_the_very_action_and_gives_the_very_observation(value):
    call = sent(InstanceCall("step", (value,), {1}))
    transition = answered(Reply((value, 0.5, True, False, {"x": 1}))).result

    assert (call.method, call.cores, transition[1:]) == ("step", {1}, (0.5, True, False, {"x": 1}))
    for arrived in *call.arguments, transition[0]:
        assert (type(arrived), repr(arrived)) == (type(value), repr(value))
        assert getattr(arrived, "dtype", None) == getattr(value, "dtype", None)
        assert not isinstance(arrived, np.ndarray) or arrived.flags.writeable


def test_the_usual_step_of_an_instance_needs_no_pickle_of_numpy():
    observation = {"image": np.zeros((2, 2), np.uint8), "direction": np.int64(1)}
    assert b"numpy" not in wire.encode_command(InstanceCall("step", (np.int64(1),)))
    assert b"numpy" not in wire.encode_reply(Reply((observation, 0.0, False, False, {})))


def test_actions_that_only_cloudpickle_can_carry_arrive():
    assert sent(Step(None, [lambda: 7])).actions[0]() == 7
    assert sent(InstanceCall("step", (lambda: 7,))).arguments[0]() == 7


def test_a_dict_of_arrays_arrives_with_keys_that_only_cloudpickle_can_carry():
    action = sent(InstanceCall("step", ({lambda: 7: np.ones(2)},))).arguments[0]
    assert [(key(), value.tolist()) for key, value in action.items()] == [(7, [1, 1])]


@pytest.mark.parametrize("events", [(), [Replayed(3, "it differs")]], ids=["alone", "with events"])
@pytest.mark.parametrize(
    "result", [None, [1, "a"], b"\3", Overflow([], [["a"]], {0: ("last", {"t": 1})})], ids=repr
)
def test_a_reply_arrives_equal(result, events):
    assert answered(Reply(result, events)) == Reply(result, events)


def test_a_result_that_only_cloudpickle_can_carry_arrives():
    assert answered(Reply(lambda: 7)).result() == 7


def test_a_result_that_cannot_be_pickled_becomes_a_failure_after_the_other_events():
    reply = answered(Reply(threading.Lock(), [Replayed(3, None)]))
    replayed, failure = reply.events
    assert (reply.result, replayed) == (None, Replayed(3, None))
    assert isinstance(failure.error, pickle.PicklingError)
    assert "lock" in str(failure.error)
