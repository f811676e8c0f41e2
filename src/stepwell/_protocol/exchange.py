"""What passes between a pool and a worker whose environments each have a subworker.

A worker answers in order, and its subworkers do not. So their commands and replies travel inside
`Exchange` commands, which the worker answers as soon as it has any news.

A subworker is known by a key, which is new for each replacement. Orders and news are plain tuples
`(kind, key, content)`, since an exchange may have hundreds.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from stepwell._protocol.status import Activity

Item: TypeAlias = tuple[int, int, Any]

START, ATTACH, RUN, STOP_ROLLOUTS, INTERRUPT, ABANDON = range(6)
"""The kinds of order. `START` has an `env_id`, `ATTACH` an encoded `Attach` and the bytes of the
subworker's table, and `RUN` any other encoded command."""

REPLY, PARTIAL_REPLY, SLOW_CALL, BLOCKED_LOOP = range(4)
"""The kinds of news. `REPLY` has an encoded reply and the bytes of the table, if the command wrote
it. The last two have a `SlowCall`."""

NO_KEY = -1


@dataclass(slots=True)
class Exchange:
    """Carry out the orders, and wait for news. The result is a list of that."""

    orders: list[Item]
    patience: float
    """The most seconds to wait."""


class SlowCall(NamedTuple):
    """A call that has lasted for a while, or past its deadline. Without `activity`, it is over."""

    activity: Activity | None = None
    seconds: float = 0.0
    stack: str = ""
