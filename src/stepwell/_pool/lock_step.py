"""The shortest way through a step of every environment, for actions that are one plain array.

With cheap environments, the caller's work between two steps is most of the overhead. So this
checks the actions against the last ones, reuses its tickets, and pickles nothing.
"""

from typing import Any

import numpy as np

from stepwell._pool.crew import Crew
from stepwell._pool.line import Line, Ticket
from stepwell._schema.actions import ActionCodec
from stepwell._shard.messages import raw_step


class LockStep:
    def __init__(self, crew: Crew, codec: ActionCodec) -> None:
        self._crew = crew
        self._codec = codec
        self._flush = crew.transport.flush
        self._dtype: np.dtype[Any] | None = None
        self._shape: tuple[int, ...] = ()
        self._header = b""
        self._lanes: list[tuple[Line, Ticket, slice]] = []
        self._lines: list[Line] = []

    def start(self, actions: Any) -> list[Ticket] | None:
        """`None` if the general way is needed. The tickets are good until the next call."""
        if type(actions) is not np.ndarray:
            return None
        unchanged = actions.dtype is self._dtype and actions.shape == self._shape
        if not (unchanged and self._lines == self._crew.lines) and not self._prepare(actions):
            return None
        for line in self._lines:
            if line.answered != line.queued or line.ended:
                return None
        header, data = self._header, actions.tobytes()
        for line, ticket, part in self._lanes:
            ticket.payload = header + data[part]
            ticket.done, ticket.result, ticket.error = False, None, None
            line.submit(ticket)
        self._flush()
        return self._tickets

    def _prepare(self, actions: np.ndarray[Any, Any]) -> bool:
        blocks = self._crew.layout.blocks
        code = self._codec.raw_code(actions, blocks[-1].stop)
        if code is None:
            return False
        size = actions[:1].nbytes
        parts = [slice(block.start * size, block.stop * size) for block in blocks]
        shares = self._crew.layout.everyone.shares
        self._tickets = [Ticket(share, ("step",), None) for share in shares]
        self._lanes = list(zip(self._crew.lines, self._tickets, parts, strict=True))
        self._header = raw_step(code)
        self._dtype, self._shape, self._lines = actions.dtype, actions.shape, list(self._crew.lines)
        return True
