"""The latest actions of each environment of a block.

Noting a step is one `append` of its packed actions. Now and then those are sorted out by row, and
each row keeps only as many as its running episode has had, up to a limit in bytes.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import chain, repeat
from operator import itemgetter
from typing import Any

from stepwell._buffers.actions import ActionCodec, PackedActions, are_raw
from stepwell._buffers.copying import copy_value
from stepwell._protocol.sizes import size_of

_BYTES_BETWEEN_COMPACTIONS = 1 << 20
_BYTES_OF_A_STEP = 2048  # What any counts for, so that at most 512 come between two compactions.


class ActionLog:
    def __init__(self, codec: ActionCodec, count: int) -> None:
        self._codec = codec
        self._all_rows = range(count)
        self._recent: list[tuple[list[int] | None, PackedActions]] = []
        self._recent_bytes = 0
        self._chunks: list[deque[tuple[Sequence[Any], int]]] = [deque() for _ in range(count)]
        """By row, runs of actions with their sizes."""
        self._lengths = [0] * count
        self._sizes = [0] * count

    def append(self, rows: list[int] | None, actions: PackedActions) -> bool:
        """Note a step, and return whether it is time to `compact`."""
        self._recent.append((rows, actions))
        is_array = type(actions) is tuple and type(actions[1]) is bytes
        self._recent_bytes += _BYTES_OF_A_STEP + (len(actions[1]) if is_array else size_of(actions))
        return self._recent_bytes >= _BYTES_BETWEEN_COMPACTIONS

    def extend(self, rows: list[int] | None, steps: list[PackedActions]) -> bool:
        """Do as `append` for each of many steps."""
        self._recent += zip(repeat(rows), steps)
        own = size_of(steps[0]) * len(steps) if are_raw(steps[:1]) else size_of(steps)
        self._recent_bytes += _BYTES_OF_A_STEP * len(steps) + own
        return self._recent_bytes >= _BYTES_BETWEEN_COMPACTIONS

    def compact(self, needs: list[int], room: list[int]) -> list[int]:
        """Keep the last `needs[row]` actions of each row, and few more, in `room[row]` bytes.

        Return the rows for which that was too little room.
        """
        for row, chunk in self._recent_by_row(needs).items():
            self._chunks[row].append((chunk, size := size_of(chunk)))
            self._lengths[row] += len(chunk)
            self._sizes[row] += size
        self._recent, self._recent_bytes, cut = [], 0, []
        for row, chunks in enumerate(self._chunks):
            while chunks:
                if self._lengths[row] - len(chunks[0][0]) < needs[row]:
                    if self._sizes[row] <= room[row]:
                        break
                    cut.append(row)
                chunk, size = chunks.popleft()
                self._lengths[row] -= len(chunk)
                self._sizes[row] -= size
        return cut

    @property
    def is_compact(self) -> bool:
        return not self._recent

    def latest(self, row: int, count: int) -> list[Any]:
        """Return a row's last `count` actions, or as many as it has. The log must be compact."""
        actions = chain.from_iterable(chunk for chunk, _ in self._chunks[row])
        return list(actions)[-count:] if count > 0 else []

    def _recent_by_row(self, needs: list[int]) -> dict[int, Any]:
        """Return copies, since a view would keep the whole block's actions alive."""
        if not any(map(itemgetter(0), self._recent)):
            stacked = self._codec.stack(list(map(itemgetter(1), self._recent)))
            if stacked is not None:
                return {row: stacked[-need:, row].copy() for row, need in enumerate(needs) if need}
        latest_first: dict[int, list[Any]] = defaultdict(list)
        wanted = {row for row, need in enumerate(needs) if need}
        for rows, packed in reversed(self._recent):
            if not wanted.isdisjoint(rows or self._all_rows):
                for row, action in zip(
                    rows or self._all_rows, self._codec.unpack(packed), strict=True
                ):
                    if row in wanted:
                        latest_first[row].append(copy_value(action))
                        if len(latest_first[row]) == needs[row]:
                            wanted.remove(row)
        return {row: actions[::-1] for row, actions in latest_first.items()}
