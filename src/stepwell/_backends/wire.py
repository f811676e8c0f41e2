"""Turns commands and replies into bytes and back, for workers in other processes.

Anything can be pickled. The forms that occur on every step have shorter ones, told apart by their
first byte, because pickling an instance of a class takes several microseconds.
"""

import pickle
from contextlib import suppress
from typing import Any

from stepwell._backends import pickling
from stepwell._buffers.actions import are_raw, is_raw
from stepwell._buffers.freezing import raw_form, thaw
from stepwell._protocol.commands import (
    OMITS_SAME_TEXT,
    Attach,
    InstanceCall,
    PolicySource,
    Recover,
    Restore,
    Run,
    Step,
)
from stepwell._protocol.replies import CarriedState, Failure, Overflow, Reply

_STEP, _INSTANCE_CALL, _OVERFLOW, _RESULT = b"\1", b"\2", b"\3", b"\4"
_INSTANCE_STEP, _OBSERVED, _PAUSED = b"\5", b"\6", b"\7"
_LAST_TAG, _PICKLE = 7, pickle.PROTO[0]
_PROTOCOL = pickle.HIGHEST_PROTOCOL


def encode_command(command: Any) -> bytes:
    """Encode a command. A step of a whole block with one array is its dtype's letter and bytes."""
    if type(command) is Step:
        actions = command.actions
        if command.rows is None and type(actions[0]) is str and type(actions) is tuple:
            return actions[0].encode() + actions[1]
        fields = command.rows, actions
        return _STEP + (
            pickle.dumps(fields, _PROTOCOL) if is_raw(actions) else pickling.for_worker(fields)
        )
    if type(command) is InstanceCall:
        call = command.method, command.arguments, command.cores
        try:
            if command.method == "step" and (action := raw_form(command.arguments[0])):
                return _INSTANCE_STEP + pickle.dumps((action, command.cores), _PROTOCOL)
            return _INSTANCE_CALL + pickle.dumps(call, _PROTOCOL)
        except Exception:
            return _INSTANCE_CALL + pickling.for_worker(call)  # Its class can't be imported.
    holds_users_values = isinstance(command, Attach | Restore | Recover)
    if type(command) is Run:
        source = command.source
        has_objects = isinstance(source, list) and not are_raw(source)
        holds_users_values = has_objects or isinstance(source, PolicySource)
    if holds_users_values:
        return pickling.for_worker(command)
    return pickle.dumps(command, _PROTOCOL)


def decode_command(message: bytes) -> Any:
    first = message[0]
    if first == _PICKLE:
        return pickle.loads(message)
    if first > _LAST_TAG:
        return Step(None, (chr(first & ~OMITS_SAME_TEXT), message[1:]), first > OMITS_SAME_TEXT)
    fields = pickle.loads(memoryview(message)[1:])
    if first == _INSTANCE_STEP[0]:
        return InstanceCall("step", (thaw(fields[0]),), fields[1])
    return Step(*fields) if first == _STEP[0] else InstanceCall(*fields)


def encode_reply(reply: Reply) -> bytes:
    """Encode a reply. One whose result can't be pickled reports that as a failure."""
    result = reply.result
    if not (reply.events or reply.is_paused):
        try:
            if type(result) is Overflow:
                fields = result.infos, result.variable_observations, result.finals
                return _OVERFLOW + pickle.dumps(fields, _PROTOCOL)
            if type(result) is tuple and result and (observation := raw_form(result[0])):
                return _OBSERVED + pickle.dumps((observation, result[1:]), _PROTOCOL)
            return _RESULT + pickle.dumps(result, _PROTOCOL)
        except Exception:
            pass
    elif not reply.is_paused and all([type(event) is CarriedState for event in reply.events]):
        with suppress(Exception):  # These are plain data.
            return pickle.dumps(reply, _PROTOCOL)
    try:
        return _PAUSED * reply.is_paused + pickling.for_caller(reply)
    except Exception as cause:
        error = pickle.PicklingError(f"a result could not be sent to the caller: {cause}")
        return pickling.for_caller(Reply(None, [*reply.events, Failure(None, None, error)]))


def is_paused(message: bytes) -> bool:
    """Return whether a reply is of an unfinished command, whose rows must not be read."""
    return message[:1] == _PAUSED


def decode_reply(message: bytes) -> Reply:
    if message[0] == _PICKLE:
        reply: Reply = pickle.loads(message)
        return reply
    if is_paused(message):
        return decode_reply(message[1:])
    value = pickle.loads(memoryview(message)[1:])
    if message[0] == _OBSERVED[0]:
        return Reply((thaw(value[0]), *value[1]))
    return Reply(Overflow(*value) if message[0] == _OVERFLOW[0] else value)
