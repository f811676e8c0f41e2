"""Edits one field of a stored file at a time."""

import base64
import io
import os
import random
import re
from functools import partial

import numpy as np
from gymnasium.error import ResetNeeded

import stepwell
from stepwell import ReplayError
from stepwell._pool.storage import archive
from tests.support.compare import assert_identical
from tests.support.stateful import torques

EACH = int(os.environ.get("STEPWELL_TEST_EDITS", "3"))
"""How many edits of each field to try. 99 tries all."""

_REMOVED = object()
_VALUES = [
    *(_REMOVED, None, True, 0, -1, 7, 2**63 - 1, 2**300, 0.5, "", "text", b"x"),
    *([], [None], [[1, 2]], (), ("object", {}), {}, {"key": 1}),
    *(np.zeros(0), np.zeros(7), np.zeros((2, 2), int), np.zeros((10**9, 0)), np.array(["a", "b"])),
]


def fields(value, path=()):
    """The path of every field. Of a list of like items, only the first and the last count."""
    yield path
    if isinstance(value, dict):
        keys = list(value)
    elif isinstance(value, list | tuple):
        is_uniform = len({type(it) for it in value}) == 1 and len(value) > 3
        keys = [0, len(value) - 1] if is_uniform else range(len(value))
    else:
        keys = []
    for key in keys:
        yield from fields(value[key], (*path, key))


def edited(value, path, new):
    if not path:
        return None if new is _REMOVED else new
    copy = dict(value) if isinstance(value, dict) else list(value)
    if len(path) == 1 and new is _REMOVED:
        del copy[path[0]]
    else:
        copy[path[0]] = edited(value[path[0]], path[1:], new)
    return type(value)(copy)


def edits(data, kind, each=EACH):
    """Yields a description and the bytes of `each` edits of every field of a file."""
    content, chance = archive.read(io.BytesIO(data), kind), random.Random(0)
    for path in fields(content):
        for new in [_REMOVED, *chance.sample(_VALUES[1:], min(each, len(_VALUES)) - 1)]:
            file = io.BytesIO()
            archive.write(file, kind, edited(content, path, new))
            yield f"{path} = {'removed' if new is _REMOVED else repr(new)}", file.getvalue()


def assert_loads_or_is_refused(cases, load, start, look, go_on):
    """Each case loads and goes on, or is refused with nothing changed, or does not replay."""
    faults, refused = [], 0
    load(start)
    for name, data in cases:
        before = look()
        try:
            try:
                load(data)
            except ValueError as error:
                assert re.match("the (file|state|snapshot) ", str(error)), error  # noqa: PT017
                assert_identical(look(), before)
                refused += 1
                continue
            go_on()
        except (ReplayError, ResetNeeded):
            load(start)
        except Exception as error:
            faults.append(f"{name}: {error!r:.150}")
            load(start)
    assert not faults, "\n".join(faults)
    assert refused > 20


def vector_edits(envs, inner):
    """Tries edits of the state of the wrappers around `inner`, which holds two pendulums."""

    def go_on():
        for step in range(8):
            envs.step(torques(step, 2))
        return stepwell.state_dict(envs)

    def load(data):
        stepwell.load_state_dict(envs, {**state, "wrappers": base64.b64encode(data).decode()})

    envs.reset()
    state = go_on()
    data = base64.b64decode(state["wrappers"])
    with np.errstate(all="ignore"):  # A variance may have become negative.
        look = partial(inner.pool.map, id)
        assert_loads_or_is_refused(edits(data, "wrappers"), load, data, look, go_on)
