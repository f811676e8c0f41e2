"""Keeps what a rollout's policy chooses, its actions and its record, in a column of the store.

Their dtypes and shapes are known only once the policy has run. So a worker has a part of the column
to itself, and writes each step there as one item of a form that it tells the pool once.
"""

from itertools import repeat
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stepwell._buffers.actions import PackedActions

CHOICE_BYTES = 256
"""The room for one step of one environment. Only what is written takes memory."""

Record: TypeAlias = dict[str, NDArray[Any]]


class Form(NamedTuple):
    """Says how one step's bytes are to be read."""

    action_code: str
    action_bytes: int
    record: list[tuple[str, np.dtype[Any], tuple[int, ...]]]


class Choices:
    """Writes and reads one worker's part of the column, which is `[position, step, byte]`.

    Attributes:
        form: That of the first step that was written. The reader must be given it.
    """

    def __init__(self, part: NDArray[np.uint8]) -> None:
        self.form: Form | None = None
        self._memory, self._room = part.reshape(-1).data, len(part) * CHOICE_BYTES

    def write(self, step: int, actions: Any, record: Record) -> bool:
        """Write a step, if it is arrays of numbers that fit the form. Return whether it is."""
        if type(actions) is not tuple or type(actions[0]) is not str:
            return False
        form = (
            actions[0],
            len(actions[1]),
            [(key, it.dtype, it.shape) for key, it in record.items()],
        )
        if form != self.form:
            nbytes = len(actions[1]) + sum([it.nbytes for it in record.values()])
            are_numbers = all([it.dtype.kind in "biufc" for it in record.values()])
            if self.form or nbytes > self._room or not are_numbers:
                return False
            self.form = Form(*form)
        data = b"".join([actions[1], *map(np.ndarray.tobytes, record.values())])
        self._memory[step * len(data) : (step + 1) * len(data)] = data
        return True

    def read(self, steps: range) -> tuple[list[PackedActions], Record]:
        """Return a copy of these steps' actions, and of their record as `[step, row, ...]`."""
        assert self.form is not None
        code, action_bytes, record = self.form
        item = np.dtype([("", f"V{action_bytes}"), *[("", *it[1:]) for it in record]])
        items = np.frombuffer(self._memory, item, len(steps), steps.start * item.itemsize)
        actions, *arrays = [items[name] for name in item.names or ()]
        by_name = {name: it.copy() for (name, _, _), it in zip(record, arrays, strict=True)}
        return list(zip(repeat(code), actions.tolist())), by_name
