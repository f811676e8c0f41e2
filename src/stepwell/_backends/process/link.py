"""The interfaces of a link, which joins a worker process (the server) to its client.

A request is the bytes of one command. `ring` implements links where it can run, else `pipe`.
"""

import select
from collections.abc import Iterator, Sequence
from enum import IntEnum
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from stepwell._backends.wakeup import Wakeup

if TYPE_CHECKING:
    from stepwell._backends.process.store_files import StoreFiles

_MOST_HANDLES = 60  # The most that one wait takes on Windows, before Python 3.13.
_SHORT_WAIT_SECONDS = 0.002


class Spin(IntEnum):
    """For how long a process looks for a message, yielding between looks, before it sleeps."""

    NEVER = 0
    """For use beside spares' resets: yielding to one costs a time slice; a sleeper preempts it."""
    BRIEFLY = 1
    """For when there are more workers than cores."""
    PATIENTLY = 2
    """For when every worker has a core."""


class ClientEnd(Protocol):
    """The end of a link in the process that started the worker."""

    window: int
    connection: Connection
    """Becomes readable when the worker dies, or answers a client that is parked."""
    status_buffer: memoryview
    notice_buffer: memoryview

    def deposit(self, message: bytes) -> None:
        """Leave a message for the worker to take outside the order of requests."""

    def post(self, number: int, message: bytes, /) -> None:
        """Send request `number`, unless it has been sent already."""

    def reply(self, number: int, spin: bool, /) -> Any:
        """Return reply `number`, or `None` if it has not come. With `spin`, it may wait briefly."""

    def partial_replies(self) -> Iterator[bytes]:
        """Yield, and so remove, what a worker that is now idle or dead gave to `answer_partly`."""

    def end_wait(self) -> None:
        """End the worker's present or next `wait_for_client`."""

    def park(self, number: int) -> bool:
        """Ask to be woken by the next reply, and return whether reply `number` is still to come."""

    def unpark(self, woken: bool) -> None:
        """Undo `park`. `woken` says whether `connection` has become readable."""

    def stack_dump(self) -> str:
        """Return all that the worker has written to its `dump_descriptor`."""

    def close(self) -> None: ...


class ServerEnd(Protocol):
    """The end of a link in the worker process."""

    connection: Connection
    status_buffer: memoryview
    notice_buffer: memoryview
    dump_descriptor: int
    channel: Any
    """The `Channel` that `request` and `answer` use, if there is one."""

    def wait_on(self, core: int) -> None:
        """Wait for requests on this core from now on, if the link can choose."""

    def take_deposit(self) -> bytes:
        """Return the client's deposit, or `b""` if there is none. The first is the `StartUp`."""

    def request(self, number: int, waits: bool, /) -> Any:
        """Wait for the next request, which is `number`. Return `None` if the link stops first."""

    def answer(self, number: int, message: bytes, /) -> None:
        """Send the reply to the latest request."""

    def answer_partly(self, message: bytes) -> None:
        """Leave a message that the client reads after the reply, or after this process's death."""

    def wait_for_client(self, wakeup: Wakeup, seconds: float) -> None:
        """Sleep at most `seconds`, until the client calls `end_wait` or `wakeup` is set."""

    def open_table(self, handle: Any) -> memoryview:
        """Map the memory whose handle `LinkFactory.allocate` returned."""

    def open_store(self, handle: Any, /) -> memoryview | None:
        """Map the memory of a file from `LinkFactory.store_files`, or return `None`."""

    def wait_for_hangup(self, seconds: float | None) -> bool:
        """Wait for the client to go, and return whether it has."""

    def stop(self) -> None:
        """Make `request` return, now that the client has gone. Any thread may call this."""


class LinkFactory(Protocol):
    """Creates the shared memory of one pool, and the links to its workers."""

    @property
    def folder(self) -> Path | None:
        """The folder to remove if this process dies."""

    @property
    def store_files(self) -> "StoreFiles | None":
        """The memory into which workers can write rollouts, if there is any."""

    def connect(self, connection: Connection, start_up: bytes, spin: Spin) -> ClientEnd:
        """Create a link over `connection`, deposit `start_up`, and return the client's end.

        The worker's first message on `connection` is a function that opens the other end.
        """

    def flush(self) -> None:
        """Wake the workers that `post` has left asleep. Call it after posts to any that spin."""

    def allocate(self, nbytes: int) -> tuple[memoryview, Any]:
        """Return zeroed shared memory for the table, and the handle by which workers open it."""

    def close(self) -> None: ...


def sleep_until_reply(
    awaited: Sequence[tuple[ClientEnd, int]], seconds: float, wakeup: Wakeup | None = None
) -> None:
    """Sleep at most `seconds`, until a link may have the reply numbered beside it, or a death."""
    woken: list[Any] = []
    try:
        if all([end.park(number) for end, number in awaited]):
            others = [wakeup.reader] if wakeup else []
            woken = readable([*others, *[end.connection for end, _ in awaited]], seconds)
    finally:
        for end, _ in awaited:
            end.unpark(end.connection in woken)


def readable(connections: list[Any], seconds: float) -> list[Any]:
    """Wait at most `seconds` for any connection to be readable, and return those that are."""
    if not hasattr(select, "poll"):
        return _readable_in_groups(connections, seconds)
    poller = select.poll()  # `wait` takes ten times as long to set up.
    by_descriptor = {connection.fileno(): connection for connection in connections}
    for descriptor in by_descriptor:
        poller.register(descriptor, select.POLLIN)
    return [by_descriptor[descriptor] for descriptor, _ in poller.poll(seconds * 1000)]


def _readable_in_groups(connections: list[Connection], seconds: float) -> list[Any]:
    """Wait for readable connections on Windows, where one wait takes only so many.

    The groups after the first are only polled, so with several the wait is kept short.
    """
    for start in range(_MOST_HANDLES, len(connections), _MOST_HANDLES):
        if ready := wait(connections[start : start + _MOST_HANDLES], 0):
            return ready
        seconds = min(seconds, _SHORT_WAIT_SECONDS)
    return wait(connections[:_MOST_HANDLES], seconds)
