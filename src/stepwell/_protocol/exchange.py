"""What passes between a pool and a host, which runs many of its workers behind one link.

A link answers in order, and the workers behind it do not. So the pool sends orders, and the host
answers with reports as soon as it has any. A worker is known by a key, which is new for each
replacement. Orders and reports are plain tuples, since one exchange may have hundreds, and named
ones are slow to pickle.
"""

from dataclasses import dataclass
from typing import Any, TypeAlias

from stepwell._protocol.status import Activity

Item: TypeAlias = tuple[int, int, int, Any]
"""An order or a report: its kind, the worker's key, the number of any command that it is for, and
its content."""

START, ATTACH, RUN, STOP_ROLLOUTS, INTERRUPT, KILL, TERMINATE, DEPOSIT = range(8)
"""The kinds of order. `START` has what the host needs to start the worker, `ATTACH` an encoded
`Attach` and the bytes of the worker's table, and `RUN` any other encoded command. `TERMINATE` has
its grace in seconds, and `DEPOSIT` the answer to a question."""

REPLY, PARTIAL_REPLY, CALL, OVERDUE_CALL, BLOCKED_LOOP, DEATH, NOTICE = range(7)
"""The kinds of report. `REPLY` has an encoded reply, the rows that the command was for (`None` for
all), and their contents if it wrote them. `CALL` and the next two have a `Call`."""

Call: TypeAlias = tuple[Activity | None, float, str]
"""What a worker is doing, for how many seconds so far, and its stack if the host has taken it."""

NO_CALL: Call = None, 0.0, ""
NO_KEY = -1


@dataclass(slots=True)
class Exchange:
    """Have a worker with subworkers carry out the orders. The result is a list of reports."""

    orders: list[Item]
    patience: float
    """The most seconds to wait for a report."""
