"""What a pool needs of any way to run shards."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from stepwell._schema.table import Schema
from stepwell._shard.messages import Parcel, Reply, Request, ShardSpec
from stepwell._shard.progress import Activity, Progress

CUT_SHORT: Reply = (None, [])
"""The reply to a request that ran in the caller, and that a KeyboardInterrupt ended."""


@dataclass(frozen=True)
class Death:
    how: str
    """Completes the sentence "The worker ...", as in "was killed by SIGSEGV"."""
    exitcode: int | None = None
    stack: str = ""
    hint: str = ""


class Worker(Protocol):
    """One running shard. Requests are numbered from 0 and answered in order.

    A KeyboardInterrupt can strike anywhere in the caller, so `post` and `reply` may be repeated
    with the same number, to no further effect.
    """

    window: int
    """How many requests may be unanswered at once."""
    progress: Progress

    def post(self, number: int, payload: Any) -> None: ...

    def reply(self, number: int, spin: bool) -> Any:
        """`None` if it has not come, and empty if it is `None`. With `spin`, waits briefly."""

    def death(self) -> Death | None: ...

    def current_call(self, awaited: int, now: float) -> tuple[Activity | None, float]:
        """What it is doing about request `awaited`, and for how many seconds at the least."""

    def stack(self) -> str:
        """Where it is running now."""

    def interrupt(self) -> None:
        """Gets it out of the current call, if Python can, so that it can close."""

    def halt(self) -> None:
        """Kills it, but keeps the replies that it has sent."""

    def dismiss(self, grace: float) -> None:
        """Ends it and all that it started, by force after `grace` seconds. May be repeated."""


class Transport(Protocol):
    def wrap(self, value: Any) -> Parcel:
        """Captures a user's value as it is now."""

    def wrap_factory(self, factory: Any) -> Parcel: ...

    def start(self, index: int, spec: ShardSpec) -> Worker: ...

    def allocate(self, schema: Schema) -> tuple[memoryview, Any]:
        """Zeroed memory for the table, and the handle by which shards open it."""

    def encode(self, request: Request) -> Any: ...

    def encode_builtin(self, request: Request) -> Any:
        """A faster `encode`, for requests made of builtin types."""

    def decode(self, reply: Any) -> Reply: ...

    def flush(self) -> None:
        """Must follow posts, which may be held back to travel together or in a better order."""

    def wait(self, awaited: Sequence[tuple[Any, int]], seconds: float) -> None:
        """Sleeps until a worker may have died, or may have the reply with the number beside it."""

    def close(self) -> None: ...
