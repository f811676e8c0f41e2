"""The shortest way through a step of every environment, for actions that are one plain array.

With cheap environments, the caller's work between two steps is most of the overhead. So this
checks the actions against the last ones, pickles nothing, and needs no tickets unless a worker is
slow or has something to say.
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
        self._needs_tickets = crew.rules.journal
        self._lines: list[Line] = []

    def run(self, actions: Any) -> list[Ticket] | None:
        """Steps and waits briefly. Returns the tickets that are still to be waited for: none at
        all if every worker has answered with nothing to say. `None` if the general way is needed.
        """
        if not self._fits(actions):
            return None
        header, data, numbers = self._header, actions.tobytes(), []
        for line in self._lines:
            if line.answered != line.queued or line.ended:
                return None
            numbers.append(line.queued)
        if self._needs_tickets:
            return self._submit(data, numbers)
        try:
            for line, post, part in self._posts:
                post(line.queued, header + data[part])
            self._flush()
            for line, reply in self._replies:
                if (answer := reply(line.queued, True)) or answer is None:
                    break
            else:
                for line in self._lines:
                    line.queued = line.answered = line.queued + 1
                return []
        except BaseException:
            self._submit(data, numbers)  # So that the replies are not taken for later ones.
            raise
        return self._submit(data, numbers)

    def start(self, actions: Any) -> list[Ticket] | None:
        """Steps without waiting. `None` if the general way is needed."""
        if not self._fits(actions) or any([line.busy or line.ended for line in self._lines]):
            return None
        return self._submit(actions.tobytes(), [line.queued for line in self._lines])

    def _fits(self, actions: Any) -> bool:
        return type(actions) is np.ndarray and (
            (
                actions.dtype is self._dtype
                and actions.shape == self._shape
                and self._lines == self._crew.lines
            )
            or self._prepare(actions)
        )

    def _submit(self, data: bytes, numbers: list[int]) -> list[Ticket]:
        """Posting a request again does nothing. The tickets are good until the next step."""
        for (line, _, part), ticket, number in zip(self._posts, self._tickets, numbers):  # noqa: B905
            if line.queued == number:
                ticket.payload = self._header + data[part]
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
        lines = self._crew.lines
        self._posts = [
            (line, line.worker.post, own) for line, own in zip(lines, parts, strict=True)
        ]
        self._replies = [(line, line.worker.reply) for line in lines]
        self._header = raw_step(code)
        self._dtype, self._shape, self._lines = actions.dtype, actions.shape, list(self._crew.lines)
        return True
