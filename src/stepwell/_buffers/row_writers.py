"""Row writers, which each take one row's value as `writer[:] = value`, as a memoryview does.

`_native/row_writers.c` tells the two apart by their first item, and copies the usual values without
calling them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numpy.typing import NDArray


class RowWriter(NamedTuple):
    """Gives a row's value to `write`, which checks and stores it."""

    view: NDArray[Any] | None
    """Where `write` puts the value, if that is a row of one array."""
    write: Callable[[int, Any], None]
    row: int

    def __setitem__(self, everything: slice, value: Any) -> None:
        self.write(self.row, value)


class DictRowWriter(NamedTuple):
    """Gives each value of a dict or tuple to the writer of its key."""

    writers: tuple[tuple[Any, Any], ...]

    def __setitem__(self, everything: slice, value: Any) -> None:
        for key, writer in self.writers:
            writer[everything] = value[key]


def nested_writer(leaves: list[tuple[tuple[Any, ...], Any]]) -> Any:
    """Return the writer of a nested value, from the path and the writer of each of its leaves."""
    if not leaves[0][0]:
        return leaves[0][1]
    by_key: dict[Any, list[Any]] = {}
    for path, writer in leaves:
        by_key.setdefault(path[0], []).append((path[1:], writer))
    return DictRowWriter(tuple([(key, nested_writer(own)) for key, own in by_key.items()]))
